"""Time and memory at ten times the size of a prompt, a batch, a stop list, a file and a reply.

The model is tiny, so that the costs around it show. Linux only.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from common import MODEL, launch

from logprobe.text.replies.formats import CALL_FORMATS, REASONING_FORMATS, Layout
from logprobe.text.replies.parser import ReplyParser


def words(count: int) -> str:
    return " ".join(random.choices(["rain", "fell", "all", "night", "on", "the", "river"], k=count))


def stops(count: int) -> list[str]:
    return [f"{words(8)} {number}" for number in range(count)]


SCORE = {"echo": True, "max_tokens": 0, "logprobs": 1}
JOBS: dict[str, tuple[int, Callable[[int], dict[str, Any]]]] = {
    "tokens in a prompt": (2000, lambda size: {"prompt": words(size), **SCORE}),
    "prompts in a batch": (500, lambda size: {"prompt": [words(30) for _ in range(size)], **SCORE}),
    "stop strings": (
        25,
        lambda size: {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stop": stops(size)},
    ),
}


def request(folder: str, body: dict[str, Any]) -> tuple[float, int]:
    with launch(folder) as server:
        server.post("/v1/completions", prompt="a b", **SCORE)
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Forgets the peak of loading.
        before, start = server.memory(), time.perf_counter()
        server.post("/v1/completions", **body)
        return time.perf_counter() - start, server.memory() - before


def file_job(folder: str, rows: int) -> tuple[float, int]:
    source, start = Path(folder, "rows.jsonl"), time.perf_counter()
    with source.open("w") as file:
        file.writelines(
            json.dumps({"text": words(6), "other": "x" * 1000}) + "\n" for _ in range(rows)
        )
    # A child's peak starts from its parent's size, so a small process stands in between.
    command = [sys.executable, "-m", "logprobe", "score", folder, source, "-o", f"{folder}/out.csv"]
    watch = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    watch += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    peak = subprocess.check_output([sys.executable, "-c", watch, *command])
    return time.perf_counter() - start, int(peak) * 1024


def parsing_time(name: str, length: int) -> float:
    """The slowest of some replies that are made to be hard, each fed four characters at a time."""
    calls, took = CALL_FORMATS[name], 0.0
    opening = [*calls.openings, "<|channel|> to=functions.f<|message|>"][0]
    fillers = (" ", "<", "' ", '\\"', "</parameter> ", opening, "f(a=1),")
    starts = ("", opening + '{"a": "', opening + "[f(a='", opening + "<function=f><parameter=a>")
    for text in (
        start + filler * (length // len(filler)) for start in starts for filler in fillers
    ):
        parser = ReplyParser(Layout(REASONING_FORMATS.get(name, REASONING_FORMATS["think"]), calls))
        began = time.perf_counter()
        for at in range(0, len(text), 4):
            parser.feed(text[at : at + 4])
        parser.feed("", final=True)
        took = max(took, time.perf_counter() - began)
    return took


def show(name: str, size: int, run: Callable[[int], tuple[float, int]]) -> None:
    for amount in (size, 10 * size):
        took, memory = run(amount)
        print(f"{amount:,} {name}: {took:.2f} s, {memory / 1e6:.0f} MB")


for name in CALL_FORMATS:
    short, long = (parsing_time(name, length) for length in (20_000, 200_000))
    print(f"20,000 and 200,000 characters of a reply in {name}: {short:.3f} and {long:.3f} s")

with tempfile.TemporaryDirectory() as folder:
    shape = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.LlamaConfig(vocab_size=49152, max_position_embeddings=32768, **shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    for name, (size, make) in JOBS.items():
        show(name, size, lambda amount, make=make: request(folder, make(amount)))
    show("rows in a file", 5000, lambda amount: file_job(folder, amount))
