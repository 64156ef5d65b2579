"""Scoring, sampling, adapters and a trainer's pass on a GPU, against transformers and the card.

The weights are random, so it needs no network. `--device cpu tiny` only shows that it runs.
"""

import argparse
import gc
import importlib.util
import logging
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from logprobe import ExactPolicy
from logprobe.backends.hardware import Hardware
from logprobe.engine import Update
from logprobe.models.adapters import StoredAdapter
from logprobe.service.control.control import Control
from logprobe.service.loading.model import ServedModel
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt
from logprobe.service.service import Service
from logprobe.service.settings import ModelSettings, Settings
from logprobe.training.torch_weights import LiveWeights

KEYS = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
# The hybrid has Qwen3.5-0.8B's shape, and the experts are four layers of Qwen3-30B-A3B's.
SHAPES: dict[str, tuple[Any, ...]] = {
    "8B": ("llama", 4096, 14336, 32, 32, 8, 128256, False, {}),
    "1.5B": ("llama", 1536, 8960, 28, 12, 2, 151936, True, {}),
    "hybrid": ("qwen3_5_text", 1024, 3584, 24, 8, 2, 248320, True, {"linear_num_value_heads": 16}),
    "experts": ("qwen3_moe", 2048, 6144, 4, 32, 4, 151936, False, {"head_dim": 128}),
    "tiny": ("llama", 64, 128, 1, 2, 1, 512, True, {}),
}
TRAINED = ("1.5B", "tiny")
# For each workload: prompts, their length, samples of each, and new tokens.
WORKLOADS = {
    "scoring": (32, 1024, 1, 0),
    "rollouts": (16, 128, 8, 128),
    "one stream": (1, 32, 1, 128),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shapes", nargs="*", default=[*SHAPES][:-1], help=", ".join(SHAPES))
parser.add_argument("--device", default="cuda")
parser.add_argument("--runs", type=int, default=3)
parser.add_argument("--seconds", type=float, default=math.inf, help="Begin no work after this.")
arguments = parser.parse_args()
device, chance = torch.device(arguments.device), np.random.default_rng(0)
ON_GPU, DEADLINE = device.type == "cuda", time.monotonic() + arguments.seconds
SHORTER = 1 if ON_GPU else 16


def seconds(action: Callable[..., Any], *given: Any) -> float:
    start = time.perf_counter()
    action(*given)
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


@cache
def ceilings() -> tuple[float, float]:
    """Operations a second in a large product, and bytes a second in a long read."""
    side = 8192 if ON_GPU else 256
    square = torch.randn(side, side, dtype=torch.bfloat16, device=device)
    long = torch.randn(8 * side * side, device=device)
    product = min(seconds(lambda: [square @ square for _ in range(10)]) for _ in range(5)) / 10
    read = min(seconds(lambda: [long.sum() for _ in range(10)]) for _ in range(5)) / 10
    return 2 * side**3 / product, long.nbytes / read


def in_turns(
    shape: tuple[int, int], first: Callable[..., Any], second: Callable[..., Any]
) -> tuple[float, float]:
    """The first one's median time on new prompts, and how many times as long the second takes."""
    pairs = []
    for _ in range(1 + arguments.runs):  # The first run compiles and captures.
        prompts = chance.integers(3, 512, shape)
        pairs.append((seconds(first, prompts), seconds(second, prompts)))
        if pairs[1:] and time.monotonic() > DEADLINE:
            break
    own = statistics.median(a for a, _ in pairs[1:])
    return own, statistics.median(b / a for a, b in pairs[1:])


def ours(
    service: Service, model: ServedModel, n: int, new: int, prompts: np.ndarray
) -> list[Update]:
    scores = {"logprobs": 0} if new else {"prompt_logprobs": 0}
    options = Options(n=n, max_tokens=new, ignore_eos=True, **scores)
    return service.generate(model, [(Prompt("", ids), options) for ids in prompts.tolist()]).wait()


@torch.inference_mode()
def theirs(model: Any, n: int, new: int, prompts: np.ndarray) -> None:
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


def measure_serving(service: Service, reference: Any) -> None:
    config, model = reference.config, service.models[0]
    matrices = sum(m.weight.numel() for m in reference.modules() if isinstance(m, torch.nn.Linear))
    attention = 4 * config.num_hidden_layers * config.hidden_size  # For each token and key.
    for workload, (count, length, n, new) in WORKLOADS.items():
        length, new = length // SHORTER, new // SHORTER
        own, ratio = in_turns(
            (count, length),
            partial(ours, service, model, n, new),
            partial(theirs, reference, n, new),
        )
        speed = count * (n * new or length) / own
        line = f"  {workload}: {speed:,.0f} tokens/s, {ratio:.2f}x transformers"
        if config.model_type == "llama":  # These counts are those of a dense model.
            work = count * (length + n * new) * (2 * matrices + attention * (length + new) / 2)
            (operations, bandwidth), read = ceilings(), max(new, 1) * 2 * matrices
            line += f"; {work / own / operations:.0%} of {operations / 1e12:.1f} TFLOP/s, "
            line += f"{read / own / bandwidth:.0%} of {bandwidth / 1e9:,.0f} GB/s"
        print(line, flush=True)


def measure_training(service: Service, reference: Any) -> None:
    if not importlib.util.find_spec("peft"):
        print("  adapters and training were not measured: they need peft")
        return
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    trained, base = peft.get_peft_model(reference, config), service.models[0]
    content = b"".join(LiveWeights.of(trained).serialize_adapter()[1])
    Control(service).load_adapter(base, "a", StoredAdapter.in_bytes(content), replacing=False)
    adapted, (count, length, n, new) = service.model("a"), WORKLOADS["rollouts"]
    _, ratio = in_turns(
        (count, length // SHORTER),
        *(partial(ours, service, own, n, new // SHORTER) for own in (adapted, base)),
    )
    print(f"  rollouts with an adapter: {ratio:.2f}x the base's speed")

    def own_pass(prompts: np.ndarray) -> None:
        torch.cat(policy.logprobs(prompts.tolist())).sum().backward()

    def their_pass(prompts: np.ndarray) -> None:
        ids = torch.tensor(prompts, device=device)
        trained(ids, labels=ids, use_cache=False).loss.backward()

    policy, shape = ExactPolicy(trained, backend="pytorch"), (4, 512 // SHORTER)
    _, ratio = in_turns(shape, own_pass, their_pass)
    prompts = chance.integers(3, 512, shape)
    served = np.concatenate([u.prompt_scores.values for u in ours(service, adapted, 1, 0, prompts)])
    gap = np.abs(torch.cat(policy.logprobs(prompts.tolist())).detach().cpu().numpy() - served).max()
    print(f"  a trainer's pass: {ratio:.2f}x transformers' speed, {gap:g} nats from the sampler")


def measure(name: str, folder: Path) -> bool:
    """Prints a shape's figures, and returns whether it passed its self-test."""
    *sizes, more = SHAPES[name]
    config = transformers.AutoConfig.for_model(
        **dict(zip(KEYS, sizes, strict=True)), **more, pad_token_id=0
    )
    with device:
        reference = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16
        ).eval()
    reference.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    settings = Settings(Hardware("pytorch", str(device)), kv_cache_tokens=1 << 16)
    with closing(Service([ModelSettings(str(folder), (name,))], settings)) as service:
        print(f"\n{name}: {service.backend.describe()}, PyTorch {torch.__version__}")
        if tested := service.models[0].self_test:
            print(f"  the warm-up took {tested.seconds:.1f} s")
            print(*(f"  {c.outcome}: {c.name} ({c.detail})" for c in tested.checks), sep="\n")
        measure_serving(service, reference)
        if name in TRAINED:
            measure_training(service, reference)
    return not (tested and tested.failed)


if ON_GPU and not torch.cuda.is_available():
    raise SystemExit("PyTorch finds no GPU, so there is nothing to time.")
logging.basicConfig()
transformers.logging.disable_progress_bar()
sound = True
for number, shape in enumerate(arguments.shapes):
    if number and time.monotonic() > DEADLINE:
        print(f"\n{shape}: not measured, for lack of time. Run `python benchmarks/gpu.py {shape}`")
        continue
    with tempfile.TemporaryDirectory() as scratch:
        sound &= measure(shape, Path(scratch))
    gc.collect()
raise SystemExit(0 if sound else "A self-test failed.")
