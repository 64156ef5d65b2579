"""POST /v1/chat/completions"""

from typing import Any, Literal

from pydantic import AliasChoices, Field, model_validator

from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.server.dialects.common_fields import FLAT_ENCODINGS, FLAT_REPLIES
from logprobe.server.dialects.messages import Message, ThinkingFields
from logprobe.server.dialects.openai.assistant import Reader, Turn, call_id
from logprobe.server.dialects.openai.envelope import Envelope
from logprobe.server.dialects.openai.errors import OPENAI
from logprobe.server.dialects.openai.fields import TextFields
from logprobe.server.dialects.openai.logprobs import chat_logprobs, id_name, prompt_logprobs
from logprobe.server.dialects.openai.tools import ToolChoice
from logprobe.server.dialects.reply_parts import finite
from logprobe.server.http.context import Call
from logprobe.server.http.replies import ErrorFormat, PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Ids, Json, Many, Unread
from logprobe.service.chat import Chat, render_chat
from logprobe.service.loading.model import ServedModel
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt, detokenized, make_prompt
from logprobe.text.history import text_of

router = Router("OpenAI and vLLM", ErrorFormat(OPENAI.shape, {"logprobs": "top_logprobs"}))


class ChatBody(TextFields, ThinkingFields):
    unread = Unread(
        harmless=(*FLAT_ENCODINGS, "stream_reasoning", "prediction", "doc_split_options"),
        refused=(
            *FLAT_REPLIES,
            *("functions", "audio", "image_data", "web_search_options", "moderation"),
            *("return_meta_info", "return_input_ids_in_sglext", "return_output_ids_in_sglext"),
            *("return_sampling_mask", "sampling_logprobs_mode", "task", "completion_token_ids"),
        ),
        neutral={
            "modalities": (["text"],),
            "verbosity": ("medium",),
            "function_call": ("none", "auto"),  # With no `functions`, both ask for nothing.
            **dict.fromkeys(("reasoning_max_tokens", "response_max_tokens"), ()),
        },
    )
    messages: Many[Message] | str = Field(default_factory=list)
    # They take the place of the rendered messages.
    input_ids: Ids = Field([], validation_alias=AliasChoices("input_ids", "prompt_token_ids"))
    disable_chat_template: bool = False  # FastDeploy's: the first message is the whole prompt.
    min_new_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    return_logprob: bool = False  # LMDeploy's.
    add_special_tokens: bool | None = None
    do_preprocess: Literal[True] = True  # LMDeploy's; a string for `messages` skips the template.
    separate_reasoning: bool | None = None
    include_reasoning: bool = True
    return_prompt_text: bool = False
    return_prompt_token_ids: bool = False
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool = True

    @model_validator(mode="before")
    @classmethod
    def _lift_kwargs(cls, data: Any) -> Any:
        """Lifts out the options that LMDeploy's client nests under `kwargs`."""
        if isinstance(data, dict) and isinstance(nested := data.get("kwargs"), dict):
            return nested | {k: v for k, v in data.items() if v is not None and k != "kwargs"}
        return data

    @model_validator(mode="before")
    @classmethod
    def _refuse_options_in_metadata(cls, data: Any) -> Any:
        """FastDeploy reads options from there. OpenAI's labels are always text."""
        if isinstance(data, dict) and isinstance(labels := data.get("metadata"), dict):
            for name in labels.keys() & cls.model_fields.keys() - data.keys():
                if not isinstance(labels[name], str | None):
                    raise RequestError("metadata", f"{name} is not read there: send it beside it")
        return data

    def source(self) -> Chat | str | list[int]:
        """The conversation to render, or else the prompt itself."""
        if self.input_ids or isinstance(self.messages, str):
            return self.input_ids or str(self.messages)
        chat = self.asked(self.messages)
        if not (self.disable_chat_template and chat.messages):
            return chat
        if len(chat.messages) > 1:
            raise RequestError("disable_chat_template", "it needs exactly one message")
        return text_of(chat.messages[0])

    def chat_options(self, call: Call, model: ServedModel, prompt: Prompt) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "it needs logprobs: true")
        listed = self.prompt_logprobs
        listed = self.top_logprobs if self.echo and listed is None else listed
        if self.new_tokens == 0 and listed is None:
            raise RequestError("max_tokens", "0 needs echo or prompt_logprobs")
        return self.text_options(
            call,
            model,
            prompt,
            min_tokens=self.min_new_tokens or self.min_tokens,
            logprobs=self.top_logprobs if self.logprobs or self.return_logprob else None,
            prompt_logprobs=listed,
            ranks=True,
        )


