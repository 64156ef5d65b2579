"""Pieces of replies that several dialects share."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from logprobe.engine import Update
from logprobe.errors import RequestError, UnavailableError
from logprobe.program.arrays import Floats, Ints
from logprobe.server.http.schemas import Json
from logprobe.service.loading.model import ServedModel
from logprobe.service.prompts import Prompt
from logprobe.service.routed_experts import by_layer, expert_count

# JSON has no infinity, so this stands for the logprob of a token that was filtered out.
FLOOR = -9999.0


@cache
def installed_version() -> str:
    """The version of logprobe. Looking it up reads files, and leaves cyclic garbage."""
    return version("logprobe")


def error_type(error: RequestError) -> str:
    """The `type` of an error in SGLang's, LMDeploy's and FastDeploy's shapes."""
    return "invalid_request_error" if error.status < 500 else "internal_error"


def openai_error(error: RequestError) -> Json:
    kind = HTTPStatus(error.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.field, "code": error.status}
    }


def finite(values: Floats) -> Floats:
    return np.where(values == -np.inf, np.float32(FLOOR), values)


def npy_text(array: NDArray[Any]) -> str:
    """An array as vLLM puts it into JSON: a .npy file in base64."""
    np.save(file := io.BytesIO(), array)
    return base64.b64encode(file.getbuffer()).decode()


def routes_for_vllm(model: ServedModel, routes: Ints) -> str:
    narrow = np.uint8 if expert_count(model.program) <= 256 else np.uint16
    return npy_text(by_layer(model.program, routes).astype(narrow))


def routes_for_sglang(model: ServedModel, routes: Ints) -> Json:
    """SGLang sends the bare bytes. Their shape is our addition."""
    experts = by_layer(model.program, routes)
    text = base64.b64encode(experts.tobytes()).decode()
    return {"routed_experts": text, "routed_experts_shape": list(experts.shape)}


def first_routed_for_sglang(start: int, prompt: Prompt) -> int:
    """Reads `routed_experts_start_len`, where -1 is the position that gives the first new token."""
    if not -1 <= start <= (length := len(prompt.ids)):
        problem = f"must be from -1 to the prompt's length, {length}"
        raise RequestError("routed_experts_start_len", problem)
    return length - 1 if start == -1 else start


def refuse_aborted(updates: Sequence[Update]) -> None:
    """Raises if a job was aborted, for a route that has nothing partial to show."""
    if any(update.finish_reason == "abort" for update in updates):
        raise UnavailableError(None, "the request was aborted: send it again")


def some_tokens(update: Update, kept: slice) -> Update:
    """Cuts an update's tokens, with their scores and offsets. Its text stays whole."""
    scores = None if update.scores is None else update.scores[kept]
    return replace(
        update, token_ids=update.token_ids[kept], offsets=update.offsets[kept], scores=scores
    )


def provenance(update: Update) -> Json:
    """What it takes to get a choice again: its seed, and the weights behind each of its tokens."""
    spans = [{"version": name, "start": start, "end": end} for name, start, end in update.versions]
    return {"seed": update.seed, "weight_version": update.weight_version, "weight_versions": spans}


def input_versions(updates: Sequence[Update]) -> Json:
    """The weights behind a reply with one item for each input; each item's too, if they differ."""
    versions = [update.weight_version for update in updates]
    each = {"weight_versions": versions} if len(set(versions)) > 1 else {}
    return {"weight_version": versions[-1] if versions else None, **each}


def states(updates: Sequence[Update]) -> list[Floats]:
    refuse_aborted(updates)
    return [update.states for update in updates if update.states is not None]


class Usage:
    """Counts a job's tokens as its updates pass. A prompt counts once, whatever n."""

    def __init__(self, prompts: Sequence[Prompt], n: int = 1) -> None:
        self._lengths, self._n = [len(prompt.ids) for prompt in prompts], n
        self._generated = [0] * (len(prompts) * n)
        self._cached = [0] * len(self._generated)

    def add(self, update: Update) -> None:
        self._generated[update.index] += len(update.token_ids)
        self._cached[update.index] = update.cached_tokens

    def of_choice(self, index: int) -> Json:
        return completion_usage(
            self._lengths[index // self._n], self._generated[index], self._cached[index]
        )

    def total(self, updates: Sequence[Update] = ()) -> Json:
        for update in updates:
            self.add(update)
        # One sample computes the prompt for the others, so only its hits were saved.
        n, cached = self._n, self._cached
        saved = sum(min(cached[first : first + n]) for first in range(0, len(cached), n))
        return completion_usage(sum(self._lengths), sum(self._generated), saved)


def completion_usage(prompt: int, completion: int, cached: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": None,
    }


def token_usage(prompt: int, cached: int, output: int, reasoning: int) -> Json:
    """Usage as responses and decisions have it. All that is computed is written to the cache."""
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": prompt - cached},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + output,
    }
