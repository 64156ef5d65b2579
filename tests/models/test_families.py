"""Every family and head against transformers in float32."""

import copy
import random

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.checkpoints import (
    edit_json,
    random_ids,
    random_model,
    reference_logits,
    reference_scores,
)
from support.exactness import check_exactness, related_prompts
from support.running import pool, score, service_for, serving
from support.tokenizers import save_sentencepiece

from logprobe.service.settings import ModelSettings

TOLERANCE = 1e-3
IDS = random_ids(90)
GROUPED = {"num_key_value_heads": 2}


def rope(kind="default", **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **parameters}}


OTHER_BASE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
NO_WINDOW = {"sliding_window": 1000}
ORIGINAL = {"original_max_position_embeddings": 128}
FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.5, 2.0], "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0]}
GEMMA = GROUPED | {"head_dim": 14, "sliding_window": 11, "query_pre_attn_scalar": 5}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 4.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 19}

# For each case: the model type, its settings, and for each of its features the change of
# settings, or the name of the weights to make neutral, that turns it off in the reference.
DECODERS = {
    "llama": (
        "llama",
        rope() | {"attention_bias": True, "mlp_bias": True, "head_dim": 18, "rms_norm_eps": 0.01},
        [
            OTHER_BASE,
            {"rms_norm_eps": 1e-6},
            {"hidden_act": "gelu"},
            "k_proj.bias",
            "up_proj.bias",
            "o_proj.bias",
            "norm",
        ],
    ),
    "llama-tied-linear": (
        "llama",
        rope("linear", factor=3.0) | {"tie_word_embeddings": True},
        [rope()],
    ),
    "llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
        [rope(), rope("linear", factor=8.0)],
    ),
    "llama-yarn": (
        "llama",
        rope("yarn", factor=8.0, **ORIGINAL),
        [rope(), rope("yarn", factor=8.0, attention_factor=1.0, **ORIGINAL)],
    ),
    "llama-dynamic": ("llama", rope("dynamic", factor=4.0), [rope("linear", factor=4.0)]),
    "mistral": (
        "mistral",
        GROUPED | rope() | {"sliding_window": 13},
        [NO_WINDOW, {"sliding_window": 14}],
    ),
    "qwen2": (
        "qwen2",
        GROUPED | {"use_sliding_window": True, "sliding_window": 13, "max_window_layers": 1},
        [NO_WINDOW, {"max_window_layers": 0}, "q_proj.bias", "v_proj.bias"],
    ),
    "qwen3": ("qwen3", GROUPED | rope() | {"head_dim": 22}, [OTHER_BASE, "q_norm", "k_norm"]),
    "qwen3_moe": (
        "qwen3_moe",
        GROUPED
        | EXPERTS
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True},
        [{"norm_topk_prob": False}, {"num_experts_per_tok": 3}, "k_norm"],
    ),
    "qwen3_moe-unnormed": (
        "qwen3_moe",
        GROUPED | EXPERTS | {"decoder_sparse_step": 2},
        [{"norm_topk_prob": True}],
    ),
    "gemma2": (
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 6.0},
        [
            *(NO_WINDOW, {"attn_logit_softcapping": None}, {"final_logit_softcapping": None}),
            *({"query_pre_attn_scalar": 14}, {"hidden_activation": "silu"}, "post_feedforward"),
        ],
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"rope_parameters": GEMMA_ROPES, "num_hidden_layers": 3, "sliding_window_pattern": 3},
        [
            *(NO_WINDOW, {"query_pre_attn_scalar": 14}, "q_norm", "pre_feedforward"),
            *(
                {"rope_parameters": GEMMA_ROPES | {kind: rope()["rope_parameters"]}}
                for kind in GEMMA_ROPES
            ),
        ],
    ),
    "phi3": (
        "phi3",
        GROUPED | rope(partial_rotary_factor=0.6) | {"sliding_window": 13},
        [NO_WINDOW, rope(partial_rotary_factor=1.0)],
    ),
    "phi3-longrope": (
        "phi3",
        rope("longrope", **FACTORS, **ORIGINAL) | ORIGINAL,
        [rope(), rope("longrope", attention_factor=1.0, **FACTORS, **ORIGINAL)],
    ),
    "olmo2": ("olmo2", GROUPED | rope(), [OTHER_BASE, "q_norm", "k_norm", "post_feedforward"]),
    "gpt_neox": (
        "gpt_neox",
        rope(partial_rotary_factor=0.4),
        [{"use_parallel_residual": False}, rope(partial_rotary_factor=1.0), "query_key_value.bias"],
    ),
    "gpt_neox-serial": (
        "gpt_neox",
        rope(partial_rotary_factor=1.0) | {"use_parallel_residual": False},
        ["layernorm.bias"],
    ),
    "gpt2": (
        "gpt2",
        {"n_inner": 77, "scale_attn_by_inverse_layer_idx": True},
        [
            {"scale_attn_by_inverse_layer_idx": False},
            {"scale_attn_weights": False},
            "c_attn.bias",
            "ln_2",
        ],
    ),
}


