"""An assistant's turn, for chat completions and responses: its formats, its options, its parts."""

import uuid
from dataclasses import replace

from logprobe.errors import RequestError
from logprobe.server.dialects.openai.tools import ToolChoice
from logprobe.server.http.context import Call
from logprobe.service.chat import Chat, template_for
from logprobe.service.loading.model import ServedModel
from logprobe.service.options import Options
from logprobe.text.history import text_of
from logprobe.text.replies.formats import (
    CALL_FORMATS,
    REASONING_FORMATS,
    CallFormat,
    Layout,
    ReasoningFormat,
    first_section,
    taught_calls,
    taught_reasoning,
)
from logprobe.text.replies.parser import Part, ReplyParser


def call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class Turn:
    """What a model can write after one prompt."""

    def __init__(
        self,
        call: Call,
        model: ServedModel,
        prompt: str,
        chat: Chat | None,
        tools: ToolChoice,
        separate: bool | None,
    ) -> None:
        """Finds the formats. A prompt that came as text or ids has no `chat`.

        `separate` says whether reasoning is taken out of the content, if the request says so.
        """
        settings, self._model, self.tools = call.settings, model, tools
        template = model.templates.get("default", "")
        template = template_for(model, call.service.settings, chat) if chat else template
        taught = settings.reasoning_format or taught_reasoning(template)
        calls = "json" if tools.mode == "required" else None
        if tools.mode == "auto":
            calls = settings.tool_format or taught_calls(template, self._is_token)
        if calls == "harmony":  # Its calls are messages, which cannot be read apart from the rest.
            taught, separate = calls, True
        name = taught or "think"
        expected = bool(separate or settings.reasoning)
        if separate is None:  # Clients of a server with no parser read <think> in the content.
            separate = expected or name != "think"
        reasoning = REASONING_FORMATS[name]
        continued = text_of(chat.messages[-1]) if chat and chat.continue_final_message else ""
        variables = {
            **call.service.settings.chat_template_kwargs,
            **(chat.variables if chat else {}),
        }
        thinks = variables.get("enable_thinking", expected or reasoning.opening in prompt)
        knows = reasoning.closing in template or self._is_token(reasoning.opening)
        answers = continued or prompt.rstrip().endswith(reasoning.closing)
        divided = reasoning if separate else None
        self._layout = Layout(
            divided,
            CALL_FORMATS[calls] if calls else None,
            tools.schemas,
            first_section(divided, prompt, continued),
            may_reason=bool(reasoning.channels or (thinks and knows and not answers)),
        )
        own: list[CallFormat | ReasoningFormat] = [self._layout.calls] if self._layout.calls else []
        self._formats = [*own, reasoning] if own or separate or name != "think" else []

    def _is_token(self, text: str) -> bool:
        return self._model.tokenizer.id_of(text) is not None

    def options(self, options: Options) -> Options:
        """Adds what the formats need, and the grammar of a forced call."""
        if (forced := self.tools.grammar()) and options.grammar:
            raise RequestError(
                "tool_choice", "a forced call cannot be combined with structured output"
            )
        # A GGUF file names only one end-of-sequence token, and may leave these out.
        ends = (self._model.tokenizer.id_of(stop) for each in self._formats for stop in each.stops)
        known = [token for token in ends if token is not None and token < self._model.vocab_size]
        return replace(
            options,
            grammar=forced or options.grammar,
            layout=self._layout,
            shown_tokens=[token for each in self._formats for token in each.special],
            stop_token_ids=[*options.stop_token_ids, *(() if options.ignore_eos else known)],
        )

    def reader(self) -> "Reader":
        return Reader(ReplyParser(self._layout), self.tools)


class Reader:
    """Reads one choice. A call's part with no name goes on with the call before it."""

    def __init__(self, parser: ReplyParser, tools: ToolChoice) -> None:
        self._parser, self._tools = parser, tools
        self.calls = 0

    def feed(self, text: str, final: bool) -> list[Part]:
        parts = []
        found = self._parser.feed(text, final)
        if final and self._tools.named is not None and not self.calls:
            found.append(Part("content", "", 0))  # The call is reported, even with no arguments.
        for part in found:
            if part.kind == "content" and self._tools.named is not None:
                # The whole answer is that call's arguments.
                part = replace(part, kind="call", name=None if self.calls else self._tools.named)
            if part.name is None or self._tools.parallel or not self.calls:
                self.calls += part.name is not None
                parts.append(part)
        return parts
