"""POST /v1/logprobs: the scores of whole sequences as binary arrays, for distillation."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from starlette.responses import Response

from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.formats.safetensors import safetensors_header
from logprobe.server.dialects.common_fields import ModelField
from logprobe.server.dialects.openai.errors import OPENAI
from logprobe.server.dialects.reply_parts import refuse_aborted
from logprobe.server.http.context import Call
from logprobe.server.http.replies import ErrorFormat, PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import IdLists, Ids, Many, each
from logprobe.server.http.writing import Reply
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt
from logprobe.service.settings import LogprobsMode

router = Router(
    "Bulk",
    ErrorFormat(
        OPENAI.shape,
        {"prompt_logprobs": "top_k", "first_scored": "start", "prompt_id_rows": "token_ids"},
    ),
)
ROUTERS = [router]


class BulkBody(ModelField):
    input_ids: IdLists
    top_k: int = Field(0, ge=-1)
    start: int | Ids = 1
    token_ids: Many[Many[Ids]] | None = None
    logprobs_mode: LogprobsMode | None = None
    temperature: float = 1.0
    return_entropy: bool = False
    priority: int = 0
    cache_salt: str | None = None


def _safetensors(columns: Mapping[str, tuple[str, Sequence[NDArray[Any]]]], versions: str) -> Reply:
    """Makes a safetensors file.

    Each tensor is given as its dtype and its parts, which are written from where they lie.
    """
    entries = {
        name: (dtype, (sum(map(len, parts)), *parts[0].shape[1:]), sum(p.nbytes for p in parts))
        for name, (dtype, parts) in columns.items()
    }
    header = safetensors_header(entries, {"weight_versions": versions})
    arrays = (part.ravel().view(np.uint8).data for _, parts in columns.values() for part in parts)
    length = len(header) + sum(size for *_, size in entries.values())
    return Reply(chain([header], arrays), "application/octet-stream", length=length)


def _each(options: Options, body: BulkBody) -> Iterator[Options]:
    """The options of each sequence."""
    count = len(body.input_ids)
    starts, rows = each("start", body.start, count), each("token_ids", body.token_ids, count)
    from_start = cache(lambda start: replace(options, first_scored=start))
    for ids, start, own in zip(body.input_ids, starts, rows, strict=True):
        if start > len(ids) > 0:
            raise RequestError("start", f"{start} is past the end of {len(ids)} tokens")
        yield from_start(start) if own is None else replace(from_start(start), prompt_id_rows=own)


@router.post("/v1/logprobs", body=BulkBody, example={"input_ids": [[57, 299, 12]], "top_k": 8})
def logprobs(call: Call, body: BulkBody) -> PendingReply:
    """A safetensors file with a row for each token of each sequence, from `start` on."""
    shared = body.pick("logprobs_mode", "temperature", "priority", "cache_salt")
    options = Options(
        max_tokens=0, prompt_logprobs=body.top_k, entropy=body.return_entropy, **shared
    )

    def reply(updates: list[Update]) -> Response:
        refuse_aborted(updates)
        parts = [update.prompt_scores for update in updates if update.prompt_scores is not None]
        columns: dict[str, tuple[str, list[NDArray[Any]]]] = {
            "offsets": ("I32", [np.cumsum([0, *map(len, parts)], dtype=np.int32)]),
            "logprobs": ("F32", [part.values for part in parts]),
            "top_ids": ("I32", [part.top_ids for part in parts]),
            "top_logprobs": ("F32", [part.top_values for part in parts]),
            **({"entropy": ("F32", [p.entropy for p in parts])} if body.return_entropy else {}),
        }
        if body.token_ids is not None:  # Sequences differ in their widths, so these are flat.
            columns["token_ids_widths"] = (
                "I32",
                [np.array([p.chosen.shape[1] for p in parts], np.int32)],
            )
            columns["token_ids_logprobs"] = "F32", [part.chosen.ravel() for part in parts]
        return _safetensors(columns, json.dumps([update.weight_version for update in updates]))

    prompts = call.service.gather(Prompt("input_ids", ids) for ids in body.input_ids)
    items = list(zip(prompts, _each(options, body), strict=True))
    return PendingReply(
        call.service.generate(call.service.model(body.model, "generate"), items), reply
    )
