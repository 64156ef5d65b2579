"""The routes that score a query with each of some texts: vLLM's, and SGLang's /v1/rerank."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np
from pydantic import AliasChoices, Field

from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.program.arrays import Floats
from logprobe.server.dialects.labels import label_logprobs, label_options, prompt_usage
from logprobe.server.dialects.openai.errors import OPENAI
from logprobe.server.dialects.openai.fields import CallFields
from logprobe.server.dialects.openai.pooling import PoolingFields, as_data, whole_input_model
from logprobe.server.dialects.reply_parts import input_versions
from logprobe.server.http.context import Call
from logprobe.server.http.lazy_json import one_by_one
from logprobe.server.http.replies import ErrorFormat, PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import IdLists, Ids, Json, Texts, Unread, as_list
from logprobe.service import pooling
from logprobe.service.limits import at_most
from logprobe.service.loading.model import ServedModel
from logprobe.service.prompts import Prompt, make_prompt, truncation_limit
from logprobe.text.template import template_variables

router = Router("vLLM pooling", ErrorFormat(OPENAI.shape, {"logprob_token_ids": "label_token_ids"}))


class PairFields(PoolingFields):
    unread = Unread(
        refused=("max_tokens_per_query",),
        neutral={"add_special_tokens": (True,)},
    )
    instruction: str | None = Field(None, validation_alias=AliasChoices("instruction", "instruct"))
    chat_template_kwargs: Json = {}

    def variables(self, model: ServedModel) -> Json:
        """The template's variables. An instruction that the model would never see is refused."""
        variables = self.chat_template_kwargs
        template = "" if model.head.task == "embed" else model.templates.get("default", "")
        if variables and not template:
            raise RequestError(
                "chat_template_kwargs", f"{model.name} scores pairs with no template"
            )
        if self.instruction is None:
            return variables
        if not (names := template_variables(template) & {"instruction", "instruct"}):
            raise RequestError("instruction", f"{model.name} has no template that reads one")
        return dict.fromkeys(names, self.instruction) | variables


def _score_pairs(
    call: Call,
    body: PairFields,
    firsts: Sequence[str],
    seconds: Sequence[str],
    field: str,
    prefix: str,
    content: Callable[[list[float], list[float]], Json],
) -> PendingReply:
    """Scores pairs with a one-label head, or by the cosine of an embedder's vectors.

    `content` gets the scores, and the values before any activation, which may tell more apart.
    """
    model = whole_input_model(call, body, "score", "embed")
    variables = body.variables(model)
    at_most(field, len(seconds), call.service.settings.limits.max_prompts, "max-prompts")
    pairs = list(zip(cycle(firsts), seconds))
    truncation = truncation_limit(model, body.truncate_prompt_tokens), body.truncation_side
    if model.head.task == "embed":
        texts = {
            text: place
            for place, text in enumerate(dict.fromkeys(t for pair in pairs for t in pair))
        }

        def cosines(outputs: list[Floats]) -> Json:
            units = [pooling.unit_length(rows.ravel()) for rows in outputs]
            values = [pooling.dot(units[texts[a]], units[texts[b]]) for a, b in pairs]
            return content(values, values)

        return body.start(
            call,
            model,
            call.service.gather(pooling.input_prompt(model, field, t, *truncation) for t in texts),
            prefix,
            cosines,
        )

    if model.output_size != 1:
        raise RequestError("model", f"{model.name} has more than one label: use /classify")

    def scores(outputs: list[Floats]) -> Json:
        activated = [body.activate(model, rows[0]).item() for rows in outputs]
        return content(activated, [rows.item() for rows in outputs])

    prompts = call.service.gather(
        pooling.pair_prompt(model, call.service.settings, field, *pair, *truncation, variables)
        for pair in pairs
    )
    return body.start(call, model, prompts, prefix, scores)


class ScoreBody(PairFields):
    text_1: str | Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: str | Texts = Field(
        validation_alias=AliasChoices("text_2", "documents", "items", "data_2")
    )


