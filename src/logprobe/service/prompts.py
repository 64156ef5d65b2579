"""From what callers send (text, ids, messages, embeddings) to checked prompts."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from logprobe.backends.step import NO_SECOND_SEGMENT, Floats
from logprobe.engine.request import row_keys
from logprobe.errors import RequestError
from logprobe.models.files.checkpoint import read_tensors
from logprobe.models.files.tensors import FLOATS
from logprobe.service.model import ServedModel
from logprobe.service.settings import Settings
from logprobe.text.template import Message, render
from logprobe.text.tokenizer import text_offsets
from logprobe.text.transcript import decode_prompt

Side = Literal["left", "right"]


@dataclass(frozen=True)
class Prompt:
    field: str  # For errors.
    ids: list[int]  # Zeros, for embeddings.
    source: tuple[str, bool] | None = None  # Its text, and whether special tokens were added.
    embeddings: Floats | None = None
    second_segment: int = NO_SECOND_SEGMENT
    following: int | None = None  # Only scored: it takes no place in the context.

    def keys(self) -> list[int]:
        """What the engine knows it by: its ids, or digests of its embeddings."""
        return self.ids if self.embeddings is None else row_keys(self.embeddings)

    def echo(self, model: ServedModel) -> tuple[str, list[int]]:
        """Its text, as given if it came as text, and each token's offset in that."""
        if self.source:  # Encoded again, because an encoding takes a hundred bytes a token.
            return self.source[0], text_offsets(model.tokenizer.encode(*self.source))
        return decode_prompt(model.vocabulary, self.ids)

    def truncated(self, limit: int | None, side: Side) -> "Prompt":
        if limit is None or len(self.ids) <= limit:
            return self
        kept = slice(len(self.ids) - limit, None) if side == "left" else slice(limit)
        rows = None if self.embeddings is None else self.embeddings[kept]
        return replace(self, ids=self.ids[kept], source=None, embeddings=rows)


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    template: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)


def check_ids(model: ServedModel, field: str, ids: Sequence[int]) -> None:
    if ids and (min(ids) < 0 or max(ids) >= model.size):
        bad = next(token for token in ids if not 0 <= token < model.size)
        raise RequestError(
            field, f"token id {bad} is outside the vocabulary, 0 to {model.size - 1}"
        )


def truncation_limit(model: ServedModel, wanted: int | None, reserved: int = 0) -> int | None:
    """The value of `truncate_prompt_tokens`, where -1 stands for as many as fit."""
    room = model.context - reserved
    if wanted is not None and (wanted < -1 or wanted == 0 or wanted > room or room < 1):
        raise RequestError(
            "truncate_prompt_tokens",
            f"must be -1 or from 1 to {room}, the room that the maximum context length leaves",
        )
    return room if wanted == -1 else wanted


def as_batch(value: str | list[Any]) -> list[str | list[int]]:
    """The prompts in any of the four forms: a text, ids, or a list of either."""
    return [value] if isinstance(value, str) or not value or isinstance(value[0], int) else value


def make_prompt(
    model: ServedModel, field: str, value: str | list[int], add_special_tokens: bool = True
) -> Prompt:
    if not isinstance(value, str):
        return Prompt(field, value)
    source = value, add_special_tokens
    return Prompt(field, model.tokenizer.encode(*source).ids, source)


def embedded_prompt(model: ServedModel, field: str, value: str | list[list[float]]) -> Prompt:
    """From rows of numbers, or base64 of one tensor as safetensors or `torch.save` wrote it."""
    width = model.program.hidden_size
    try:
        with np.errstate(over="ignore"):
            rows = _decode_rows(value) if isinstance(value, str) else np.array(value, np.float32)
    except ValueError as error:
        raise RequestError(field, f"it cannot be read: {error}") from error
    if rows.ndim != 2 or rows.shape[1] != width:
        raise RequestError(field, f"the shape must be [tokens, {width}], and is {list(rows.shape)}")
    if not np.isfinite(rows).all():
        raise RequestError(field, "it holds NaN or infinity")
    return Prompt(field, [0] * len(rows), embeddings=np.ascontiguousarray(rows))


def _decode_rows(encoded: str) -> Floats:
    tensors = list(read_tensors(base64.b64decode(encoded, validate=True)).values())
    if len(tensors) != 1 or tensors[0].dtype not in FLOATS:
        raise ValueError("it must hold exactly one tensor of floats")
    shape = tensors[0].shape
    if len(shape) < 2 or shape[:-2] not in ((), (1,)) or not all(shape):
        raise ValueError(f"the shape must be [tokens, hidden], and is {list(shape)}")
    return tensors[0].rows(0, shape[-2])


def plain_message(message: Message) -> Message:
    """A message as templates expect it: text for content, objects for a call's arguments."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        for part in content:
            if not isinstance(part, str) and not isinstance(part.get("text"), str):
                raise RequestError(
                    "messages", f"content of type {part.get('type')} is not supported"
                )
        content = "\n".join(part if isinstance(part, str) else part["text"] for part in content)
    plain: Message = message | {"content": content}
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        plain |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [call | {"function": _parsed(call.get("function"))} for call in calls]
    return plain


def _parsed(function: Any) -> Any:
    try:
        arguments = function.get("arguments") or {}
        return function | {
            "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments
        }
    except (AttributeError, ValueError, RecursionError) as error:
        raise RequestError(
            "messages", "a tool call needs a function with JSON arguments"
        ) from error


def template_for(model: ServedModel, settings: Settings, chat: Chat) -> str:
    own = chat.template or chat.variables.get("chat_template")
    if own and not settings.trust_request_chat_template:
        raise RequestError(
            "chat_template", "the server needs --trust-request-chat-template for this"
        )
    source = (
        own or (chat.tools and model.templates.get("tool_use")) or model.templates.get("default")
    )
    if not source:
        raise RequestError("messages", f"{model.name} has no chat template: see --chat-template")
    return str(source)


def render_chat(model: ServedModel, settings: Settings, chat: Chat) -> str:
    if not chat.messages:
        raise RequestError("messages", "must not be empty")
    if chat.add_generation_prompt and chat.continue_final_message:
        raise RequestError("continue_final_message", "it contradicts add_generation_prompt")
    variables = {
        "documents": None,
        **model.tokenizer.special_tokens,
        **settings.chat_template_kwargs,
        **chat.variables,
        "tools": chat.tools,
        "add_generation_prompt": chat.add_generation_prompt,
    }
    messages = [plain_message(message) for message in chat.messages]
    text = render(
        template_for(model, settings, chat),
        messages,
        variables,
        chat.continue_final_message,
        settings.limits.max_template_seconds,
    )
    return text.encode(errors="replace").decode()  # Parsed arguments may hold lone surrogates.


def chat_prompt(
    model: ServedModel, settings: Settings, chat: Chat, add_special_tokens: bool = False
) -> Prompt:
    text = render_chat(model, settings, chat)
    return make_prompt(model, "messages", text, add_special_tokens and not has_bos(model, text))


def has_bos(model: ServedModel, text: str) -> bool:
    """Whether a template has written the opening token, so that adding one would make two."""
    bos = model.tokenizer.special_tokens.get("bos_token")
    return bos is not None and text.startswith(bos)
