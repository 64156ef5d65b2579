"""The keyword arguments that load a model and that sample from it, with their checks."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, Self, TypedDict, get_args

from logprobe.api.inputs import plain
from logprobe.backends.hardware import BackendName, Hardware
from logprobe.errors import ModelError, RequestError
from logprobe.service.options import SAMPLING_OPTIONS, Options
from logprobe.service.settings import ModelSettings, Quantization, Settings
from logprobe.text.grammar import Grammar

DEFAULT_MAX_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The arguments of `Model` that decide how a model is loaded."""

    dtype: Literal["auto", "float32", "bfloat16", "float16", "half"] = "auto"
    quantization: Quantization | None = None
    revision: str | None = None
    tokenizer: str | os.PathLike[str] | None = None
    chat_template: str | None = None
    max_model_len: int | None = None
    threads: int | None = None
    backend: BackendName = "auto"
    device: str | None = None
    tensor_parallel_size: int = 1
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    kv_cache_tokens: int | None = None

    @classmethod
    def split(cls, keywords: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Takes its own from keyword arguments, and returns the others too."""
        others = dict(keywords)
        own = {each.name: others.pop(each.name) for each in fields(cls) if each.name in others}
        return cls(**own), others

    def settings(
        self, source: str | os.PathLike[str], name: str | None = None
    ) -> tuple[ModelSettings, Settings]:
        if self.dtype not in ("auto", "float32", "bfloat16", "float16", "half"):
            raise ModelError(f"dtype must be auto, bfloat16 or float32, and is {self.dtype!r}")
        if self.quantization not in (None, *get_args(Quantization)):
            raise ModelError(
                f"quantization must be int8, q8_0, w8a8 or None, and is {self.quantization!r}. "
                "A quantised checkpoint needs none"
            )
        model = ModelSettings(
            os.fspath(source),
            names=() if name is None else (name,),
            dtype="float16" if self.dtype == "half" else self.dtype,
            quantization=self.quantization,
            revision=self.revision,
            tokenizer=None if self.tokenizer is None else os.fspath(self.tokenizer),
            chat_template=self.chat_template,
            max_model_len=self.max_model_len,
        )
        hardware = Hardware(**{each.name: getattr(self, each.name) for each in fields(Hardware)})
        return model, Settings(hardware, kv_cache_tokens=self.kv_cache_tokens)


class GenerateOptions(TypedDict, total=False):
    """Describes the keywords of `generate` to type checkers. `SAMPLING_OPTIONS` decides them."""

    max_tokens: int | None
    min_tokens: int
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float]
    allowed_token_ids: Sequence[int] | None
    bad_words: str | Sequence[str]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    json_schema: Mapping[str, Any] | None
    regex: str | None
    top_logprobs: int
    entropy: bool
    ranks: bool


def _wrong_type(name: str, wanted: str, value: Any) -> RequestError:
    return RequestError(name, f"must be {wanted}, and is {value!r:.60}")


def whole_number(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise _wrong_type(name, "a whole number", value)
    return int(value)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or math.isnan(value):
        raise _wrong_type(name, "a number", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if isinstance(value, str) and value.lower() in ("false", "no", "off", "0"):  # These are truthy.
        raise _wrong_type(name, "True or False", value)
    return bool(value)


def _texts(name: str, value: Any) -> list[str]:
    texts = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise _wrong_type(name, "a text or a list of texts", value)
    return texts


def _ids(name: str, value: Any) -> list[int]:
    ids = list(value) if isinstance(value, set | frozenset) else plain(value)
    if not isinstance(ids, list):
        raise _wrong_type(name, "a list of token ids", value)
    return [whole_number(name, token) for token in ids]


def _is_id(key: Any) -> bool:
    return isinstance(key, str) and key.isdecimal() and len(key) < 20


def _biases(name: str, value: Any) -> dict[int, float]:
    """Reads a map from token id to bias. As in JSON, an id can be written as text."""
    if not isinstance(value, Mapping):
        raise _wrong_type(name, "a dict from token id to bias", value)
    ids = (int(key) if _is_id(key) else key for key in value)
    pairs = zip(ids, value.values(), strict=True)
    return {whole_number(name, token): _number(name, bias) for token, bias in pairs}


# By an option's type. The C++ module takes exact types, and a wrong one would fail a whole step.
_READERS: dict[object, Callable[[str, Any], Any]] = {
    bool: flag,
    int: whole_number,
    int | None: whole_number,
    float | None: _number,
    Sequence[str]: _texts,
    Sequence[int]: _ids,
    Sequence[int] | None: _ids,
    Mapping[int, float]: _biases,
}
KEYWORDS = (*SAMPLING_OPTIONS, "json_schema", "regex", "top_logprobs", "entropy", "ranks")


def read_options(n: int, keywords: Mapping[str, Any], logprobs: int) -> Options:
    """Turns the keywords of `generate` into the service's options. None is as good as left out."""
    if unknown := keywords.keys() - KEYWORDS:
        known = ", ".join(KEYWORDS)
        raise RequestError(min(unknown), f"there is no such option; there are n, {known}")
    sampling = {
        name: _READERS[kind](name, keywords[name])
        for name, kind in SAMPLING_OPTIONS.items()
        if keywords.get(name) is not None
    }
    schema, regex = keywords.get("json_schema"), keywords.get("regex")
    if schema is not None and regex is not None:
        raise RequestError("regex", "it cannot be combined with json_schema")
    grammar = None if regex is None else Grammar("regex", regex, "regex")
    return Options(
        **sampling,
        n=whole_number("n", n),
        grammar=grammar if schema is None else Grammar("json", schema, "json_schema"),
        logprobs=logprobs,
        logprobs_mode="raw_logprobs",  # Whatever a server's default is.
        entropy=flag("entropy", keywords.get("entropy")),
        ranks=flag("ranks", keywords.get("ranks")),
        model_defaults=True,
        default_max_tokens=DEFAULT_MAX_TOKENS,
        stops_see_special_tokens=True,
    )
