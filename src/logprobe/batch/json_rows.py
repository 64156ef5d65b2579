"""Rows from JSON Lines, from a JSON array, or from objects printed one after another."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from logprobe.batch.rows import Columns, Fields, Row
from logprobe.text.nesting import deeper_than

_DEEPEST = 128  # Python cannot write back what is much deeper.
_PIECE = 1 << 16  # A minified array is one line, and must not be read whole.
_NOT_DATA = re.compile(r"\s*(//|#|```|$)")
_ARRAY = re.compile(r'\s*\[\s*([{"\]]|$)')
_STRUCTURE = re.compile(r'"(?:[^"\\\r\n]|\\.?)*+"?|[\[\]{},]|\r\n?|\n')


def read_json(text: TextIO, name: str, columns: Columns) -> Iterator[Row]:
    pieces, skipped = iter(lambda: text.readline(_PIECE), ""), 0
    for first in pieces:
        if not _NOT_DATA.match(first):
            break
        skipped += first.endswith(("\r", "\n"))
    else:
        return
    following = itertools.chain([first], pieces)
    if (is_array := bool(_ARRAY.match(first))) or first.strip() == "{":
        values = _values(following, skipped + 1, is_array)
    else:
        values = _lines(following, skipped + 1)
    for line, source in values:
        if source is None:
            yield Row(f"{name}:{line}", problem="the file ends before its array does")
        elif not _NOT_DATA.match(source) or "\n" in source.strip():
            yield from _rows(source, f"{name}:{line}", columns)


def _lines(pieces: Iterator[str], line: int) -> Iterator[tuple[int, str | None]]:
    parts = []
    for piece in itertools.chain(pieces, ["\n"]):
        parts.append(piece)
        if piece.endswith(("\r", "\n")):
            yield line, "".join(parts).lstrip("\ufeff").rstrip().removesuffix(",")
            parts, line = [], line + 1


def _values(pieces: Iterator[str], line: int, in_array: bool) -> Iterator[tuple[int, str | None]]:
    """Cuts values out by their brackets alone, so that a broken one does not take the next."""
    parts: list[str] = []
    rest, depth, began = "", 0, line
    for piece in itertools.chain(pieces, ["\n"]):
        text, start, rest = rest + piece, 0, ""
        for match in _STRUCTURE.finditer(text):
            token = match[0]
            if token[0] == '"':
                if match.end() == len(text):  # It may go on in the next piece.
                    text, rest = text[: match.start()], token
                continue
            if token[0] in "\r\n":
                line += 1
                if depth <= in_array and _NOT_DATA.match(
                    "".join(parts) + text[start : match.end()]
                ):
                    parts, start, began = [], match.end(), line
                continue
            depth += (token in "[{") - (token in "]}")
            closes = token in "]}" and depth == in_array and depth >= 0
            divides = depth < in_array or (depth == in_array and token in ",[")
            if closes or (divides and (in_array or token == ",")):
                yield began, "".join(parts) + text[start : match.end() if closes else match.start()]
                parts, start, began, depth = [], match.end(), line, max(depth, 0)
        parts.append(text[start:])
    if (left := "".join(parts)).strip():
        yield began, left
    elif depth:
        yield line - 1, None


def _object(pairs: list[tuple[str, Any]]) -> Fields:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has one key twice")
    return fields


def _rows(source: str, place: str, columns: Columns) -> Iterator[Row]:
    try:
        value = json.loads(source, object_pairs_hook=_object)
        if source.count("[") + source.count("{") > _DEEPEST and deeper_than(value, _DEEPEST):
            raise ValueError(f"it is nested more than {_DEEPEST} deep")
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
        yield Row(place, problem=f"it is not valid JSON ({reason}): {source.strip()!r:.80}")
        return
    if isinstance(value, dict) and not columns.fit(value):
        # An export often wraps its rows: {"data": [...]}.
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(lists) == 1 and columns.fit(lists[0][0]):
            for number, item in enumerate(lists[0], start=1):
                yield _row(item, f"{place}, item {number}", columns)
            return
    yield _row(value, place, columns)


def _row(value: Any, place: str, columns: Columns) -> Row:
    if isinstance(value, dict):
        return Row(place, value)
    if isinstance(value, str):
        return Row(
            place, {columns.name("text" if ("text",) in columns.layouts else "prompt"): value}
        )
    return Row(place, problem=f"a row must be a JSON object, and this is {value!r:.60}")