def build(model_type, settings, head="ForCausalLM"):
    return random_model(model_type, head, **copy.deepcopy(settings))


def without(feature, model_type, settings, head="ForCausalLM"):
    if isinstance(feature, dict):
        return build(model_type, settings | feature, head)
    model = build(model_type, settings, head)
    for name, parameter in model.named_parameters():
        if feature in name:
            parameter.data.fill_(0 if name.endswith("bias") or "gemma" in model_type else 1)
    return model


def scores_from(folder, **settings):
    with service_for(ModelSettings(str(folder), **settings)) as service:
        return score(service, [IDS])[0].prompt_scores.values


@pytest.mark.parametrize("case", DECODERS)
def test_language_model(save, case):
    model_type, settings, features = DECODERS[case]
    model = build(model_type, settings)
    folder, expected = save(model), reference_scores(model, IDS)
    assert abs(scores_from(folder) - expected).max() < TOLERANCE
    for feature in features:
        changed = reference_scores(without(feature, model_type, settings), IDS)
        assert abs(changed - expected).max() > 10 * TOLERANCE, feature
    check_exactness(folder, "bfloat16", seed=len(case), count=5, longest=80)


def check_pooled_exactness(folder, prompts=None):
    prompts = prompts or related_prompts(random.Random(0), 8, 80)
    with service_for(folder, dtype="bfloat16", threads=1) as service:
        alone = [service.flush_cache() or pool(service, [prompt])[0].tolist() for prompt in prompts]
    with service_for(
        folder, dtype="bfloat16", threads=3, max_num_batched_tokens=37, kv_cache_tokens=160
    ) as service:
        assert [rows.tolist() for rows in pool(service, prompts + prompts)] == alone + alone


ENCODERS = {
    "bert": (
        "bert",
        {"layer_norm_eps": 0.01},
        [{"layer_norm_eps": 1e-12}, {"hidden_act": "relu"}, "LayerNorm.bias"],
    ),
    "xlm-roberta": (
        "xlm-roberta",
        {"pad_token_id": 1, "type_vocab_size": 1},
        [{"pad_token_id": 0}, "query.bias"],
    ),
}
BACKBONES = {
    name: case for name, case in DECODERS.items() if "-" not in name and name != "llama3"
} | ENCODERS


def has_head(model_type, head):
    mapping = getattr(transformers, f"AutoModel{head}")._model_mapping
    return type(transformers.AutoConfig.for_model(model_type)) in mapping


@pytest.mark.parametrize(
    ("case", "head"),
    [
        (case, head)
        for case, (model_type, _, _) in BACKBONES.items()
        for head in ("ForSequenceClassification", "ForTokenClassification")
        if has_head(model_type, head)
    ],
)
def test_classifier(save, case, head):
    model_type, settings, features = BACKBONES[case]
    settings = {"pad_token_id": 0, "num_labels": 3} | settings
    model = build(model_type, settings, head)
    # transformers reads a decoder's last token that is not padding.
    ids = IDS if case in ENCODERS else [*IDS, 0, 0]
    folder, expected = save(model), reference_logits(model, ids).numpy()
    with service_for(folder) as service:
        (rows,) = pool(service, [ids])
    assert abs(rows.reshape(expected.shape) - expected).max() < TOLERANCE
    for feature in features if case in ENCODERS else ():
        changed = reference_logits(without(feature, model_type, settings, head), ids).numpy()
        assert abs(changed - expected).max() > 10 * TOLERANCE, feature
    check_pooled_exactness(folder)


