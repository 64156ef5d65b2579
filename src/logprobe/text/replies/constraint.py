"""Holds a grammar back until the reasoning has ended, so that it shapes the answer alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from logprobe.program.arrays import Bitmask, allows, bitmask_of
from logprobe.text.grammar import Matcher
from logprobe.text.replies.formats import Layout, ReasoningFormat
from logprobe.text.replies.parser import ReplyParser
from logprobe.text.tokenizer import Tokenizer
from logprobe.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class _Markers:
    """A format's markers in one model's tokens."""

    vocabulary: Vocabulary
    hidden: frozenset[int]  # The tokens that the reply's text leaves out.
    ends: frozenset[int]  # The tokens that end the output.
    openings: Sequence[list[int]]  # What the model may write in place of the answer's start.
    closing: str
    needs_header: bool


class AnswerMatcher:
    """The engine's `Constraint` for a reply that can reason before it answers."""

    def __init__(self, matcher: Matcher, layout: Layout, markers: _Markers) -> None:
        self._fresh, self._layout, self._markers = matcher, layout, markers
        self._parser = ReplyParser(layout)
        self._restart()

    @classmethod
    def around(
        cls,
        matcher: Matcher,
        layout: Layout,
        tokenizer: Tokenizer,
        vocabulary: Vocabulary,
        hidden: frozenset[int],
        ends: frozenset[int],
    ) -> "AnswerMatcher":
        reasoning = layout.reasoning
        assert reasoning
        openings = _openings(reasoning, tokenizer, vocabulary)
        framed = bool(reasoning.channels and openings)
        markers = _Markers(vocabulary, hidden, ends, openings, reasoning.closing, framed)
        return cls(matcher, layout, markers)

    @property
    def _answering(self) -> bool:
        return self._parser.answer_start is not None

    def copy(self) -> "AnswerMatcher":
        return AnswerMatcher(self._fresh, self._layout, self._markers)

    def _restart(self) -> None:
        self._matcher = self._fresh.copy()
        self._begun: list[int] = []  # The tokens that can still be either an opening or the answer.
        self._fits = not self._markers.needs_header  # Whether the grammar has taken them.

    def allowed(self) -> Bitmask:
        if self._answering:
            return self._matcher.allowed()
        markers, count, size = self._markers, len(self._begun), self._matcher.size
        if self._parser.section == "reasoning":
            # The grammar could not check the rest of a token that went on behind the closing, and
            # an output that ended here would have no answer.
            overrunning = markers.vocabulary.overrunning(self._parser.held, markers.closing)
            return ~bitmask_of([*overrunning, *markers.ends], size)
        following = [
            ids[count] for ids in markers.openings if ids[count:] and ids[:count] == self._begun
        ]
        mask = bitmask_of(following, size)
        return mask | self._matcher.allowed() if self._fits else mask

    def advance(self, token: int) -> bool:
        if self._answering:
            return self._matcher.advance(token)
        before, markers = self._parser.section, self._markers
        if before != "reasoning":
            self._begun.append(token)
            self._fits = self._fits and allows(self._matcher.allowed(), token)
            if self._fits and self._matcher.advance(token):
                return True
        if token not in markers.hidden:
            self._parser.feed(markers.vocabulary.pieces[token].decode(errors="replace"))
        if (before == "reasoning") != (self._parser.section == "reasoning"):
            self._restart()
        return False


def _openings(
    reasoning: ReasoningFormat, tokenizer: Tokenizer, vocabulary: Vocabulary
) -> list[list[int]]:
    found = []
    for text in reasoning.channels.headers if reasoning.channels else (reasoning.opening,):
        token = tokenizer.id_of(text)
        ids = tokenizer.encode(text, add_special_tokens=False) if token is None else [token]
        pieces = vocabulary.pieces
        if max(ids) < len(pieces) and b"".join(pieces[t] for t in ids).lstrip() == text.encode():
            found.append(ids)
    return found
