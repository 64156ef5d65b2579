"""Installs logprobe outside the checkout, from a wheel and from git, and measures each install.

Run it from the project's root, with `build` installed and the model in the hub's cache.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import MODEL, launch


def median_seconds(action: Callable[[], float]) -> str:
    times = [action() for _ in range(9)]
    return f"{statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"


def measure(program: Path) -> None:
    def first_answer() -> float:
        start = time.perf_counter()
        with launch(MODEL, program=[str(program)]) as server:
            server.post(
                "/v1/completions", prompt="Ice is cold", echo=True, max_tokens=0, logprobs=1
            )
            return time.perf_counter() - start

    def command(*arguments: str) -> float:
        start = time.perf_counter()
        subprocess.run([program, *arguments], input=b"Ice is cold", check=True, capture_output=True)
        return time.perf_counter() - start

    print("  the server's first answer:", median_seconds(first_answer))
    print("  logprobe score:", median_seconds(lambda: command("score", MODEL)))
    print("  --help:", median_seconds(lambda: command("--help")))


with tempfile.TemporaryDirectory() as scratch:
    subprocess.run([sys.executable, "-m", "build", "-o", scratch], check=True, capture_output=True)
    sources = {"wheel": next(Path(scratch).glob("*.whl")), "git": f"git+{Path.cwd().as_uri()}"}
    for name, source in sources.items():
        home = Path(scratch, name)
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", source], check=True, capture_output=True)
        size = sum(file.lstat().st_blocks * 512 for file in home.rglob("*"))
        print(f"From {name}: {size / 1e6:.0f} MB")
        measure(home / "bin/logprobe")
