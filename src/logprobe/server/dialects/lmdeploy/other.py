"""LMDeploy's routes for tokenizing, perplexity, rewards and aborts."""

import math
import time
import uuid

from starlette.responses import Response

from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.server.dialects.common_fields import ModelField
from logprobe.server.dialects.lmdeploy.errors import LMDEPLOY
from logprobe.server.dialects.lmdeploy.generate import session_name
from logprobe.server.dialects.reply_parts import Usage, input_versions, refuse_aborted, states
from logprobe.server.http.context import Call
from logprobe.server.http.lazy_json import one_by_one, rows
from logprobe.server.http.replies import PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Body, Ids, Inputs, Json, Texts, Unread, as_list
from logprobe.service import pooling
from logprobe.service.chat import Chat, render_chat
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt, as_batch, make_prompt, tokenized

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
    settings, raw = call.service.settings, not body.do_preprocess

    def prompt(text: str) -> Prompt:
        if body.do_preprocess:
            text = render_chat(model, settings, Chat([{"role": "user", "content": text}]))
        return tokenized(model, settings.limits, "input", text, body.add_bos, raw)

    found = [each.ids for each in call.service.gather(map(prompt, as_list(body.input)))]
    lists = (rows(len(ids), 1, ids.__getitem__) for ids in found)
    if isinstance(body.input, str):
        return {"input_ids": next(lists), "length": len(found[0])}
    return {"input_ids": one_by_one(lists), "length": [len(ids) for ids in found]}


class PerplexityBody(ModelField):
    input: str | Ids
    cache_salt: str | None = None


@router.post("/get_ppl", body=PerplexityBody, example={"input": "Ice is cold"})
def get_ppl(call: Call, body: PerplexityBody) -> PendingReply:
    """The mean negative logprob of the tokens after the first: the log of the perplexity."""
    model = call.service.model(body.model, "generate")
    prompt = make_prompt(model, "input", body.input, doubles_bos=False)
    if len(prompt.ids) < 2:
        raise RequestError("input", "it needs two tokens or more, since a first one is not scored")
    options = Options(
        max_tokens=0, prompt_logprobs=0, logprobs_mode="raw_logprobs", cache_salt=body.cache_salt
    )

    def reply(updates: list[Update]) -> Json:
        refuse_aborted(updates)
        scores = updates[0].prompt_scores
        assert scores is not None
        return {"ppl": -math.fsum(scores.values.tolist()) / len(scores), **input_versions(updates)}

    return PendingReply(call.service.generate(model, [(prompt, options)]), reply)


class RewardInputBody(ModelField):
    unread = Unread(harmless=("encoding_format", "dimensions", "user"))
    input: Inputs


@router.post("/lmdeploy/pooling", body=RewardInputBody, example={"input": "Ice is cold"})
def pool(call: Call, body: RewardInputBody) -> PendingReply:
    """One float for each input: a reward model's raw output."""
    model = call.service.model(body.model, "score")
    if not model.has_one_output:
        raise RequestError(
            "model", f"{model.name} gives more than one number: use /pooling or /v1/reward"
        )
    prompts = call.service.gather(
        pooling.input_prompt(model, "input", value) for value in as_batch(body.input)
    )

    def reply(updates: list[Update]) -> Json:
        outputs = enumerate(states(updates))
        return {
            "id": f"pool-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": model.name,
            "data": [{"index": i, "object": "pooling", "data": row.item()} for i, row in outputs],
            **input_versions(updates),
            "usage": Usage(prompts).total(updates),
        }

    return PendingReply(call.service.pool(model, prompts), reply)


class AbortSessionBody(Body):
    unread = Unread(harmless=("finished_reason", "abort_message"))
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
