"""SGLang's routes for label scores and for reward and embedding models."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field

from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.program.arrays import Floats
from logprobe.server.dialects.common_fields import ModelField
from logprobe.server.dialects.labels import label_logprobs, label_options, prompt_usage
from logprobe.server.dialects.reply_parts import input_versions, states
from logprobe.server.dialects.sglang.errors import SGLANG
from logprobe.server.dialects.sglang.fields import EncodeBody
from logprobe.server.http.context import Call
from logprobe.server.http.lazy_json import numbers, one_by_one
from logprobe.server.http.replies import ErrorFormat, PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import IdLists, Ids, Json, Texts, Unread, each
from logprobe.service import pooling
from logprobe.service.prompts import as_batch, make_prompt

router = Router(
    "SGLang",
    ErrorFormat(SGLANG.shape, {"logprob_token_ids": "label_token_ids", "request_id": "rid"}),
)


class LabelScoreBody(ModelField):
    unread = Unread(
        refused=(
            *("return_pooled_hidden_states", "score_extraction_token"),
            *("query_embed_overrides", "item_embed_overrides"),
        ),
        neutral={"embed_override_token_id": ()},
    )
    rid: str | None = None
    cache_salt: str | None = None
    query: str | Ids | None = None
    items: str | Texts | IdLists
    label_token_ids: Ids | IdLists = []
    apply_softmax: bool = False
    item_first: bool = False
    temperature: float = Field(1.0, ge=1e-5)
    return_token_logprobs: bool = False

    def inputs(self, pairs: bool) -> Iterable[Any]:
        """Joins the query with each item.

        With `pairs`, texts stay apart, as a cross-encoder was trained to read them.
        """
        items: list[Any] = [self.items] if isinstance(self.items, str) else self.items
        if self.query and items and type(self.query) is not type(items[0]):
            raise RequestError("items", "must be of the same kind as the query: text or ids")
        if not self.query:
            return items
        parts: Iterable[Any] = (
            (item, self.query) if self.item_first else (self.query, item) for item in items
        )
        return parts if pairs and isinstance(self.query, str) else (a + b for a, b in parts)

    def labels(self, count: int) -> list[tuple[int, ...]]:
        given: Any = self.label_token_ids
        nested = given and isinstance(given[0], list)
        labels = [
            tuple(ids) for ids in each("label_token_ids", given if nested else tuple(given), count)
        ]
        if any(not ids or len(set(ids)) < len(ids) for ids in (labels if nested else labels[:1])):
            raise RequestError("label_token_ids", "must be distinct ids, at least one")
        return labels


@router.post(
    "/v1/score",
    body=LabelScoreBody,
    example={"query": "Is ice cold? ", "items": ["Answer:"], "label_token_ids": [57, 299]},
)
def score_labels(call: Call, body: LabelScoreBody) -> Any:
    """Next-token probabilities of labels, or a classifier's logits. Also takes vLLM's /score."""
    if body.temperature != 1 and not body.apply_softmax:
        raise RequestError("temperature", "it needs apply_softmax")
    service = call.service
    model = service.model(
        body.model, *(("generate", "score") if body.label_token_ids else ("score", "generate"))
    )
    generative = model.head.task == "generate"
    make = make_prompt if generative else pooling.input_prompt
    made = (make(model, "items", value) for value in body.inputs(pairs=not model.program.causal))
    # Each text is a new copy of the query, and nothing echoes it.
    prompts = service.gather(replace(prompt, source=None) for prompt in made)

    def reply(updates: list[Update]) -> Json:
        rows: list[Floats] = [output.ravel() for output in states(updates)]
        rows = rows or label_logprobs(updates)
        if body.apply_softmax:
            scores = (pooling.softmax(row / np.float32(body.temperature)) for row in rows)
        else:
            scores = (np.exp(row, dtype=np.float64) if generative else row for row in rows)
        return {
            "object": "scoring",
            "scores": one_by_one(map(numbers, scores)),
            "model": model.name,
            **input_versions(updates),
            "usage": prompt_usage(prompts, updates),
            "token_logprobs": one_by_one(map(numbers, rows))
            if generative and body.return_token_logprobs
            else None,
            "pooled_hidden_states": None,
        }

    if not prompts:
        return reply([])
    names = [f"{body.rid}_{number}" for number in range(len(prompts))] if body.rid else []
    if not generative:
        return PendingReply(service.pool(model, prompts, salt=body.cache_salt, names=names), reply)
    options = [label_options(ids, body.cache_salt) for ids in body.labels(len(prompts))]
    items = list(zip(prompts, options, strict=True))
    return PendingReply(service.generate(model, items, names), reply)


@router.post("/encode", methods=("POST", "PUT"), body=EncodeBody, example={"text": "Ice is cold"})
def encode(call: Call, body: EncodeBody) -> PendingReply:
    """A reward model's raw output, or an embedding."""
    model = call.service.model(body.lora_path or body.model, "score", "embed")
    name, given = body.given()
    prompts = call.service.gather(
        pooling.input_prompt(model, name, value) for value in as_batch(given)
    )
    names = body.names(len(prompts))

    def item(update: Update, rows: Floats) -> Json:
        vector = rows.ravel()
        meta = {
            "id": names[update.index],
            "prompt_tokens": len(prompts[update.index].ids),
            "cached_tokens": update.cached_tokens,
            "weight_version": update.weight_version,
        }
        vector = pooling.activated(model, vector) if model.head.task == "embed" else vector
        ids = (
            {"prompt_token_ids": prompts[update.index].ids} if body.return_prompt_token_ids else {}
        )
        return {"embedding": numbers(vector), "meta_info": meta, **ids}

    def reply(updates: list[Update]) -> Any:
        items = map(item, updates, states(updates))
        return one_by_one(items) if body.is_batch() else next(items)

    return PendingReply(
        call.service.pool(model, prompts, priority=body.priority, salt=body.salt(), names=names),
        reply,
    )
