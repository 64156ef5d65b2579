"""A short name for all that decides a model's bits, so that servers can show that they agree."""

import hashlib
from collections.abc import Mapping

import xxhash

from logprobe.backends.program import Program
from logprobe.backends.step import Floats
from logprobe.models.files.checkpoint import Digests


def of_model(program: Program, digests: Digests, number_format: str, arithmetic: str) -> str:
    """File names, shards and the dtype in which equal values are stored play no part."""
    whole = hashlib.sha256(repr((program.arithmetic(), number_format, arithmetic)).encode())
    for _, digest in sorted(digests.items()):
        whole.update(digest)
    return f"fp_{whole.hexdigest()[:20]}"


def of_adapter(pairs: Mapping[int, tuple[Floats, Floats]]) -> str:
    """It follows the fingerprint of the adapter's base."""
    whole = xxhash.xxh3_64()
    for slot, (down, up) in sorted(pairs.items()):
        whole.update(repr((slot, down.shape)).encode() + down.tobytes() + up.tobytes())
    return f"+{whole.hexdigest()}"