def rewrite(folder, change, **config):
    """Changes a saved checkpoint into one of an architecture that transformers does not have."""
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(
        {name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors"
    )
    edit_json(folder / "config.json", **config)
    return folder


@torch.no_grad()
def hidden_states(model, ids):
    return model.model(torch.tensor([ids])).last_hidden_state[0]


@pytest.mark.parametrize(
    ("architecture", "labels"), [("Qwen2ForRewardModel", 1), ("Qwen2ForProcessRewardModel", 2)]
)
@torch.no_grad()
def test_qwen_reward_heads(save, architecture, labels):
    model = random_model("qwen2", **GROUPED)
    torch.manual_seed(0)
    head = torch.nn.Sequential(
        torch.nn.Linear(60, 60), torch.nn.ReLU(), torch.nn.Linear(60, labels)
    )
    weights = {f"score.{name}": value for name, value in head.state_dict().items()}
    folder = rewrite(save(model), lambda tensors: tensors | weights, architectures=[architecture])
    with service_for(folder) as service:
        step = service.models[0].tokenizer.id_of("<extra_0>")
        ids = [*IDS[:20], step, *IDS[20:40], step, 7]
        (rows,) = pool(service, [ids])
    expected = head(hidden_states(model, ids))[
        [i for i, t in enumerate(ids) if t == step] if labels == 2 else [-1]
    ]
    np.testing.assert_allclose(rows, expected, atol=TOLERANCE)
    check_pooled_exactness(folder, [ids, ids[:30], [5, *ids]])


def as_internlm2(tensors):
    names = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
    }
    for name in [name for name in tensors if "q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{kind}_proj")) for kind in "qkv"]
        fused = torch.cat([part.unflatten(0, (2, -1)) for part in parts], dim=1).flatten(0, 1)
        tensors[name.replace("self_attn.q_proj", "attention.wqkv")] = fused
    for old, new in names.items():
        tensors = {name.replace(old, new): value for name, value in tensors.items()}
    return tensors


@pytest.mark.parametrize("bias", [False, True])
def test_internlm2_equals_its_llama_twin(save, bias):
    model = random_model(attention_bias=bias)
    config = {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"], "bias": bias}
    folder = rewrite(save(model), as_internlm2, **config)
    assert (scores_from(folder) == scores_from(save(model))).all()
    assert abs(scores_from(folder) - reference_scores(model, IDS)).max() < TOLERANCE
    check_exactness(folder, "bfloat16", seed=1, count=5, longest=80)


def test_internlm2_reward_model_closes_a_conversation_with_its_token(save):
    model, head = random_model(), torch.linspace(-1, 1, 60)[None]
    config = {
        "model_type": "internlm2",
        "architectures": ["InternLM2ForRewardModel"],
        "bias": False,
    }
    folder = save(model, save_sentencepiece)
    rewrite(
        folder, lambda t: as_internlm2(t) | {"v_head.weight": head}, reward_token_id=340, **config
    )
    messages = [{"role": "user", "content": "7 x 8?"}, {"role": "assistant", "content": "56"}]
    with serving(folder) as client:
        ids = client.post("/tokenize", messages=messages, add_generation_prompt=False)["tokens"]
        (reward,) = client.post("/v1/reward", messages=messages)["data"][0]["score"]
    assert abs(reward - head[0] @ hidden_states(model, [*ids, 340])[-1]) < TOLERANCE
    check_pooled_exactness(folder)


def test_longrope_is_fixed_at_the_start(save):
    model = build(*DECODERS["phi3-longrope"][:2])
    folder, long = save(model), IDS + random_ids(100, seed=1)
    with service_for(folder) as service:
        assert service.models[0].context == 128
    assert (
        abs(scores_from(folder, max_model_len=512) - reference_scores(model, long)[:89]).max()
        < TOLERANCE
    )


def test_experts_in_one_tensor(save):
    model = build(*DECODERS["qwen3_moe"][:2])
    fused = save(model, save_original_format=False)
    assert any("gate_up_proj" in name for name in load_file(fused / "model.safetensors"))
    assert (scores_from(fused) == scores_from(save(model))).all()


VERSION_4 = {
    "llama3": {
        "rope_theta": 300.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **ORIGINAL,
        },
    },
    "llama-tied-linear": {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 3.0}},
    "qwen2": {"rope_theta": 10000.0, "rope_scaling": None},
    "gemma2": {"rope_theta": 10000.0},
    "gemma3": {
        "rope_theta": 5000.0,
        "rope_local_base_freq": 50.0,
        "sliding_window_pattern": 3,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "gpt_neox": {"rotary_emb_base": 300, "rotary_pct": 0.4},
}


@pytest.mark.parametrize("case", VERSION_4)
def test_a_config_as_transformers_4_wrote_it(save, case):
    folder = save(build(*DECODERS[case][:2]))
    expected = scores_from(folder)
    edit_json(
        folder / "config.json",
        "rope_parameters",
        "layer_types",
        "dtype",
        torch_dtype="float32",
        **VERSION_4[case],
    )
    assert (scores_from(folder) == expected).all()


def test_the_text_part_of_a_gemma_3_with_vision(save):
    folder = save(build(*DECODERS["gemma3"][:2]))
    expected, text = scores_from(folder), transformers.AutoConfig.from_pretrained(folder).to_dict()
    (folder / "config.json").unlink()
    config = {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": text,
    }
    rewrite(
        folder, lambda tensors: {f"language_model.{k}": v for k, v in tensors.items()}, **config
    )
    assert (scores_from(folder) == expected).all()
