"""Rows from CSV and TSV as spreadsheets and people write them. No cell's text is changed."""

import csv
import itertools
import logging
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from logprobe.batch.rows import Columns, FileError, Row

log = logging.getLogger(__name__)
_MOST_TITLE_LINES = 50
_LONGEST_CELL = 1 << 24  # An unclosed quote would otherwise take in the rest of the file.
_FENCE = "```"


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # A space after each delimiter belongs to the delimiter.
    fits_below: bool  # Whether the next rows have as many cells.


def _rows(lines: list[str], delimiter: str, spaced: bool) -> list[list[str]]:
    try:
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced))
    except csv.Error:
        return []


def _cells(text: str, delimiter: str, spaced: bool) -> list[str]:
    return next(iter(_rows([text], delimiter, spaced)), [])


def find_header(lines: Iterable[str], columns: Columns, preferred: str) -> Header | None:
    """The first line that names the columns needed. One word alone may yet be a title."""
    head, found = list(itertools.islice(lines, _MOST_TITLE_LINES)), []
    for number, line in enumerate(head, start=1):
        for delimiter in dict.fromkeys(preferred + ",;\t|"):
            spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
            if columns.fit(names := _cells(line, delimiter, spaced)):
                below = [len(row) for row in _rows(head[number:], delimiter, spaced) if row]
                # The last row may be cut short.
                fits = set(below[:-1] if below[2:] else below) == {len(names)}
                found.append(Header(number, names, delimiter, spaced, fits))
    wide = [h for h in found if sum(bool(name.strip()) for name in h.names) > 1]
    titled = wide and wide[0].line - found[0].line <= 3 and wide[0].fits_below
    return wide[0] if titled else next(iter(found), None)


def _records(lines: Iterator[str], header: Header) -> Iterator[tuple[int, str, list[str] | None]]:
    """Each record's line, text and cells. One with broken quotes has none, and is one line long."""
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, ""):
            taken.append(line)
            yield line

    number, delimiter = header.line + 1, header.delimiter
    padding = re.compile(f'("[^"]*+")|({re.escape(delimiter)}) ')
    while True:
        taken.clear()
        try:
            cells = next(
                csv.reader(feed(), delimiter=delimiter, skipinitialspace=header.spaced, strict=True)
            )
            if header.spaced:  # Only one space is padding: any more are the text's own.
                cells = _cells(padding.sub(r"\1\2", "".join(taken)), delimiter, False)
            # Much TSV has no quoting, and two stray quotes would join the rows between them.
            if (
                delimiter == "\t"
                and taken[1:]
                and {s.count("\t") + 1 for s in taken} == {len(header.names)} - {1}
            ):
                raise csv.Error
        except StopIteration:
            return
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            yield number, taken[0].rstrip("\r\n"), None
        else:
            yield number, "".join(taken).rstrip("\r\n"), cells
        number += len(taken)


def _distinct(names: list[str], columns: Columns, name: str) -> list[str]:
    distinct: list[str] = []
    for number, column in enumerate(names, start=1):
        if column in distinct and any(
            column == columns.name(r) for e in columns.usable() for r in e
        ):
            raise FileError(f"{name} has two columns named {column}")
        while column in distinct:
            column += f"_{number}"
        distinct.append(column)
    return distinct


def read_table(
    lines: Iterator[str], name: str, columns: Columns, preferred: str, notes: bool
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    head = list(itertools.islice(lines, _MOST_TITLE_LINES))
    if not (written := [line.strip() for line in head if line.strip()]):
        return
    if (header := find_header(head, columns, preferred)) is None:
        raise FileError(
            f"{name} has no header with {columns.wanted()}: it begins {written[0]!r:.120}. "
            "The flags that end in -column name other columns"
        )
    if notes and header.line > 1:
        log.info("%s: the header is line %d, and what is above it is left out", name, header.line)
    if notes and header.spaced:
        log.info("%s: as in the header, one space after a separator is not part of a cell", name)
    names = list(header.names)
    while not names[-1].strip():
        names.pop()
    names = _distinct(names, columns, name)

    for number, text, cells in _records(itertools.chain(head[header.line :], lines), header):
        place = f"{name}:{number}"
        if text == _FENCE and written[0].startswith(_FENCE):
            continue
        if cells is None and header.delimiter == "\t":  # Much TSV is written with no quoting.
            cells = text.split("\t")
        if cells is None:
            yield Row(place, problem=f"a quote is not closed, or not doubled: {text!r:.80}")
            continue
        if not "".join(cells).strip() or (cells == header.names and len(names) > 1):
            continue
        if len(header.names) == 1 and len(cells) > 1 and not text.startswith('"'):
            cells = [text]  # With one column there is nothing to separate.
        fields, problem = dict(zip(names, cells, strict=False)), None
        if "".join(cells[len(names) :]).strip() or len(cells) == 1 < len(names):
            problem = (
                f"it has {len(cells)} cells and the header has {len(names)}; a text with a "
                f"separator or a line break in it needs quotes: {text!r:.80}"
            )
        yield Row(place, fields, problem, from_table=True)
