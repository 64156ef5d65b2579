"""Incremental decoding, and stop strings matched literally across tokens."""

import codecs
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from logprobe.text.markers import partial_match
from logprobe.text.replies.formats import Layout
from logprobe.text.replies.literals import skip_space
from logprobe.text.replies.parser import ReplyParser
from logprobe.text.vocabulary import Vocabulary

_PLACEHOLDER = re.compile("[\ud800-\udfff]")


class Decoder:
    """Holds back the bytes of a character until its last one has come."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.pending = b""
        self.length = 0

    def push(self, token: int) -> tuple[int, str]:
        """The offset of the character that the token begins in, and the text that it completes."""
        offset, text = self.length, self._vocabulary.texts[token]
        if text is None or self.pending:
            piece = self._vocabulary.pieces[token]
            if self.pending and piece:  # Bytes that this token does not continue stand before it.
                broken, _ = codecs.utf_8_decode(self.pending + piece[:1], "replace", False)
                offset += broken.startswith("\ufffd") and not 0x80 <= piece[0] < 0xC0
            data = self.pending + piece
            text, used = codecs.utf_8_decode(data, "replace", False)
            self.pending = data[used:]
        self.length += len(text)
        return offset, text

    def flush(self) -> str:
        text, self.pending = self.pending.decode(errors="replace"), b""
        self.length += len(text)
        return text


def decode_prompt(vocabulary: Vocabulary, ids: list[int]) -> tuple[str, list[int]]:
    """A prompt's text and offsets. A character cut short is left to the output."""
    texts = [text for token in ids if (text := vocabulary.texts[token]) is not None]
    if len(texts) == len(ids):
        offsets = [0, *accumulate(map(len, texts))][:-1]
    else:
        decoder = Decoder(vocabulary)
        pushed = [decoder.push(token) for token in ids]
        offsets = [offset for offset, _ in pushed]
        texts = [text for _, text in pushed]
    whole = "".join(texts)
    if vocabulary.strips_first_space and whole.startswith(" "):
        return whole[1:], [max(0, offset - 1) for offset in offsets]
    return whole, offsets


@dataclass(frozen=True)
class Stops:
    """Stop strings, in the form in which an output is searched for them.

    A special token that the text leaves out can still be part of one. In the search it is a
    placeholder: one lone surrogate, which decoded text never has.
    """

    patterns: Mapping[str, str]  # Each with the stop string that it stands for.
    placeholders: Mapping[int, str]

    @classmethod
    def of(cls, stops: Sequence[str], vocabulary: Vocabulary, hidden: frozenset[int]) -> "Stops":
        """Prepares stop strings. `hidden` has the special tokens that they can match."""
        patterns, placeholders = {stop: stop for stop in stops}, dict[int, str]()
        texts = (
            {token: text for token in hidden if (text := vocabulary.texts[token])} if stops else {}
        )
        for stop in stops:
            pattern = stop
            for token in sorted(
                (t for t in texts if texts[t] in stop), key=lambda t: -len(texts[t])
            ):
                mark = placeholders.setdefault(token, chr(0xD800 + len(placeholders) % 0x800))
                pattern = pattern.replace(texts[token], mark)
            patterns[pattern] = stop
        return cls(patterns, placeholders)


