"""The routes that deal in token ids."""

from collections.abc import Callable
from typing import Any

from pydantic import Field

from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.server.dialects.common_fields import MEDIA_SETTINGS, ROUTING
from logprobe.server.dialects.messages import Message, ThinkingFields
from logprobe.server.dialects.openai.envelope import Envelope
from logprobe.server.dialects.openai.errors import OPENAI
from logprobe.server.dialects.openai.fields import SamplingFields, StreamFields
from logprobe.server.dialects.openai.logprobs import chat_logprobs, id_name, prompt_logprobs
from logprobe.server.dialects.reply_parts import npy_text
from logprobe.server.http.context import Call
from logprobe.server.http.lazy_json import JsonList, one_by_one, rows
from logprobe.server.http.replies import PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Body, IdLists, Ids, Json, Many, Texts, Unread, as_list
from logprobe.service.chat import render_chat
from logprobe.service.prompts import Prompt, as_batch, check_decodable, tokenized

router = Router("OpenAI and vLLM", OPENAI)


class TokenizeBody(ThinkingFields):
    unread = Unread(
        # A chat completion renders the same prompt whatever these two say.
        harmless=(*MEDIA_SETTINGS, "tool_choice", "response_format"),
    )
    model: str | None = None
    prompt: str | Texts | None = None
    messages: Many[Message] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


@router.post("/tokenize", "/v1/tokenize", body=TokenizeBody, example={"prompt": "Ice is cold"})
def tokenize(call: Call, body: TokenizeBody) -> Json:
    """The ids of a text, of each of a list of texts, or of a rendered conversation."""
    model = call.service.model(body.model)
    settings, raw = call.service.settings, body.messages is None
    if body.messages is not None and body.prompt is None:
        texts = [render_chat(model, settings, body.asked(body.messages))]
    elif body.prompt is not None and body.messages is None:
        texts = as_list(body.prompt)
    else:
        raise RequestError("prompt", "give either prompt or messages")
    special = raw if body.add_special_tokens is None else body.add_special_tokens
    field, spell = "prompt" if raw else "messages", model.tokenizer.backend.id_to_token
    prompts = call.service.gather(
        tokenized(model, settings.limits, field, text, special, raw) for text in texts
    )

    def of_each(word: Callable[[list[int]], Any]) -> Any:
        words = (word(prompt.ids) for prompt in prompts)
        return one_by_one(words) if isinstance(body.prompt, list) else next(words)

    def spelled(ids: list[int]) -> JsonList:
        return rows(len(ids), 1, lambda part: list(map(spell, ids[part])))

    return {
        "count": of_each(len),
        "max_model_len": model.context,
        "tokens": of_each(lambda ids: rows(len(ids), 1, ids.__getitem__)),
        "token_strs": of_each(spelled) if body.return_token_strs else None,
    }


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Ids | IdLists
    skip_special_tokens: bool | None = None


@router.post("/detokenize", "/v1/detokenize", body=DetokenizeBody, example={"tokens": [57, 299]})
def detokenize(call: Call, body: DetokenizeBody) -> Json:
    """The text of ids: vLLM's `prompt` has the special tokens, and SGLang's `text` does not."""
    model, limits = call.service.model(body.model), call.service.settings.limits
    batch: list[Any] = as_batch(body.tokens)
    prompts = call.service.gather(Prompt("tokens", ids) for ids in batch)
    check_decodable(model, limits, "tokens", *batch)

    def decoded(skip: bool) -> Any:
        skip = skip if body.skip_special_tokens is None else body.skip_special_tokens
        texts = (model.tokenizer.decode(prompt.ids, skip) for prompt in prompts)
        return one_by_one(texts) if batch is body.tokens else next(texts)

    return {"prompt": decoded(skip=False), "text": decoded(skip=True)}


class TokenSampling(SamplingFields):
    unread = Unread(
        harmless=(
            *("detokenize", "extra_args", "output_kind", "flat_logprobs", "skip_clone"),
            *("output_text_buffer_length", "skip_reading_prefix_cache"),
        ),
        refused=("trace_decode_token_ids", "guided_decoding", "truncate_prompt_tokens"),
    )
    logprobs: int | None = None
    prompt_logprob_start: int = Field(0, ge=0)  # The token after this position is scored first.
    prompt_logprob_token_ids: Many[Ids] | None = None

    def of_prompt(self) -> Json:
        """The options for the prompt's scores."""
        options: Json = {"first_scored": self.prompt_logprob_start + 1}
        if (rows := self.prompt_logprob_token_ids) is None:
            return options
        return options | {"prompt_id_rows": rows, "prompt_logprobs": self.prompt_logprobs or 0}


class TokenGenerateBody(StreamFields):
    unread = Unread(
        harmless=(
            *MEDIA_SETTINGS,
            *ROUTING,
            *("token_offsets", "parse_context", "reasoning_parser_kwargs"),
            "return_prompt_features",
        ),
        refused=("features", "content_parts", "encode_media_fragment"),
        neutral={"reasoning_ended": (True,)},
    )
    token_ids: Ids
    sampling_params: TokenSampling
    return_token_ids: bool = False
    output_mode: str = Field("tokens", pattern="^(tokens|text)$")


class TokenGeneration(Envelope):
    prefix, id_key = "generate-tokens-", "request_id"
    kind = chunk_kind = "generation"

    def __init__(self, call: Call, body: TokenGenerateBody) -> None:
        self._body, sampling = body, body.sampling_params
        model = body.served(call, "generate")
        options = sampling.options(
            stream=body.stream,
            cache_salt=body.salt(),
            first_routed=sampling.first_routed(call, model),
            kept_sets=call.settings.return_sampling_mask,
            priority=body.rank(call),
            logprobs=sampling.logprobs,
            ranks=True,
            **sampling.of_prompt(),
        )
        super().__init__(call, body, model, [Prompt("token_ids", body.token_ids)], options)

    def choice(self, update: Update, first: bool) -> Json:
        choice: Json = {"index": update.index, "token_ids": update.token_ids, "logprobs": None}
        if (scores := update.scores) is not None:
            # vLLM has had two shapes for an entry, and this is their union.
            chosen = self.options.logprob_token_ids
            content = chat_logprobs(
                self.model.vocabulary, id_name, update.token_ids, scores, chosen, ranked=True
            )
            choice["logprobs"] = {"content": content}
        if self.options.kept_sets:
            choice["sampling_mask"] = one_by_one(kept.tolist() for kept in update.kept)
        if self._body.output_mode == "text":
            choice["text"] = update.text
        return choice | {"finish_reason": update.finish_reason}

    def extras(self, update: Update) -> Json:
        ids, sampling, listed = self._body.token_ids, self._body.sampling_params, None
        scores, chosen = update.prompt_scores, {}
        if scores is not None and sampling.prompt_logprob_token_ids is not None:
            chosen = {"prompt_token_id_logprobs": npy_text(scores.chosen)}
        if scores is not None and sampling.prompt_logprobs is not None:
            listed = prompt_logprobs(
                self.model.vocabulary, ids, scores, -1, self.options.first_scored
            )
        return {
            "prompt_logprobs": listed,
            "prompt_token_ids": ids if self._body.return_token_ids else None,
            **chosen,
        }


@router.post(
    "/inference/v1/generate",
    body=TokenGenerateBody,
    example={"token_ids": [57, 299], "sampling_params": {"max_tokens": 4, "logprobs": 1}},
)
def generate_tokens(call: Call, body: TokenGenerateBody) -> PendingReply:
    """Token ids in, token ids out."""
    return TokenGeneration(call, body).start()
