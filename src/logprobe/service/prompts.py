"""From what callers send (text, ids, embeddings) to checked prompts."""

import base64
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logprobe.engine import row_keys
from logprobe.errors import RequestError, TooLongError
from logprobe.formats.checkpoint import read_tensors
from logprobe.formats.tensors import FLOATS
from logprobe.program.arrays import Floats
from logprobe.program.step import NO_SECOND_SEGMENT
from logprobe.service.limits import over_limit
from logprobe.service.loading.model import ServedModel
from logprobe.service.settings import Limits
from logprobe.text.pieces import TooManyTokensError
from logprobe.text.tokenizer import Side
from logprobe.text.transcript import decode_prompt


@dataclass(frozen=True)
class Prompt:
    field: str  # For errors.
    ids: list[int]  # Zeros, for embeddings.
    source: tuple[str, bool] | None = None  # Its text, and whether special tokens were added.
    embeddings: Floats | None = None
    second_segment: int = NO_SECOND_SEGMENT
    final_target: int | None = None  # Only scored: it takes no place in the context.
    first_pooled: int = 0  # An embedding leaves out the positions before this.
    offsets: Sequence[int] = ()  # Of each token in its text, if it was made to be echoed.

    def keys(self) -> list[int]:
        """What the engine knows it by: its ids, or digests of its embeddings."""
        return self.ids if self.embeddings is None else row_keys(self.embeddings)

    def echo(self, model: ServedModel) -> tuple[str, list[int]]:
        """Its text, as given if it came as text, and each token's offset in that."""
        if self.source:
            return self.source[0], list(self.offsets) or model.tokenizer.offsets(*self.source)
        return decode_prompt(model.vocabulary, self.ids)

    def truncated(self, limit: int | None, side: Side) -> "Prompt":
        if limit is None or len(self.ids) <= limit:
            return self
        kept = slice(len(self.ids) - limit, None) if side == "left" else slice(limit)
        rows = None if self.embeddings is None else self.embeddings[kept]
        return replace(self, ids=self.ids[kept], source=None, embeddings=rows)


def check_ids(model: ServedModel, field: str, ids: Sequence[int]) -> None:
    if ids and (min(ids) < 0 or max(ids) >= model.vocab_size):
        bad = next(token for token in ids if not 0 <= token < model.vocab_size)
        raise RequestError(
            field, f"token id {bad} is outside the vocabulary, 0 to {model.vocab_size - 1}"
        )


def truncation_limit(model: ServedModel, wanted: int | None, reserved: int = 0) -> int | None:
    """The value of `truncate_prompt_tokens`, where -1 stands for as many as fit."""
    room = model.context - reserved
    if wanted is not None and (wanted < -1 or wanted == 0 or wanted > room or room < 1):
        raise RequestError(
            "truncate_prompt_tokens",
            f"must be -1 or from 1 to {room}, the room that the maximum context length leaves",
        )
    return room if wanted == -1 else wanted


def as_batch(value: str | list[Any]) -> list[str | list[int]]:
    """The prompts in any of the four forms: a text, ids, or a list of either."""
    return [value] if isinstance(value, str) or not value or isinstance(value[0], int) else value


def too_long(model: ServedModel, field: str, tokens: object, more: int = 0) -> TooLongError:
    """The error for an input beyond the context.

    Clients know it by its first sentence, which is OpenAI's.
    """
    return TooLongError(
        field,
        f"This model's maximum context length is {model.context} tokens. However, the input has "
        f"{tokens} tokens" + (f" and {more} more are asked for" if more else ""),
    )


def check_length(model: ServedModel, prompt: Prompt, new_tokens: int) -> None:
    """Refuses a prompt that is empty, has a bad id, or does not fit with its new tokens."""
    length = len(prompt.ids)
    if not length:
        raise RequestError(prompt.field, "must not be empty")
    field = prompt.field if length > model.longest else "max_tokens"
    given = length + (prompt.final_target is not None)
    if length + new_tokens > model.context:
        raise too_long(model, field, given, new_tokens)
    if length + new_tokens > model.capacity:
        asked = f"the input has {given} tokens"
        asked += f" and {new_tokens} more are asked for" if new_tokens else ""
        raise TooLongError(
            field, f"the cache holds {model.capacity} tokens (--kv-cache-tokens), but {asked}"
        )
    check_ids(model, prompt.field, prompt.ids)


def adds_special_tokens(
    model: ServedModel, text: str, wanted: bool = True, doubles_bos: bool = False
) -> bool:
    """Whether a text gets its tokenizer's special tokens. Every interface asks here.

    One that already begins with the BOS string gets none, unless `doubles_bos` says that the
    protocol adds them regardless.
    """
    bos = model.tokenizer.special_tokens.get("bos_token")
    if not (wanted and bos is not None and text.startswith(bos)):
        return wanted
    if doubles_bos and model.tokenizer.id_of(bos) in model.tokenizer.frame().opening:
        model.warn_once(
            f"a text begins with {bos}, and the tokenizer adds another, so it is scored with two: "
            "leave it out, or send add_special_tokens: false"
        )
    return doubles_bos


