"""vLLM's routes for rewards, classes and embeddings."""

import base64
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import AliasChoices, Field

from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.program.arrays import Floats
from logprobe.server.dialects.common_fields import MEDIA_SETTINGS
from logprobe.server.dialects.messages import Message, TemplateFields
from logprobe.server.dialects.openai.errors import OPENAI
from logprobe.server.dialects.openai.fields import CallFields
from logprobe.server.dialects.reply_parts import Usage, input_versions, states
from logprobe.server.http.context import Call
from logprobe.server.http.lazy_json import numbers, one_by_one
from logprobe.server.http.replies import PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Inputs, Json, Many, Unread
from logprobe.service import pooling
from logprobe.service.loading.model import ServedModel
from logprobe.service.prompts import Prompt, as_batch, truncation_limit
from logprobe.text.tokenizer import Side

router = Router("vLLM pooling", OPENAI)


class PoolingFields(CallFields):
    unread = Unread(
        harmless=(*MEDIA_SETTINGS, "user"),
        refused=("max_tokens_per_doc", "embed_overrides"),
        neutral={"padding": ("do_not_pad",), "embed_override_token_id": ()},
    )
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "activation", "softmax", "normalize")
    )

    def start(
        self,
        call: Call,
        model: ServedModel,
        prompts: Sequence[Prompt],
        prefix: str,
        content: Callable[[list[Floats]], Json],
        each_token: bool = False,
    ) -> PendingReply:
        """Starts the job. `content` words the rows that each input gave."""
        identifier, headers = self.identify(call, prefix)
        names = self.names(identifier, len(prompts)) if self.rid else ()
        job = call.service.pool(
            model,
            prompts,
            each_token=each_token,
            priority=self.rank(call),
            salt=self.salt(),
            names=names,
        )

        def reply(updates: list[Update]) -> Json:
            head = {
                "id": identifier,
                "object": "list",
                "created": int(time.time()),
                "model": model.name,
            }
            return (
                head
                | input_versions(updates)
                | content(states(updates))
                | {"usage": Usage(prompts).total(updates)}
            )

        return PendingReply(job, reply, headers=headers)

    def activate(self, model: ServedModel, values: Floats) -> Floats:
        return pooling.activated(model, values, self.use_activation)


class InputBody(PoolingFields, TemplateFields):
    input: Inputs | None = None
    messages: Many[Message] | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None

    def prompts(self, call: Call, model: ServedModel) -> list[Prompt]:
        truncation = truncation_limit(model, self.truncate_prompt_tokens), self.truncation_side
        if self.messages is not None and self.input is None:
            if self.prompt_name is not None:
                raise RequestError("prompt_name", "it goes before a text, and not before messages")
            chat, special = (
                self.chat(self.messages, generating=False),
                bool(self.add_special_tokens),
            )
            return [
                pooling.conversation_prompt(
                    model, call.service.settings, chat, *truncation, special
                )
            ]
        if self.input is None or self.messages is not None:
            raise RequestError("input", "give either input or messages")
        special = self.add_special_tokens is not False
        return call.service.gather(
            pooling.input_prompt(model, "input", value, *truncation, special, self.prompt_name)
            for value in as_batch(self.input)
        )


class EmbeddingBody(InputBody):
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"
    dimensions: int | None = None

    def check(self, model: ServedModel) -> None:
        if self.dimensions not in (None, model.output_size):
            raise RequestError("dimensions", f"{model.name} only gives {model.output_size}")

    def encode(self, values: Floats) -> Any:
        if self.encoding_format == "float":
            return numbers(values)
        if self.embed_dtype == "bfloat16":  # The upper half, rounded to the nearest even.
            bits = values.view(np.uint32)
            packed = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
        else:
            packed = values.astype(self.embed_dtype)
        return base64.b64encode(
            (packed.byteswap() if self.endianness == "big" else packed).tobytes()
        ).decode()


def as_data(kind: str, key: str, values: Iterable[Any]) -> Json:
    items = ({"index": i, "object": kind, key: value} for i, value in enumerate(values))
    return {"data": one_by_one(items)}


@router.post("/v1/embeddings", body=EmbeddingBody, example={"input": "Ice is cold"})
def embeddings(call: Call, body: EmbeddingBody) -> PendingReply:
    """Unit-length embeddings, or a reward model's raw output."""
    model = body.served(call, "embed", "score")
    body.check(model)

    def content(outputs: list[Floats]) -> Json:
        vectors = (rows.ravel() for rows in outputs)
        if model.head.task == "embed":
            vectors = (body.activate(model, vector) for vector in vectors)
        return as_data("embedding", "embedding", map(body.encode, vectors))

    return body.start(call, model, body.prompts(call, model), "embd-", content)


class PoolingBody(EmbeddingBody):
    unread = Unread(refused=("data",))
    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = None


@router.post(
    "/pooling", body=PoolingBody, example={"input": "Ice is cold", "use_activation": False}
)
def pool(call: Call, body: PoolingBody) -> PendingReply:
    """A head's output for each input, or for each token or step of it."""
    if body.task is None:
        model = body.served(call, "score", "embed")
    else:
        model = body.served(call, "embed" if body.task.endswith("embed") else "score")
    body.check(model)
    # vLLM reads these reward heads at every token unless told otherwise.
    by_token = model.definition.architecture.endswith("ForRewardModel")
    each_token = pooling.has_rows(model) or (
        body.task.startswith("token_") if body.task else by_token
    )

    def content(outputs: list[Floats]) -> Json:
        values = (rows if each_token else rows.ravel() for rows in outputs)
        return as_data("pooling", "data", (body.encode(body.activate(model, v)) for v in values))

    return body.start(call, model, body.prompts(call, model), "pool-", content, each_token)


def whole_input_model(call: Call, body: CallFields, *tasks: Any) -> ServedModel:
    model = body.served(call, *tasks)
    if pooling.has_rows(model):
        raise RequestError(
            "model", f"{model.name} scores each token or step: use /pooling or /v1/reward"
        )
    return model


@router.post("/classify", "/v1/classify", body=InputBody, example={"input": "Ice is cold"})
def classify(call: Call, body: InputBody) -> PendingReply:
    """The probability of each label. A body with `text` or `input_ids` is SGLang's."""
    model = whole_input_model(call, body, "score")

    def item(index: int, rows: Floats) -> Json:
        label, probabilities = model.head.labels[rows[0].argmax()], body.activate(model, rows[0])
        return {
            "index": index,
            "label": label,
            "probs": probabilities.tolist(),
            "num_classes": len(rows[0]),
        }

    def content(outputs: list[Floats]) -> Json:
        return {"data": one_by_one(item(index, rows) for index, rows in enumerate(outputs))}

    return body.start(call, model, body.prompts(call, model), "classify-", content)
