"""Two one-thread replicas against one, beside what the machine gives two bare loops."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from common import MODEL, Launched, launch

from logprobe.backends.cpu import CpuBackend

# For each workload: prompts, their length, and what is asked of them.
WORKLOADS = {
    "scoring": (1, 192, {"max_tokens": 0, "echo": True}),
    "rollouts": (4, 4, {"max_tokens": 6, "n": 8, "ignore_eos": True}),
    "one stream": (1, 2, {"max_tokens": 32, "ignore_eos": True}),
}


def served(servers: list[Launched], workload: str) -> float:
    """The sum of their rates. Each works for the same time, so neither is ever alone for long."""
    count, length, options = WORKLOADS[workload]
    deadline = time.perf_counter() + 2.5

    def rate(server: Launched) -> float:
        start, done = time.perf_counter(), 0
        while time.perf_counter() < deadline:
            prompts = [random.choices(range(100, 40000), k=length) for _ in range(count)]
            server.post("/v1/completions", prompt=prompts, logprobs=0, **options)
            done += 1
        return done / (time.perf_counter() - start)

    with ThreadPoolExecutor() as pool:
        return sum(pool.map(rate, servers))


ratios: dict[str, list[float]] = {}
machines = {count: CpuBackend(count) for count in (1, 2)}
with launch(MODEL, "--threads", "1") as first, launch(MODEL, "--threads", "1") as second:
    for run in range(5):
        order = (1, 2)[:: -1 if run % 2 else 1]
        for name in WORKLOADS:
            rates = {count: served([first, second][:count], name) for count in order}
            ratios.setdefault(name, []).append(rates[2] / rates[1])
            bare = {count: machines[count].ceilings("bfloat16") for count in order}
            for which, kind in enumerate(("bare multiply-adds", "bare reads")):
                ratios.setdefault(kind, []).append(bare[2][which] / bare[1][which])
for name, found in ratios.items():
    print(f"{name}: {statistics.median(found):.2f}x ({min(found):.2f} to {max(found):.2f})")