@contextmanager
def _within_context(model: ServedModel, field: str) -> Iterator[int]:
    """Gives the most tokens that are worth encoding, and refuses a text that has more."""
    try:
        yield model.context + 1
    except TooManyTokensError:
        raise too_long(model, field, f"over {model.context + 1}") from None


def encode_text(model: ServedModel, field: str, text: str, add_special_tokens: bool) -> list[int]:
    """The ids of a text for the model to read. One that is far too long is refused part-way."""
    with _within_context(model, field) as most:
        return model.tokenizer.encode(text, add_special_tokens, most)


def make_prompt(
    model: ServedModel,
    field: str,
    value: str | list[int],
    add_special_tokens: bool = True,
    limit: int | None = None,
    side: Side = "left",
    doubles_bos: bool = True,
    echoed: bool = False,
) -> Prompt:
    """Makes a prompt of a text or ids, truncated to `limit` tokens with the special ones."""
    if not isinstance(value, str):
        return Prompt(field, value).truncated(limit, side)
    framed = adds_special_tokens(model, value, add_special_tokens, doubles_bos)
    if limit is None and echoed:
        with _within_context(model, field) as most:
            ids, offsets = model.tokenizer.encode_with_offsets(value, framed, most)
        return Prompt(field, ids, (value, framed), offsets=array("i", offsets))
    if limit is None:
        return Prompt(field, encode_text(model, field, value, framed), (value, framed))
    ids = model.tokenizer.frame(framed).around(model.tokenizer.keep(value, limit + 1, side))
    return Prompt(field, ids, (value, framed)).truncated(limit, side)


def tokenized(
    model: ServedModel,
    limits: Limits,
    field: str,
    text: str,
    add_special_tokens: bool,
    doubles_bos: bool = True,
) -> Prompt:
    """Tokenizes a text that may be longer than the context, for routes that do no more."""
    framed = adds_special_tokens(model, text, add_special_tokens, doubles_bos)
    try:
        ids = model.tokenizer.encode(text, framed, most=limits.max_request_tokens)
    except TooManyTokensError:
        raise over_limit(field, "tokens", limits.max_request_tokens, "max-request-tokens") from None
    return Prompt(field, ids)


def check_decodable(model: ServedModel, limits: Limits, field: str, *batch: list[int]) -> None:
    """Refuses lists of ids that have a bad one, or too long a text together."""
    for ids in batch:
        check_ids(model, field, ids)
    # The library needs about as much memory for each token as for sixteen bytes of text.
    most, pieces = limits.max_prompt_characters, model.vocabulary.pieces
    if sum(len(pieces[token]) + 16 for ids in batch for token in ids) > 8 * most:
        raise over_limit(field, "characters", most, "max-prompt-characters")


def detokenized(model: ServedModel, limits: Limits, field: str, ids: list[int]) -> str:
    """The text of ids, special tokens included."""
    check_decodable(model, limits, field, ids)
    return model.tokenizer.decode(ids)


def embedded_prompt(model: ServedModel, field: str, value: str | list[list[float]]) -> Prompt:
    """Reads rows of numbers, or base64 of a tensor from safetensors or `torch.save`."""
    width = model.program.hidden_size
    if not model.program.takes_embeddings:
        raise RequestError(
            field, f"{model.name} also looks token ids up in its layers, so it needs them"
        )
    try:
        with np.errstate(over="ignore"):
            rows = _decode_rows(value) if isinstance(value, str) else np.array(value, np.float32)
    except ValueError as error:
        raise RequestError(field, f"it cannot be read: {error}") from error
    if rows.ndim != 2 or rows.shape[1] != width:
        raise RequestError(field, f"the shape must be [tokens, {width}], and is {list(rows.shape)}")
    if not np.isfinite(rows).all():
        raise RequestError(field, "it holds NaN or infinity")
    return Prompt(field, [0] * len(rows), embeddings=np.ascontiguousarray(rows))


def _decode_rows(encoded: str) -> Floats:
    content = base64.b64decode(encoded, validate=True)
    # An index of countless tensors would take many times its own size to read.
    listed = int.from_bytes(content[:8], "little") if content[8:9] == b"{" else 0
    crowded = listed > 1 << 20 or (content.startswith(b"PK") and content.count(b"PK\1\2") > 256)
    tensors = [] if crowded else list(read_tensors(content).values())
    if len(tensors) != 1 or tensors[0].dtype not in FLOATS:
        raise ValueError("it must hold exactly one tensor of floats")
    shape = tensors[0].shape
    if len(shape) < 2 or shape[:-2] not in ((), (1,)) or not all(shape):
        raise ValueError(f"the shape must be [tokens, hidden], and is {list(shape)}")
    return tensors[0].rows(0, shape[-2])
