"""lm-eval's likelihood requests: the in-process model against `hf`, and against the server.

Its arguments are a folder of task files, their names with commas, a limit, and the pairs to run.
"""

import sys
from typing import Any

from common import MODEL, in_turns, launch
from lm_eval import simple_evaluate
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from logprobe import HarnessModel

folder, tasks, limit, runs = sys.argv[1], sys.argv[2].split(","), int(sys.argv[3]), int(sys.argv[4])
manager = TaskManager(include_path=folder, include_defaults=False)
figures: dict[str, Any] = {}


def evaluate(name: str, model: Any) -> None:
    found = simple_evaluate(
        model, tasks=tasks, limit=limit, task_manager=manager, bootstrap_iters=0
    )
    figures[name] = {
        f"{task} {key}": value
        for task, results in found["results"].items()
        for key, value in results.items()
        if key.endswith(",none") and "stderr" not in key
    }


with launch(MODEL) as server:
    remote = {"base_url": f"{server.url}/v1/completions", "model": MODEL, "batch_size": 16}
    evaluate("server", get_model("local-completions")(**remote))
# Each run loads its model, so that ours begins with an empty cache.
for dtype in sys.argv[5:] or ["bfloat16"]:
    settings = {"pretrained": MODEL, "dtype": dtype, "device": "cpu", "batch_size": 16}
    times = in_turns(
        lambda _: evaluate("logprobe", HarnessModel(MODEL)),
        lambda _, own=settings: evaluate(f"hf {own['dtype']}", get_model("hf")(**own)),
        runs,
    )
    print(f"Against hf in {dtype}: {times}")
for name, values in figures.items():
    print(name, values)
print("The figures equal the server's:", figures["logprobe"] == figures["server"])
