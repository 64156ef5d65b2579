"""What a trainer asks of every back end."""

import numpy as np
import pytest
import torch
from support.checkpoints import random_ids
from support.devices import GPUS
from support.families import DECODERS, build
from support.policies import adapted, gradients, load_adapter, reference_outputs, relative_errors
from support.services import score

from logprobe import ExactPolicy
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt

IDS = random_ids(7)
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
SMALL |= {"hidden_size": 32, "num_experts": 3}
CASES = {
    "qwen3_moe": SMALL,
    "qwen3_5": SMALL
    | {"layer_types": ["linear_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 1},
}


def small(case):
    model_type, settings, _ = DECODERS[case]
    return build(model_type, settings | CASES[case])


def test_ids_for_each_row_routes_and_an_adapter_on_experts(backend, serve, save):
    model, rows = small("qwen3_moe"), [[token, 9] for token in IDS[1:]]
    changed = adapted(model)
    with serve(save(model), max_num_batched_tokens=8) as service:
        options = Options(max_tokens=0, prompt_logprobs=0, prompt_id_rows=rows, first_routed=0)
        views, items = (
            [service.models[0], load_adapter(service, changed)],
            [(Prompt("a", IDS), options)],
        )
        updates = service.generate(views, items * 2).wait()
        (nines,) = score(service, [IDS], prompt_logprob_token_ids=[9])
    for update, own in zip(updates, (model, changed), strict=True):
        scores = update.prompt_scores
        assert scores.chosen[:, 0].tolist() == scores.values.tolist()
        expected = reference_outputs(own, [IDS], 1.0)[0][0].detach()
        np.testing.assert_allclose(scores.values, expected, atol=1e-3)
        (logits,) = own(torch.tensor([IDS[:-1]]), output_router_logits=True).router_logits
        assert update.routes.tolist() == logits.topk(2).indices.tolist()
    found = updates[0].prompt_scores.chosen[:, 1:]
    np.testing.assert_allclose(found, nines.prompt_scores.chosen, atol=1e-5)


@pytest.mark.parametrize(("case", "dtype"), [("qwen3_moe", "bfloat16"), ("qwen3_5", "float32")])
def test_the_policy_has_the_samplers_bits_and_transformers_gradients(
    backend, serve, save, case, dtype
):
    if backend.name not in ("native", "triton"):
        pytest.skip("plain operations are not exact, and the policy has one rank")
    native = backend.name == "native"
    base = small(case)
    model = adapted(base) if dtype == "bfloat16" else base
    with serve(save(base), dtype=dtype) as service:
        view = service.models[0] if model is base else load_adapter(service, model)
        options = Options(max_tokens=3, logprobs=0, seed=1, ignore_eos=True)
        (sample,) = service.generate(view, [(Prompt("a", IDS), options)]).wait()
    model.to("cuda" if GPUS and not native else "cpu")
    sequences = [IDS + sample.token_ids, IDS[:3]]
    found = ExactPolicy(model, dtype, backend="cpu" if native else "pytorch").logprobs(sequences)
    assert found[0][-3:].tolist() == sample.scores.values.tolist()
    expected = gradients(model, reference_outputs(model, sequences, 1.0)[0])
    errors = relative_errors(gradients(model, found), expected)
    assert max(errors.values()) < (1e-3 if dtype == "float32" else 0.1)
