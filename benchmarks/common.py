"""What the benchmarks share."""

import json
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Launched:
    url: str
    pid: int

    def post(self, path: str, **body: Any) -> Any:
        request = urllib.request.Request(self.url + path, json.dumps(body).encode())
        with urllib.request.urlopen(request, timeout=3600) as reply:
            return json.load(reply)

    def memory(self, kind: str = "VmHWM") -> int:
        """Its highest resident memory so far or, for VmRSS, its present one. Linux only."""
        words = Path(f"/proc/{self.pid}/status").read_text().split()
        return int(words[words.index(f"{kind}:") + 1]) * 1024


@contextmanager
def launch(
    *arguments: str, program: Sequence[str] = (sys.executable, "-m", "logprobe")
) -> Iterator[Launched]:
    command = [*program, "serve", "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = ""
            for line in process.stderr or ():
                if url := re.search(r"serving on (\S+)", line):
                    yield Launched(url[1], process.pid)
                    return
            raise SystemExit(line)
        finally:
            process.terminate()


def in_turns(first: Callable[[int], Any], second: Callable[[int], Any], runs: int = 5) -> str:
    """Times two functions of the run's number alternately, so that the machine's drift cancels."""
    seconds: tuple[list[float], list[float]] = [], []
    for run in range(runs):
        for side in (0, 1)[:: -1 if run % 2 else 1]:
            start = time.perf_counter()
            (first, second)[side](run)
            seconds[side].append(time.perf_counter() - start)
    ratios = [b / a for a, b in zip(*seconds, strict=True)]
    return (
        f"{statistics.median(seconds[0]):.2f} s against {statistics.median(seconds[1]):.2f} s: "
        f"{statistics.median(ratios):.2f}x as fast ({min(ratios):.2f} to {max(ratios):.2f})"
    )