@router.post(
    "/score", body=ScoreBody, example={"text_1": "Is ice cold?", "text_2": ["Yes.", "Blue."]}
)
def score(call: Call, body: ScoreBody) -> PendingReply:
    """A score for each pair of texts: one against many, or pairwise."""
    firsts, seconds = as_list(body.text_1), as_list(body.text_2)
    if len(firsts) not in (1, len(seconds)):
        raise RequestError("text_1", "must be one text, or as many as text_2")
    return _score_pairs(
        call, body, firsts, seconds, "text_2", "score-", lambda s, _: as_data("score", "score", s)
    )


_RERANK_EXAMPLE = {"query": "Is ice cold?", "documents": ["Blue.", "Ice is frozen water."]}


class RerankBody(PairFields):
    query: str
    documents: Texts
    top_n: int = Field(0, ge=0)
    return_documents: bool = True

    def order(self, logits: list[float]) -> list[int]:
        return sorted(range(len(logits)), key=lambda index: -logits[index])[: self.top_n or None]


@router.post("/rerank", "/v1/rerank", "/v2/rerank", body=RerankBody, example=_RERANK_EXAMPLE)
def rerank(call: Call, body: RerankBody) -> PendingReply:
    """Documents by their relevance to a query, best first."""

    def content(scores: list[float], logits: list[float]) -> Json:
        def result(index: int) -> Json:
            document = {"text": body.documents[index]} if body.return_documents else None
            return {"index": index, "document": document, "relevance_score": scores[index]}

        return {"results": one_by_one(map(result, body.order(logits)))}

    return _score_pairs(call, body, [body.query], body.documents, "documents", "rerank-", content)


class SglangRerankBody(RerankBody):
    use_activation: bool | None = False


@router.post("/sglang/v1/rerank", body=SglangRerankBody, example=_RERANK_EXAMPLE)
def rerank_for_sglang(call: Call, body: SglangRerankBody) -> PendingReply:
    """The same as a bare list, with a cross-encoder's raw scores."""

    def content(scores: list[float], logits: list[float]) -> Json:
        def result(index: int) -> Json:
            shown = {"document": body.documents[index]} if body.return_documents else {}
            return {"score": scores[index], **shown, "index": index, "meta_info": None}

        return {"results": one_by_one(map(result, body.order(logits)))}

    pending = _score_pairs(call, body, [body.query], body.documents, "documents", "", content)
    return replace(pending, reply=lambda updates: pending.reply(updates)["results"])


class GenerativeScoringBody(CallFields):
    query: str | Ids
    items: Texts | IdLists
    label_token_ids: Ids = Field(min_length=1)
    apply_softmax: bool = True
    item_first: bool = False
    add_special_tokens: bool = True

    def prompts(self, call: Call, model: ServedModel) -> list[Prompt]:
        """Tokenizes the query and each item apart, as vLLM does, and joins their ids."""
        query = make_prompt(model, "query", self.query, self.add_special_tokens).ids
        items = (make_prompt(model, "items", item, False).ids for item in self.items)
        return call.service.gather(
            Prompt("items", ids + query if self.item_first else query + ids) for ids in items
        )


@router.post(
    "/generative_scoring",
    body=GenerativeScoringBody,
    example={"query": "Is ice cold?", "items": [" Answer:"], "label_token_ids": [57, 299]},
)
def generative_scoring(call: Call, body: GenerativeScoringBody) -> PendingReply:
    """For each item after the query, the probability that the first label is the next token."""
    model = body.served(call, "generate")
    identifier, headers = body.identify(call, "generative-scoring-")
    prompts = body.prompts(call, model)
    options = label_options(list(dict.fromkeys(body.label_token_ids)), body.salt(), body.rank(call))

    def score(row: Floats) -> float:
        return float((pooling.softmax(row) if body.apply_softmax else np.exp(row, dtype=float))[0])

    def reply(updates: list[Update]) -> Json:
        return {
            "id": identifier,
            "object": "list",
            "created": int(time.time()),
            "model": model.name,
            **as_data("score", "score", map(score, label_logprobs(updates))),
            **input_versions(updates),
            "usage": prompt_usage(prompts, updates),
        }

    items, names = [(prompt, options) for prompt in prompts], body.names(identifier, len(prompts))
    job = call.service.generate(model, items, names, exclusive=False)
    return PendingReply(job, reply, headers=headers)
