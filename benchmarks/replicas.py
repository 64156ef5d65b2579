"""Two one-thread replicas against one, beside what the machine gives two bare loops."""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from common import MODEL, Launched, launch

CEILINGS = "from logprobe.backends.cpu import CpuBackend as B; print(*B({}).ceilings('bfloat16'))"
# For each workload: prompts, their length, and what is asked of them.
WORKLOADS = {
    "scoring": (4, 256, {"max_tokens": 0, "echo": True}),
    "rollouts": (4, 16, {"max_tokens": 24, "n": 8, "ignore_eos": True}),
    "one stream": (1, 8, {"max_tokens": 96, "ignore_eos": True}),
}


def gain(rate: Callable[[int], float]) -> str:
    ratios = []
    for run in range(5):
        rates = {count: rate(count) for count in (1, 2)[:: -1 if run % 2 else 1]}
        ratios.append(rates[2] / rates[1])
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def served(servers: list[Launched], workload: str) -> float:
    count, length, options = WORKLOADS[workload]

    def ask(server: Launched) -> None:
        prompts = [random.choices(range(100, 40000), k=length) for _ in range(count)]
        server.post("/v1/completions", prompt=prompts, logprobs=0, **options)

    start = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        list(pool.map(ask, servers))
    return len(servers) / (time.perf_counter() - start)


def bare(threads: int, which: int) -> float:
    return float(
        subprocess.check_output([sys.executable, "-c", CEILINGS.format(threads)]).split()[which]
    )


with launch(MODEL, "--threads", "1") as first, launch(MODEL, "--threads", "1") as second:
    for name in WORKLOADS:
        print(f"{name}:", gain(lambda count, name=name: served([first, second][:count], name)))
for which, name in enumerate(("bare multiply-adds", "bare reads")):
    print(f"{name}:", gain(lambda count, which=which: bare(count, which)))
