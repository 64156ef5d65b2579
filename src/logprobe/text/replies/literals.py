"""Reads values as models write them: in JSON, in Python's syntax, or in Gemma's.

Every pattern is matched at one place and gives back nothing, so reading takes linear time.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

GEMMA_QUOTE = '<|"|>'
_SPACE = re.compile(r"\s*+")
_NUMBER = re.compile(r"-?\d++(\.\d++)?([eE][+-]?\d++)?", re.ASCII)
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False}
_CONSTANT = re.compile("[Tt]rue|[Ff]alse|null|None")
# Some templates do not escape quotes. One only closes its string if a value can end there, or if
# a sum goes on, which is then refused.
_QUOTED = re.compile(r"""((?>'{3}|"{3}|'|"))((?:\\.|(?!\1\s*+(?:[,:)\]}+]|\Z)).)*+)\1""", re.DOTALL)
_ESCAPE = re.compile(
    r"\\(?:(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|([0-7]{1,3})|(.))", re.DOTALL
)
_ESCAPED = dict(zip("nrtbf/\\'\"", "\n\r\t\b\f/\\'\"", strict=True))
_BARE_KEY = re.compile("[^:{}]++")
_JSON = json.JSONDecoder()


class Cursor:
    """A place in a text. Its methods skip white space first, and raise `ValueError` on a misfit."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def ahead(self, *marks: str) -> bool:
        self.at = skip_space(self.text, self.at)
        return self.text.startswith(marks, self.at)

    def ended(self) -> bool:
        return skip_space(self.text, self.at) == len(self.text)

    def take(self, mark: str) -> bool:
        found = self.ahead(mark)
        self.at += len(mark) if found else 0
        return found

    def expect(self, mark: str) -> None:
        if not self.take(mark):
            raise ValueError(mark)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self.text, skip_space(self.text, self.at))):
            raise ValueError(pattern)
        self.at = found.end()
        return found

    def until(self, pattern: re.Pattern[str]) -> str:
        """Gives the text before a pattern, white space included, and moves behind the pattern."""
        if not (found := pattern.search(self.text, self.at)):
            raise ValueError(pattern)
        start, self.at = self.at, found.end()
        return self.text[start : found.start()]

    def json(self) -> Any:
        value, self.at = _JSON.raw_decode(self.text, skip_space(self.text, self.at))
        return value

    def items(self, closing: str) -> Iterator[None]:
        """Stops at each item of a list with commas, for the caller to read it."""
        while not self.take(closing):
            yield
            if not self.ahead(closing):
                self.expect(",")


def skip_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    assert found
    return found.end()


@dataclass(frozen=True)
class Syntax:
    """Numbers, constants, lists and objects are alike in all. Strings and keys differ."""

    quotes: tuple[str, ...]
    string: Callable[[Cursor], str]
    bare_keys: bool = False

    def read(self, cursor: Cursor) -> Any:
        if cursor.ahead(*self.quotes):
            return self.string(cursor)
        if cursor.take("{"):
            return {self._key(cursor): self.read(cursor) for _ in cursor.items("}")}
        if cursor.take("["):
            return [self.read(cursor) for _ in cursor.items("]")]
        if cursor.take("("):  # One value with no comma after it is not a tuple.
            read = [(self.read(cursor), cursor.ahead(",")) for _ in cursor.items(")")]
            return read[0][0] if read and not read[0][1] else [value for value, _ in read]
        if cursor.ahead(*_CONSTANTS, "null", "None"):
            return _CONSTANTS.get(cursor.match(_CONSTANT)[0])
        return json.loads(cursor.match(_NUMBER)[0])

    def _key(self, cursor: Cursor) -> str:
        if cursor.ahead(*self.quotes):
            key = self.string(cursor)
        else:
            key = cursor.match(_BARE_KEY if self.bare_keys else _NUMBER)[0].rstrip()
        cursor.expect(":")
        return key


def _unescaped(escape: re.Match[str]) -> str:
    hexadecimal, octal, letter = escape.groups()
    if letter:
        return _ESCAPED.get(letter, escape[0])
    return chr(int(octal, 8) if octal else int(hexadecimal[1:], 16))


def _python_string(cursor: Cursor) -> str:
    text = _ESCAPE.sub(_unescaped, cursor.match(_QUOTED)[2])
    return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes come in pairs.


def _gemma_string(cursor: Cursor) -> str:
    cursor.expect(GEMMA_QUOTE)
    return cursor.until(re.compile(re.escape(GEMMA_QUOTE)))


PYTHON = Syntax(("'", '"'), _python_string)  # Templates mix it with JSON, so it reads both.
GEMMA = Syntax((GEMMA_QUOTE,), _gemma_string, bare_keys=True)
