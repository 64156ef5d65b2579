"""Gradients from `ExactPolicy` and from transformers, and adapters to take them of."""

import copy

import pytest
import torch

from logprobe.models.adapters import StoredAdapter
from logprobe.service.control.control import Control
from logprobe.training.torch_weights import LiveWeights
from support.services import score


def adapted(base, seed=0, **settings):
    """A copy with LoRA on every linear layer, and on any stacks of experts."""
    peft = pytest.importorskip("peft")  # The check of a GPU may run without it.
    torch.manual_seed(seed)
    stacks = {n.rpartition(".")[2] for n, p in base.named_parameters() if "experts.down_proj" in n}
    defaults = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False}
    if stacks and not settings:
        defaults["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**defaults | settings)).eval()


def served_scores(service, sequences, temperature):
    options = {"temperature": temperature, "logprobs_mode": "tempered_logprobs", "entropy": True}
    return [update.prompt_scores for update in score(service, sequences, **options)]


def reference_outputs(model, sequences, temperature):
    """The logprobs and the entropies, with their graphs."""
    logprobs, entropies = [], []
    for ids in sequences:
        logits = (
            model(torch.tensor([ids], device=model.device), use_cache=False).logits[0, :-1].float()
        )
        whole = (logits / temperature).log_softmax(-1)
        logprobs.append(whole[range(len(whole)), ids[1:]])
        entropies.append(-(whole.exp() * whole).sum(-1))
    return logprobs, entropies


def gradients(model, *outputs):
    """Of a sum in which every value has a weight of its own."""
    values = torch.cat([row for rows in outputs for row in rows]).cpu()
    weights = torch.randn(len(values), generator=torch.Generator().manual_seed(0))
    model.zero_grad()
    (values * weights).sum().backward()
    found = {name: p.grad.float() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def flat(gradients):
    return torch.cat([gradient.flatten().double() for gradient in gradients.values()])


def relative_errors(found, expected):
    """For each parameter, but for a bias that softmax cancels: both have only rounding there."""
    assert found.keys() == expected.keys()
    zero = 1e-6 * flat(expected).norm()
    return {
        name: float((found[name] - true).norm() / true.norm())
        for name, true in expected.items()
        if max(true.norm(), found[name].norm()) > zero
    }


def in_bfloat16(model):
    """As if loaded so. `model.bfloat16()` would round the rotary frequencies too."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def load_adapter(service, model):
    content = b"".join(LiveWeights.of(model).serialize_adapter()[1])
    Control(service).load_adapter(service.models[0], "a", StoredAdapter.in_bytes(content), True)
    return service.model("a")