class ChatCompletion(Envelope):
    prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, call: Call, body: ChatBody) -> None:
        model, settings = body.served(call, "generate"), call.service.settings
        self._body, self._role, self._echo = body, call.settings.response_role, ""
        tools = ToolChoice(body.tools, body.tool_choice, body.parallel_tool_calls)
        source, truncation = body.source(), body.truncation(model, 1)
        chat = source if isinstance(source, Chat) else None
        if isinstance(source, list):
            prompt = make_prompt(model, "input_ids", source, False, *truncation)
            self._text = detokenized(model, settings.limits, "input_ids", prompt.ids)
        else:
            self._text = source if isinstance(source, str) else render_chat(model, settings, source)
            special = not chat if body.add_special_tokens is None else body.add_special_tokens
            prompt = make_prompt(model, "messages", self._text, special, *truncation, not chat)
        if chat and body.echo and chat.messages[-1]["role"] == self._role:
            self._echo = text_of(chat.messages[-1])
        self._turn = Turn(call, model, self._text, chat, tools, body.separate_reasoning)
        options = self._turn.options(body.chat_options(call, model, prompt))
        super().__init__(call, body, model, [prompt], options, body.routes_for_sglang(model))
        self._name = id_name if body.tokens_as_ids(call) else model.vocabulary.labels.__getitem__
        self._readers: dict[int, Reader] = {}

    def choice(self, update: Update, first: bool) -> Json:
        body, ended = self._body, update.finish_reason
        reader = self._turn.reader() if first else self._readers.pop(update.index)
        if not ended:
            self._readers[update.index] = reader
        said = {"reasoning": list[str](), "content": [self._echo] if first else []}
        calls, index = list[Json](), reader.calls - 1
        for part in reader.feed(update.text, final=ended is not None):
            if part.kind != "call":
                said[part.kind].append(part.text)
            elif part.name is not None:
                function = {"name": part.name, "arguments": part.text}
                index += 1
                calls.append(
                    {"index": index, "id": call_id(), "type": "function", "function": function}
                )
            elif calls:
                calls[-1]["function"]["arguments"] += part.text
            else:
                calls.append({"index": index, "function": {"arguments": part.text}})

        reasoning = ("".join(said["reasoning"]) if body.include_reasoning else "") or None
        message: Json = {
            "role": self._role,
            "content": "".join(said["content"]) or (None if calls or reasoning else ""),
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            **dict.fromkeys(("refusal", "annotations", "audio", "function_call")),
        }
        called = ended == "stop" and reader.calls and self._turn.tools.named is None
        logprobs = None
        if update.scores is not None and body.logprobs:
            vocabulary, chosen = self.model.vocabulary, body.logprob_token_ids
            logprobs = {
                "content": chat_logprobs(
                    vocabulary, self._name, update.token_ids, update.scores, chosen
                )
            }
        choice: Json = {
            "index": update.index,
            "message": message | {"tool_calls": calls} if calls else message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if called else ended,
            "stop_reason": self.stop_reason(update),
            "token_ids": update.token_ids if body.return_token_ids else None,
        }
        if update.scores is not None and body.return_logprob:
            pairs = zip(finite(update.scores.values).tolist(), update.token_ids, strict=True)
            choice["output_token_logprobs"] = list(pairs)
        if first and body.return_prompt_token_ids:
            choice["prompt_token_ids"] = self.prompts[0].ids
        return choice

    def deltas(self, choice: Json, first: bool) -> list[Json]:
        message = choice.pop("message")
        opening = {"role": message.pop("role"), "content": ""}
        choice["delta"] = {key: value for key, value in message.items() if value is not None}
        if not first:
            return [choice]
        return [
            {"index": choice["index"], "delta": opening, "logprobs": None, "finish_reason": None},
            choice,
        ]

    def extras(self, update: Update) -> Json:
        ids, scores = self.prompts[0].ids, update.prompt_scores
        return {
            "prompt_logprobs": None
            if scores is None
            else prompt_logprobs(self.model.vocabulary, ids, scores, -1),
            "prompt_token_ids": ids if self._body.return_token_ids else None,
            "prompt_text": self._text if self._body.return_prompt_text else None,
        }


@router.post(
    "/v1/chat/completions",
    body=ChatBody,
    example={
        "messages": [{"role": "user", "content": "Name a river."}],
        "max_tokens": 8,
        "logprobs": True,
        "top_logprobs": 3,
    },
)
def chat_completions(call: Call, body: ChatBody) -> PendingReply:
    """Answer a conversation."""
    return ChatCompletion(call, body).start()
