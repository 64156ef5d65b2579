"""POST /v1/logprobs: the scores of whole sequences as binary arrays, for distillation."""

import json

import numpy as np
from pydantic import Field
from starlette.responses import Response

from logprobe.backends.step import Scores
from logprobe.engine.request import Update
from logprobe.models.files.tensors import safetensors_header
from logprobe.server.context import Call
from logprobe.server.openai.errors import OPENAI
from logprobe.server.replies import Dialect, Pending
from logprobe.server.routing import Router
from logprobe.server.values import refuse_aborted
from logprobe.server.wire import Body, IdLists
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt
from logprobe.service.settings import LogprobsMode

router = Router("Bulk", Dialect(OPENAI.shape, {"prompt_logprobs": "top_k"}))
ROUTERS = [router]


class BulkBody(Body):
    model: str | None = None
    input_ids: IdLists
    top_k: int = Field(0, ge=-1)
    logprobs_mode: LogprobsMode | None = None
    temperature: float = 1.0
    return_entropy: bool = False
    priority: int = 0
    cache_salt: str | None = None


@router.post("/v1/logprobs", body=BulkBody, example={"input_ids": [[57, 299, 12]], "top_k": 8})
def logprobs(call: Call, body: BulkBody) -> Pending:
    """A safetensors file with a row for each token but the first of each sequence."""
    shared = body.pick("logprobs_mode", "temperature", "priority", "cache_salt")
    options = Options(
        max_tokens=0, prompt_logprobs=body.top_k, entropy=body.return_entropy, **shared
    )

    def reply(updates: list[Update]) -> Response:
        refuse_aborted(updates)
        parts = [update.prompt_scores for update in updates if update.prompt_scores is not None]
        scores = Scores.join(parts)
        arrays = {
            "offsets": ("I32", np.cumsum([0, *map(len, parts)], dtype=np.int32)),
            "logprobs": ("F32", scores.values),
            "top_ids": ("I32", scores.top_ids),
            "top_logprobs": ("F32", scores.top_values),
            **({"entropy": ("F32", scores.entropy)} if body.return_entropy else {}),
        }
        versions = json.dumps([update.weight_version for update in updates])
        entries = {
            name: (dtype, array.shape, array.nbytes) for name, (dtype, array) in arrays.items()
        }
        header = safetensors_header(entries, {"weight_versions": versions})
        content = b"".join([header, *(array.tobytes() for _, array in arrays.values())])
        return Response(content, media_type="application/octet-stream")

    items = [(Prompt("input_ids", ids), options) for ids in body.input_ids]
    return Pending(call.service.generate(call.service.model(body.model, "generate"), items), reply)
