"""A job's progress, beside its output, so that a killed run can go on.

The file is JSON Lines. The first line has the format, the job's settings and its seed. Each later
one is an input row's digest, the fields added to it, and its problem.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from logprobe.batch.encoding import as_json
from logprobe.batch.rows import FileError, Row
from logprobe.batch.tasks import Outcome

_FORMAT = 1


def _digest(row: Row) -> str:
    content = as_json([row.fields, row.problem]).encode()
    return hashlib.blake2b(content, digest_size=8).hexdigest()


class Journal:
    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.progress")
        self._file = self.path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise FileError(f"another run is writing {output}") from None
        except OSError:  # Some network file systems have no locks.
            pass
        self._finished = 0

    def begin(self, settings: dict[str, Any], seed: int) -> int:
        """Returns the job's seed: an earlier run's, if there was one."""
        self._file.seek(0)
        first, rest = self._file.readline(), self._file.readline()
        if not rest and (not first or first.startswith(b'{"format"')):  # There is nothing to lose.
            self._file.truncate(0)
            self._write({"format": _FORMAT, "settings": settings, "seed": seed})
            return seed
        try:
            stored = json.loads(first)
            earlier = stored["settings"] if stored["format"] == _FORMAT else {}
            changed = [k for k, v in json.loads(as_json(settings)).items() if earlier[k] != v]
        except (ValueError, LookupError, TypeError):
            raise FileError(f"{self.path} is no progress file of this version: move it") from None
        if changed:
            raise FileError(
                f"{self.path} is from a run with another {' and '.join(changed)}: "
                "repeat that run's command, or delete the file to start again"
            )
        return int(stored["seed"])

    def resume(self, rows: Iterable[Row]) -> int:
        """Counts the rows that are done. From the first one that has changed on, none is."""
        self._file.seek(0)
        end, done = len(self._file.readline()), 0
        for _ in self._entries(rows):
            end, done = self._file.tell(), done + 1
        self._file.truncate(end)
        self._finished = done
        return done

    def add(self, row: Row, outcome: Outcome) -> None:
        self._write([_digest(row), outcome.added, outcome.problem])
        self._finished += 1

    def results(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Outcome]]:
        self._file.seek(0)
        self._file.readline()
        count = 0
        for result in self._entries(rows):
            count += 1
            yield result
        if count != self._finished:
            raise FileError("the input changed during the run: repeat the command")

    def _entries(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Outcome]]:
        for row in rows:
            line = self._file.readline()
            try:
                digest, added, problem = json.loads(line)
            except (ValueError, TypeError):
                return
            if digest != _digest(row) or not line.endswith(b"\n"):
                return
            yield row, Outcome(added, problem)

    def _write(self, value: Any) -> None:
        self._file.write(f"{as_json(value)}\n".encode())
        self._file.flush()

    def close(self, delete: bool) -> None:
        if delete or not os.fstat(self._file.fileno()).st_size:
            self.path.unlink(missing_ok=True)
        self._file.close()
