"""Scoring and sampling on a GPU, against transformers and the card's measured ceilings.

The weights are random, so it needs no network. `--device cpu tiny` only shows that it runs.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from logprobe import Model

KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "1.5B": (1536, 8960, 28, 12, 2, 151936, True),
    "8B": (4096, 14336, 32, 32, 8, 128256, False),
    "tiny": (64, 128, 1, 2, 1, 512, True),
}
# For each workload: prompts, their length, samples of each, and new tokens.
WORKLOADS = {
    "scoring": (32, 1024, 1, 0),
    "rollouts": (16, 128, 8, 128),
    "one stream": (1, 32, 1, 128),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shapes", nargs="*", default=["1.5B", "8B"], help=", ".join(SHAPES))
parser.add_argument("--device", default="cuda")
parser.add_argument("--runs", type=int, default=5)
arguments = parser.parse_args()
device, chance = torch.device(arguments.device), np.random.default_rng(0)
ON_GPU = device.type == "cuda"


def seconds(action: Callable[..., Any], *given: Any) -> float:
    start = time.perf_counter()
    action(*given)
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def ceilings() -> tuple[float, float]:
    """Operations a second in a large product, and bytes a second in a long read."""
    side = 8192 if ON_GPU else 256
    square = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    long = torch.randn(8 * side * side, device=device)
    product = min(seconds(lambda: [square @ square for _ in range(10)]) for _ in range(5)) / 10
    read = min(seconds(lambda: [long.sum() for _ in range(10)]) for _ in range(5)) / 10
    return 2 * side**3 / product, long.nbytes / read


def ours(model: Model, prompts: np.ndarray, n: int, new: int) -> None:
    if new:
        model.generate(prompts, n=n, max_tokens=new, ignore_eos=True, temperature=1)
    else:
        model.score(prompts)


@torch.inference_mode()
def theirs(model: Any, prompts: np.ndarray, n: int, new: int) -> None:
    ids = torch.tensor(prompts, device=device)
    if new:
        sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": n, "output_logits": True}
        lengths = {"max_new_tokens": new, "min_new_tokens": new, "return_dict_in_generate": True}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **sampling, **lengths)
        for logits, tokens in zip(output.logits, output.sequences[:, -new:].T, strict=True):
            logits.log_softmax(-1).gather(1, tokens[:, None])
        return
    for batch in ids.split(4):
        logprobs = model(batch, use_cache=False).logits[:, :-1].float().log_softmax(-1)
        logprobs.gather(2, batch[:, 1:, None]).cpu()


def measure(name: str, folder: Path) -> None:
    config = transformers.LlamaConfig(**dict(zip(KEYS, SHAPES[name], strict=True)), pad_token_id=0)
    with device:
        reference = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16
        ).eval()
    reference.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    matrices = sum(m.weight.numel() for m in reference.modules() if isinstance(m, torch.nn.Linear))
    attention = 4 * config.num_hidden_layers * config.hidden_size  # For each token and key.

    with Model(
        folder, backend="pytorch", device=str(device), kv_cache_tokens=1 << 16, progress=False
    ) as model:
        print(f"\n{name}: {model}")
        for workload, (count, length, n, new) in WORKLOADS.items():
            length, new = (length, new) if ON_GPU else (length // 16, new // 16)
            times: list[list[float]] = [[], []]
            for _ in range(1 + arguments.runs):  # The first run compiles and captures.
                prompts = chance.integers(3, config.vocab_size, (count, length))
                times[0].append(seconds(ours, model, prompts, n, new))
                times[1].append(seconds(theirs, reference, prompts, n, new))
            own = statistics.median(times[0][1:])
            ratio = statistics.median(b / a for a, b in list(zip(*times, strict=True))[1:])
            computed = count * (length + n * new)
            work = computed * (2 * matrices + attention * (length + new) / 2)
            operations, bandwidth = ceilings()
            read = max(new, 1) * 2 * matrices
            print(
                f"  {workload}: {count * (n * new or length) / own:,.0f} tokens/s, "
                f"{ratio:.2f}x transformers; {work / own / operations:.0%} of "
                f"{operations / 1e12:.1f} TFLOP/s, {read / own / bandwidth:.0%} "
                f"of {bandwidth / 1e9:,.0f} GB/s"
            )


if ON_GPU and not torch.cuda.is_available():
    raise SystemExit("PyTorch finds no GPU, so there is nothing to time.")
transformers.logging.disable_progress_bar()
for shape in arguments.shapes:
    with tempfile.TemporaryDirectory() as scratch:
        measure(shape, Path(scratch))
