"""From messages as clients send them to messages as a chat template expects them."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from logprobe.errors import RequestError
from logprobe.text.template import Message

# Templates read a message's reasoning under one of these.
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_SHORT_ID = re.compile("[0-9A-Za-z]{9}")


class _Habits(NamedTuple):
    """What a template's source says about the messages that it can take."""

    has_developer: bool
    has_thinking_parts: bool
    needs_short_ids: bool  # Mistral's refuse a call's id unless it has nine characters.
    has_one_remark: bool  # gpt-oss's refuses a call that has both reasoning and content.


@lru_cache(maxsize=32)
def _habits(template: str) -> _Habits:
    patterns = (
        r"""['"]developer['"]""",
        r"""== ?['"]thinking['"]""",
        r"length ?!= ?9\b",
        r"message\.content and message\.thinking",
    )
    return _Habits(*(bool(re.search(pattern, template)) for pattern in patterns))


def for_template(messages: Sequence[Message], template: str, leave_open: bool) -> list[Message]:
    """Gives text for content, objects for a call's arguments, and only roles that it knows."""
    habits = _habits(template)
    plain = [_plain(message, habits) for message in messages]
    if leave_open and plain:
        plain[-1]["content"] = text_of(messages[-1])
    if habits.has_developer or all(message.get("role") != "developer" for message in plain):
        return plain
    # Many templates take one system message, and only as the first.
    roles = ("developer", "system")
    said = [text for m in plain if m.get("role") in roles and (text := text_of(m))]
    others = [message for message in plain if message.get("role") not in roles]
    return [{"role": "system", "content": "\n\n".join(said)}, *others]


def text_of(message: Message) -> str:
    """A message's content, with its parts on lines of their own."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(map(_text_of_part, content))


def _text_of_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type")
    own = kind if kind in ("thinking", "refusal") and kind in part else "text"
    if not isinstance(text := part.get(own), str):
        raise RequestError("messages", f"content of type {kind} is not supported")
    return text


def _is_thinking(part: Any) -> bool:
    return not isinstance(part, str) and part.get("type") == "thinking"


def _plain(message: Message, habits: _Habits) -> Message:
    plain: Message = message | {"content": text_of(message)}
    if habits.has_thinking_parts and any(map(_is_thinking, parts := message.get("content") or ())):
        kinds = ("thinking" if _is_thinking(part) else "text" for part in parts)
        plain["content"] = [
            {"type": kind, kind: _text_of_part(part)}
            for kind, part in zip(kinds, parts, strict=True)
        ]
    if reasoning := next(filter(None, map(message.get, _REASONING_KEYS)), None):
        plain |= dict.fromkeys(_REASONING_KEYS, reasoning)
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_plain_call(call, habits) for call in calls]
        if habits.has_one_remark and reasoning and plain["content"]:
            plain |= {"thinking": f"{reasoning}\n{plain['content']}", "content": ""}
    return _with_short_id(plain, "tool_call_id", habits)


def _plain_call(call: Any, habits: _Habits) -> Message:
    if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
        raise RequestError("messages", "a tool call needs a function")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # Arguments that were cut short stay in the history, and would fail every later turn.
        text, arguments = arguments, {}
        with suppress(ValueError, RecursionError):
            arguments = json.loads(text)
    return _with_short_id(call | {"function": function | {"arguments": arguments}}, "id", habits)


def _with_short_id(owner: Message, key: str, habits: _Habits) -> Message:
    if not (habits.needs_short_ids and key in owner) or _SHORT_ID.fullmatch(str(owner[key])):
        return owner
    return owner | {key: hashlib.sha256(ascii(owner[key]).encode()).hexdigest()[:9]}
