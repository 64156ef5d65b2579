"""Runs steps of real models' shapes through Triton's own launch path, for a card that is not here.

python -m support.compiling CAPABILITY MODEL...

Only the driver is a stand-in, so Triton specialises, compiles and checks each kernel as it would
there. It prints a line of JSON for each launch. TRITON_INTERPRET must not be set.
"""

import json
import math
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from logprobe.backends.pytorch.batch import pack
from logprobe.backends.pytorch.cache import Cache
from logprobe.backends.pytorch.layers import Layers
from logprobe.backends.pytorch.split import Share
from logprobe.backends.pytorch.triton_kernels import TritonKernels
from logprobe.backends.pytorch.weights import DTYPES, TorchWeights
from logprobe.models.definition import Origin
from logprobe.models.heads import build_head
from logprobe.program.step import Span

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
META = torch.device("meta")


def _config(kind, name, width, inner, heads, key_heads, size, vocabulary, **more):
    return {
        "model_type": kind,
        "architectures": [name],
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": size,
        "vocab_size": vocabulary,
        "num_hidden_layers": len(more.get("layer_types", "1")),
        "max_position_embeddings": 32768,
        **more,
    }


_LLAMA = _config("llama", "LlamaForCausalLM", 4096, 14336, 32, 8, 128, 128256)
_BOTH = {"layer_types": ["sliding_attention", "full_attention"]}
# Each has its config, its number format, and its ranks.
MODELS = {
    "llama-8b": (_LLAMA, "bfloat16", 1),
    "qwen3.5-35b-a3b": (
        _config(
            *("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", 2048, 512, 16, 2, 256, 248320),
            layer_types=["linear_attention", "full_attention"],
            linear_num_key_heads=16,
            linear_num_value_heads=32,
            linear_key_head_dim=128,
            linear_value_head_dim=128,
            num_experts=256,
            num_experts_per_tok=8,
            moe_intermediate_size=512,
            shared_expert_intermediate_size=512,
        ),
        "bfloat16",
        1,
    ),
    "llama-8b-int8-tp4": (_LLAMA, "int8", 4),
    "gpt-oss-20b": (
        _config(
            *("gpt_oss", "GptOssForCausalLM", 2880, 2880, 64, 8, 64, 201088),
            num_local_experts=32,
            num_experts_per_tok=4,
            sliding_window=128,
            **_BOTH,
        ),
        "bfloat16",
        1,
    ),
    "gemma-4-31b": (
        _config(
            *("gemma4_text", "Gemma4ForCausalLM", 5376, 21504, 32, 16, 256, 262144),
            global_head_dim=512,
            hidden_size_per_layer_input=0,
            sliding_window=1024,
            final_logit_softcapping=30.0,
            **_BOTH,
        ),
        "bfloat16",
        1,
    ),
    "bert-base": (
        _config("bert", "BertForSequenceClassification", 768, 3072, 12, 12, 64, 30522),
        "float32",
        1,
    ),
}


class Driver:
    """Has the card's facts, and records what would be launched."""

    def __init__(self, capability):
        self._capability, self.launches = capability, []
        facts = {"max_shared_mem": SHARED_BYTES[capability]}
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: facts,
            load_binary=lambda *arguments: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.launches.append((source, metadata, arguments[:3]))


def program_of(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        origin = Origin.read(Path(folder), None, "auto")
        family = origin.family({})
        hidden = family.backbone()
        family.graph.end_body()
        task = origin.task(family)
        _, output, vocabulary = build_head(
            family, hidden, task, origin.architecture, Path(folder), False
        )
    return family.graph.finish(hidden, output, vocabulary, family.logit_cap, family.causal)


def run_steps(name, kernels):
    """Yields the name of each kind of step once it has run."""
    config, number_format, ranks = MODELS[name]
    program, dtype = program_of(config), DTYPES.get(number_format, torch.bfloat16)
    program = Share(program, 0, ranks).program if ranks > 1 else program
    weights = TorchWeights(program, dtype, number_format == "int8", META)
    cache = Cache(program, dtype, 256, 2, META)
    layers = Layers(program, weights, cache, kernels, lambda own: own.new_empty(ranks, *own.shape))
    steps = {"prefill": Span([0] * 2048, 0, [0] * 64), "one stream": Span([0], 8191, [0] * 256)}
    for step, span in steps.items():
        layout, packed = pack([span], 4, program.causal, cache.sink, padded=step != "prefill")
        layers.run_body(layout.view(torch.empty(len(packed), dtype=torch.int32, device=META)))
        if program.vocabulary is None:
            layers.run_head(cache.hidden[:1])
        else:
            logits = layers.logits([0] * len(span.tokens))
            kernels.summarize(logits, logits.new_empty(len(logits), dtype=torch.int64))
            kernels.reaching(logits[:1], [0.5])
        yield step


def main():
    triton.runtime.driver.set_active(driver := Driver(capability := int(sys.argv[1])))
    kernels, built = TritonKernels(META), {}
    kernels.shared_bytes = SHARED_BYTES[capability]
    triton.knobs.runtime.kernel_load_end_hook.add(
        lambda module, function, name, files, key: built.update({key: files})
    )
    for name in sys.argv[2:]:
        for step in run_steps(name, kernels):
            for source, metadata, grid in driver.launches:
                files = {Path(file).suffix: file for file in built[metadata.hash].values()}
                ptx = Path(files[".ptx"]).read_text()
                facts = {
                    "model": name,
                    "step": step,
                    "kernel": metadata.name,
                    "variant": metadata.hash,
                    "dtype": next(iter(source.signature.values())),
                    "programs": math.prod(grid),
                    "shared": metadata.shared,
                    "tf32": "tf32" in ptx,
                    "mma": bool(re.search(r"mma[._]", ptx)),
                }
                print(json.dumps(facts))
            driver.launches.clear()


if __name__ == "__main__":
    main()
