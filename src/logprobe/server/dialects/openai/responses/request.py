"""The body of a response's request, and the conversation that its items make."""

from typing import Any, Literal

from pydantic import Field

from logprobe.errors import RequestError
from logprobe.server.dialects.common_fields import BOOKKEEPING, MEDIA_SETTINGS, ROUTING
from logprobe.server.dialects.messages import ReasoningSwitch, thinking_variables
from logprobe.server.dialects.openai.chat import ChatBody
from logprobe.server.dialects.openai.fields import CallFields, ProcessorFields
from logprobe.server.dialects.openai.structure import TextFormat
from logprobe.server.http.schemas import Body, Json, Many, Texts, Unread
from logprobe.service.chat import Chat
from logprobe.text.grammar import Grammar
from logprobe.text.history import text_of
from logprobe.text.template import Message

_LOGPROBS = "message.output_text.logprobs"
_STORED = (
    *("store", "background", "previous_response_id", "conversation", "prompt"),
    *("context_management", "previous_input_messages"),
)


class TextConfig(Body):
    unread = Unread(neutral={"verbosity": ("medium",)})
    format: TextFormat | None = None


class ResponsesBody(ProcessorFields, CallFields):
    unread = Unread(
        harmless=(
            *MEDIA_SETTINGS,
            *ROUTING,
            *BOOKKEEPING,
            *("stream_options", "vllm_xargs", "kv_transfer_params", "storage_routing"),
            # These go with built-in tools, images or background work, which are refused.
            *("max_tool_calls", "image", "background_options", "access_programs"),
        ),
        refused=(
            *_STORED,
            *("enable_response_messages", "moderation"),
            # A chat completion's other fields, such as max_tokens, are not read here.
            *ChatBody.model_fields.keys() - {"stream_options", "kv_transfer_params", "n"},
        ),
        neutral={
            "truncation": ("disabled",),
            "n": (1,),
            # For these, false or 0 asks for something.
            **dict.fromkeys(
                ("add_generation_prompt", "separate_reasoning", "do_preprocess"), (True,)
            ),
            **dict.fromkeys(("max_tokens", "max_completion_tokens", "prompt_logprobs"), ()),
            "routed_experts_prompt_start": (),
        },
        reasons=dict.fromkeys(
            _STORED, "nothing is stored here: send the whole conversation as input"
        ),
    )
    input: str | Many[Json]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    include: Texts = []
    top_logprobs: int = 0
    text: TextConfig | None = None
    reasoning: ReasoningSwitch | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    tools: Many[Json] = []
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    stream: bool = False
    return_token_ids: bool = False

    @property
    def logprobs(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None

    def grammars(self) -> list[Grammar]:
        own = self.text.format.grammars() if self.text and self.text.format else []
        return super().grammars() + own

    def functions(self) -> list[Json]:
        """The tools as a chat completion has them, which is what templates take."""
        return [_function(tool, "tools") for tool in self.tools]

    def function_choice(self) -> str | Json:
        choice = self.tool_choice
        return choice if isinstance(choice, str) else _function(choice, "tool_choice")

    def chat(self) -> Chat:
        items = self.input
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        messages = _messages(items)
        if self.instructions:  # Many templates take only one system message.
            opened = messages and messages[0]["role"] == "system"
            said = [self.instructions, *([text_of(messages.pop(0))] if opened else ())]
            messages.insert(0, {"role": "system", "content": "\n\n".join(said)})
        last = items[-1] if items else {}
        goes_on = last.get("role") == "assistant" and last.get("status") in _UNFINISHED
        if last.get("type") == "reasoning" and last.get("status") in _UNFINISHED:
            raise RequestError("input", "a reasoning item that is incomplete cannot be continued")
        switch, given = self.reasoning or ReasoningSwitch(), self.chat_template_kwargs
        enabled = self.enable_thinking if switch.is_on() is None else switch.is_on()
        variables = given | thinking_variables(switch.effort, enabled, given)
        return Chat(messages, not goes_on, goes_on, self.functions() or None, variables=variables)


_UNFINISHED = ("in_progress", "incomplete")


def _function(tool: Json, field: str) -> Json:
    if (kind := tool.get("type")) != "function":
        raise RequestError(field, f"only functions are supported, and not the type {kind!s:.80}")
    if not isinstance(tool.get("name"), str):
        raise RequestError(field, "a function needs a name")
    if tool.get("defer_loading"):
        raise RequestError(field, "defer_loading is not supported")
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": "function", "function": function}


def _text(item: Json, key: str) -> str:
    content = item.get(key) or ""
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, str | dict) for part in parts):
        raise RequestError("input", f"an item's {key} must be text, or a list of parts")
    return text_of({"content": parts})


def _messages(items: list[Json]) -> list[Message]:
    """Makes one message of the reasoning, the text and the calls of each of the model's turns."""
    messages, names = list[Message](), dict[str, Any]()

    def turn(*later: str) -> Message:
        """The assistant's open message, or a new one if that has one of the `later` parts."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, later)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item.get("type") or "message", item:
            case "message", {"role": "assistant"}:
                turn("content")["content"] = _text(item, "content")
            case "message", {"role": str(role)}:
                messages.append({"role": role, "content": _text(item, "content")})
            case "reasoning", _:
                if reasoning := _text(item, "content") or _text(item, "summary"):
                    turn("reasoning", "content", "tool_calls")["reasoning"] = reasoning
                elif item.get("encrypted_content"):
                    raise RequestError("input", "encrypted reasoning cannot be read")
            case "function_call", {"call_id": str(call_id), "name": str(name)}:
                names[call_id], function = name, {"name": name, "arguments": item.get("arguments")}
                call = {"id": call_id, "type": "function", "function": function}
                turn().setdefault("tool_calls", []).append(call)
            case "function_call_output", {"call_id": str(call_id)}:
                if call_id not in names:
                    raise RequestError("input", f"no function_call before it has {call_id:.80}")
                answer = {"tool_call_id": call_id, "name": names[call_id]}
                messages.append({"role": "tool", **answer, "content": _text(item, "output")})
            case ("message" | "function_call" | "function_call_output") as kind, _:
                needed = "a role" if kind == "message" else "a call_id, and a call needs a name"
                raise RequestError("input", f"an item of type {kind} needs {needed}")
            case kind, _:
                raise RequestError("input", f"an item of type {kind!s:.80} is not supported")
    return messages
