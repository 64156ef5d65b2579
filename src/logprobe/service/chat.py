"""From a conversation to its prompt, through the model's chat template."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from logprobe.errors import RequestError
from logprobe.service.limits import over_limit
from logprobe.service.loading.model import ServedModel
from logprobe.service.prompts import Prompt, make_prompt
from logprobe.service.settings import Settings
from logprobe.text.history import for_template
from logprobe.text.replies.formats import REASONING_FORMATS, first_section, taught_reasoning
from logprobe.text.sandbox import size_as_text
from logprobe.text.template import Message, render
from logprobe.text.tokenizer import Side


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    template: str | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)


def plain_messages(settings: Settings, chat: Chat, template: str = "") -> list[Message]:
    """Makes the messages as a template expects them. Far too long a conversation is refused."""
    most = settings.limits.max_prompt_characters
    if size_as_text([chat.messages, chat.tools, chat.variables], 2 * most) > 2 * most:
        raise over_limit("messages", "characters", most, "max-prompt-characters")
    return for_template(chat.messages, template, chat.continue_final_message)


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
    template = template_for(model, settings, chat)
    text = render(
        template,
        plain_messages(settings, chat, template),
        variables,
        chat.continue_final_message,
        settings.limits.max_template_seconds,
        2 * settings.limits.max_prompt_characters,
    )
    return text.encode(errors="replace").decode()  # Parsed arguments may hold lone surrogates.


def answer_opening(model: ServedModel, settings: Settings, chat: Chat) -> str:
    """Renders a conversation up to the first word of an answer that has no reasoning before it."""
    opened = render_chat(model, settings, chat)
    # A finished answer can have more before it: a space, a header, or an empty reasoning.
    begun = [*chat.messages, {"role": "assistant", "content": "A"}]
    finished = replace(
        chat, messages=begun, add_generation_prompt=False, continue_final_message=True
    )
    with suppress(RequestError):
        if (text := render_chat(model, settings, finished)).startswith(opened):
            opened = text.removesuffix("A")
    name = taught_reasoning(template_for(model, settings, chat))
    if name and first_section(reasoning := REASONING_FORMATS[name], opened) == "reasoning":
        return f"{opened}\n{reasoning.closing}\n\n"
    return opened


def chat_prompt(
    model: ServedModel,
    settings: Settings,
    chat: Chat,
    add_special_tokens: bool = False,
    limit: int | None = None,
    side: Side = "left",
) -> Prompt:
    text = render_chat(model, settings, chat)
    return make_prompt(model, "messages", text, add_special_tokens, limit, side, doubles_bos=False)