class OutputText:
    """An output's text, with its offsets and stop strings. It is the engine's `Transcript`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        stops: Stops,
        hidden: frozenset[int],
        keep_stop: bool,
        show_stop_token: bool,
        layout: Layout | None = None,
    ) -> None:
        """Begins an output. With the `layout` of a reply, stops wait for its answer."""
        self._decoder = Decoder(vocabulary)
        for token in prompt[-3:]:  # The prompt may end inside a character.
            self._decoder.push(token)
        self._decoder.length = 0
        self._stops, self._placeholders, self._hidden = stops.patterns, stops.placeholders, hidden
        self._left_out = 0  # The placeholders in what has been taken.
        self._keep_stop, self._show_stop_token = keep_stop, show_stop_token
        self._stopped = False
        self._taken = 0
        self._settled: list[str] = []
        self._held = ""  # It may be the start of a stop string.
        self._partial = [0] * len(self._stops)
        self._offsets: list[int] = []
        reasoning = layout.reasoning if layout and self._stops else None
        self._reply = ReplyParser(layout) if layout and reasoning else None
        self._undecided = False  # Whether the text so far is the start of the reasoning's opening.
        self._answer = 0  # Where its text begins in the output.
        # One that has the reasoning's end in it is meant for the reasoning.
        self._waiting = {
            stop for stop in self._stops if reasoning and reasoning.closing not in stop
        }

    def add(self, token: int, may_stop: bool) -> str | None:
        new = self._decode(token, shown=token not in self._hidden)
        if token in self._placeholders:
            new = self._placeholders[token]
            self._decoder.length += 1
        if not self._stops:
            self._settled.append(new)
            return None
        text = self._held + new
        searched = 0 if self._undecided else len(self._held)
        answer, matches = self._answer_start(new, text), []
        for stop in self._stops:
            first = max(answer if stop in self._waiting else 0, searched - len(stop) + 1)
            if (start := text.find(stop, first)) >= 0:
                matches.append((start + len(stop), start, stop))
        # The match that ends first wins, so the result does not depend on the tokens' borders.
        if matches and may_stop:
            end, start, stop = min(matches)
            self._held, self._stopped = text[: end if self._keep_stop else start], True
            return self._stops[stop]
        # A partial match grows by the new text at most, so no place is tried again once it fails.
        pairs = zip(self._stops, self._partial, strict=True)
        self._partial = [partial_match(text, stop, before + len(new)) for stop, before in pairs]
        cut = 0 if self._undecided else len(text) - max(self._partial)
        self._settled.append(text[:cut])
        self._held = text[cut:]
        return None

    def _answer_start(self, new: str, text: str) -> int:
        """How much of `text`, which is the end of the output, comes before the answer."""
        if not (reply := self._reply):
            return 0
        reply.feed(new)
        opening = reply.section == "opening" and not reply.has_reasoned
        self._undecided = opening and bool(reply.held)
        if reply.answer_start is None:  # White space at the start can be the answer's.
            return 0 if opening and not reply.held else len(text)
        origin = self._decoder.length - len(text)
        self._answer = max(self._answer, reply.answer_start)
        if reply.has_reasoned and self._answer >= origin:  # A blank line parts the two.
            self._answer = origin + skip_space(text, self._answer - origin)
        return max(0, self._answer - origin)

    def add_stop_token(self, token: int) -> None:
        shown = self._keep_stop and (self._show_stop_token or token not in self._hidden)
        self._held += self._decode(token, shown)

    def _decode(self, token: int, shown: bool) -> str:
        offset, text = self._decoder.push(token) if shown else (self._decoder.length, "")
        self._offsets.append(offset)
        return text

    def take(self, final: bool) -> tuple[str, list[int]]:
        if final:
            self._settled.append(
                self._held if self._stopped else self._held + self._decoder.flush()
            )
        text = "".join(self._settled)
        self._settled, self._taken = [], self._taken + len(text)
        # A token inside held text waits with it, since a stop string may yet cut its place away.
        count = len(self._offsets) if final else bisect_right(self._offsets, self._taken)
        offsets = [min(offset, self._taken) for offset in self._offsets[:count]]
        del self._offsets[:count]
        return self._without_placeholders(text, offsets) if self._placeholders else (text, offsets)

    def _without_placeholders(self, text: str, offsets: list[int]) -> tuple[str, list[int]]:
        start, before = self._taken - len(text), self._left_out
        places = [start + match.start() for match in _PLACEHOLDER.finditer(text)]
        self._left_out += len(places)
        return _PLACEHOLDER.sub("", text), [at - before - bisect_left(places, at) for at in offsets]
