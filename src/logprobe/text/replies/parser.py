"""Splits an assistant's output into reasoning, content and tool calls, piece by piece.

The result does not depend on how the text is cut into pieces. Only the start of a marker is ever
read twice, and a call's notation is read once, when the call has ended. So the time is linear.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal

from logprobe.text.markers import partial_match
from logprobe.text.replies.formats import CallFormat, Layout, Section
from logprobe.text.replies.literals import Cursor, skip_space
from logprobe.text.replies.notations import Schemas


@dataclass(frozen=True)
class Part:
    kind: Literal["reasoning", "content", "call"]
    text: str  # For a call, its arguments in JSON.
    start: int  # In the whole output.
    name: str | None = None  # Of a call's function.


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))


class ReplyParser:
    """Reads one reply in the formats of a `Layout`."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._channels = layout.reasoning.channels if layout.reasoning else None
        self._message_ends = self._channels.message_ends if self._channels else ()
        self.section: Section = layout.start
        self.answer_start = 0 if layout.start == "answer" else None  # Of the answer that it is in.
        self.has_reasoned = False
        self._text, self._at, self._offset = "", 0, 0  # `_offset` is where `_text` begins.
        self._kept: list[str] = []  # Read, and not yet given: white space, a header or a call.
        self._parts: list[Part] = []
        self._final = self._quoted = self._after_call = False

    @property
    def held(self) -> str:
        """The end of the text, which may yet become a marker."""
        return self._text[self._at :]

    def feed(self, text: str, final: bool = False) -> list[Part]:
        self._offset += self._at
        self._text, self._at, self._final = self.held + text, 0, final
        while following := _SECTIONS[self.section](self):
            self.section = following
        parts, self._parts = self._parts, []
        return parts

    # Reading

    def _keep(self, end: int) -> None:
        if end > self._at:
            self._kept.append(self._text[self._at : end])
            self._at = end

    def _take(self) -> tuple[str, int]:
        """Hands over what is kept, and where it begins."""
        text, self._kept = "".join(self._kept), []
        return text, self._offset + self._at - len(text)

    def _give(self, kind: Literal["reasoning", "content"]) -> bool:
        if given := bool(self._kept):
            self._parts.append(Part(kind, *self._take()))
        return given

    def _until(self, markers: tuple[str, ...]) -> str | None:
        """Keeps the text before the next marker, and returns that. It is not passed yet."""
        text = self._text
        if markers and (found := _any_of(markers).search(text, self._at)):
            self._keep(found.start())
            return found[0]
        unread = 0 if self._final else len(text) - self._at
        self._keep(len(text) - max((partial_match(text, m, unread) for m in markers), default=0))
        return None

    def _leading(self, markers: tuple[str, ...]) -> str | None:
        """The marker that follows any white space: "" if none does, None if it is too early."""
        self._keep(skip_space(self._text, self._at))
        if found := _any_of(markers).match(self._text, self._at):
            return found[0]
        start = self._text[self._at : self._at + max(map(len, markers))]
        return None if not self._final and any(m.startswith(start) for m in markers) else ""

    def _begin_answer(self) -> Section:
        self.answer_start = self._offset + self._at - sum(map(len, self._kept))
        return "answer"

    def _end_message(self, marker: str) -> Section:
        self._at += len(marker)
        self.answer_start, self._after_call = None, False
        return "opening"

    # Each section reads what it can, and names the next one if it has ended.

    def _opening(self) -> Section | None:
        if not (reasoning := self._layout.reasoning):
            return self._begin_answer()
        channels = self._channels
        found = self._leading(channels.header_starts if channels else (reasoning.opening,))
        if not found:
            return None if found is None else self._begin_answer()
        self._take()
        if channels:
            return "header"
        self._at += len(found)
        return "reasoning"

    def _header(self) -> Section | None:
        channels, calls = self._channels, self._layout.calls
        assert channels
        if not (marker := self._until((channels.header_end,))):
            return None
        self._keep(self._at + len(marker))
        header = "".join(self._kept)
        if channels.recipient in header and calls and not calls.openings:
            return "call"
        self._take()
        return "reasoning" if channels.reasoning in header else self._begin_answer()

    def _reasoning(self) -> Section | None:
        assert self._layout.reasoning
        marker = self._until(self._message_ends or (self._layout.reasoning.closing,))
        self._give("reasoning")
        self.has_reasoned = True
        if not marker:
            return None
        following = self._end_message(marker)
        return following if self._channels else self._begin_answer()

    def _answer(self) -> Section | None:
        calls = self._layout.calls
        found = self._leading(calls.openings) if calls and calls.whole_answer else ""
        return None if found is None else "call" if found else "content"

    def _content(self) -> Section | None:
        calls = self._layout.calls
        if self._after_call:  # The space between and after calls is not content.
            self._at = skip_space(self._text, self._at)
        openings = calls.openings if calls and not calls.whole_answer else ()
        marker = self._until(openings + self._message_ends)
        self._after_call &= not self._give("content")
        if marker not in openings:
            return self._end_message(marker) if marker else None
        self._keep(self._at + len(marker))
        return "call"

    def _call(self) -> Section | None:
        calls = self._layout.calls
        assert calls
        followed = () if calls.whole_answer else calls.openings
        marker = self._skip_call(((calls.closing,) if calls.closing else followed), calls)
        if not (marker or self._final):
            return None
        closing = marker if marker and marker == calls.closing else ""
        self._keep(self._at + len(closing))
        text, start = self._take()
        opening = next((each for each in followed if text.startswith(each)), "")
        inside = text[len(opening) :]
        if calls.closing:  # Not `closing`: a stray quote can have hidden that of the last call.
            inside = inside.rstrip().removesuffix(calls.closing)
        found, rest = _read_calls(inside, calls, self._layout.schemas)
        self._parts += (Part("call", arguments, start, name) for name, arguments in found)
        if unread := rest if found else text:
            self._parts.append(Part("content", unread, start + len(text) - len(unread)))
        self._after_call = not unread
        return "content"

    def _skip_call(self, ends: tuple[str, ...], calls: CallFormat) -> str | None:
        """Keeps the text up to the first of the ends that is not quoted, and returns that."""
        ends += self._message_ends
        if not (quote := calls.quote):
            return self._until(ends)
        inside, outside = quote.closings + quote.escapes, (quote.opening, *ends)
        while marker := self._until(inside if self._quoted else outside):
            if marker in ends and not self._quoted:
                break
            self._keep(self._at + len(marker))
            self._quoted = marker in quote.escapes if self._quoted else True
        return marker


# Not bound methods, which would be cycles that only the garbage collector frees.
_SECTIONS: dict[Section, Callable[[ReplyParser], Section | None]] = {
    section: getattr(ReplyParser, f"_{section}")
    for section in ("opening", "header", "reasoning", "answer", "content", "call")
}


def _read_calls(
    text: str, calls: CallFormat, schemas: Schemas
) -> tuple[list[tuple[str, str]], str]:
    """The calls of a text and what follows them, or no call if any part of it is broken."""
    cursor = Cursor(text)
    try:
        found = [
            (name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
            for name, arguments in calls.notation(cursor, schemas)
        ]
        for name, arguments in found:
            (name + arguments).encode()  # Fails for a lone surrogate, or a name that is not text.
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return [], ""
    rest = text[cursor.at :].lstrip()
    return ([], "") if rest and (calls.closing or calls.whole_answer) else (found, rest)
