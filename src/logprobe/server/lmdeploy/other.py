"""LMDeploy's routes for tokenizing, rewards and aborts."""

import time
import uuid

from starlette.responses import Response

from logprobe.engine.request import Update
from logprobe.errors import RequestError
from logprobe.server.context import Call
from logprobe.server.lmdeploy.errors import LMDEPLOY
from logprobe.server.lmdeploy.generate import session_name
from logprobe.server.replies import Pending
from logprobe.server.routing import Router
from logprobe.server.values import Usage, input_versions, states
from logprobe.server.wire import Body, Inputs, Json, Texts
from logprobe.service import pooling
from logprobe.service.prompts import Chat, as_batch, chat_prompt, make_prompt

router = Router("LMDeploy", LMDEPLOY)


class EncodeBody(Body):
    model: str | None = None
    input: str | Texts
    do_preprocess: bool = False
    add_bos: bool = True


@router.post("/v1/encode", body=EncodeBody, example={"input": "Ice is cold"})
def encode(call: Call, body: EncodeBody) -> Json:
    """The ids of texts; with `do_preprocess`, of each as a user's turn."""
    model = call.service.model(body.model)

    def ids(text: str) -> list[int]:
        if not body.do_preprocess:
            return make_prompt(model, "input", text, body.add_bos).ids
        chat = Chat([{"role": "user", "content": text}])
        return chat_prompt(model, call.service.settings, chat, body.add_bos).ids

    if isinstance(body.input, str):
        return {"input_ids": (found := ids(body.input)), "length": len(found)}
    lists = [ids(text) for text in body.input]
    return {"input_ids": lists, "length": [len(each) for each in lists]}


class RewardInputBody(Body):
    ignored = frozenset({"encoding_format", "dimensions", "user"})
    model: str | None = None
    input: Inputs


@router.post("/lmdeploy/pooling", body=RewardInputBody, example={"input": "Ice is cold"})
def pool(call: Call, body: RewardInputBody) -> Pending:
    """One float for each input: a reward model's raw output."""
    model = call.service.model(body.model, "score")
    if model.program.output_size != 1 or pooling.has_rows(model):
        raise RequestError(
            "model", f"{model.name} gives more than one number: use /pooling or /v1/reward"
        )
    prompts = [pooling.input_prompt(model, "input", value) for value in as_batch(body.input)]

    def reply(updates: list[Update]) -> Json:
        outputs = enumerate(states(updates))
        return {
            "id": f"pool-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": model.name,
            "data": [{"index": i, "object": "pooling", "data": rows.item()} for i, rows in outputs],
            **input_versions(updates),
            "usage": Usage(prompts).total(updates),
        }

    return Pending(call.service.pool(model, prompts), reply)


class AbortSessionBody(Body):
    ignored = frozenset({"finished_reason", "abort_message"})
    session_id: int = -1
    abort_all: bool = False


@router.post(
    "/lmdeploy/abort_request", admin=True, body=AbortSessionBody, example={"abort_all": True}
)
def abort_request(call: Call, body: AbortSessionBody) -> Response:
    """End the request of a session, or all."""
    if body.abort_all:
        call.service.abort()
    elif not call.service.abort(session_name(body.session_id).__eq__):
        raise RequestError("session_id", f"no request is running under {body.session_id}")
    return Response()
