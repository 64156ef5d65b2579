"""The self-test of one model with no engine, and the facts that a report of it needs."""

import platform
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from logprobe.backends.choice import open_backend
from logprobe.backends.hardware import Hardware
from logprobe.backends.protocol import Runner
from logprobe.service.loading.loader import load_model
from logprobe.service.loading.self_test import SelfTest, run_self_test
from logprobe.service.settings import Limits, ModelSettings

_CACHE_TOKENS, _SNAPSHOTS = 1024, 2


@dataclass(frozen=True)
class Report:
    facts: dict[str, str]
    self_test: SelfTest


def _version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def check_model(settings: ModelSettings, hardware: Hardware) -> Report:
    def reference(blocks: int) -> Runner:
        plain = open_backend(Hardware("pytorch", "cpu", hardware.threads))
        twin = load_model(settings, plain, Limits())
        return plain.start(twin.program, twin.weights, blocks, _SNAPSHOTS)

    with closing(open_backend(hardware)) as backend:
        model, blocks = (
            load_model(settings, backend, Limits()),
            _CACHE_TOKENS // backend.block_tokens,
        )
        runner = backend.start(
            model.program, model.weights, blocks, _SNAPSHOTS * bool(model.snapshot_bytes)
        )
        facts = {
            "model": f"{model.name}, {model.definition.architecture} in {model.number_format}",
            "fingerprint": model.fingerprint_of(model.digests, backend),
            "back end": backend.describe() + ("" if backend.exact else ", which is not bit-exact"),
            "software": ", ".join(map(_version, ("logprobe", "torch", "triton"))),
            "system": f"{platform.platform()}, Python {platform.python_version()}",
        }
        return Report(facts, run_self_test(model, backend, runner, blocks, reference))
