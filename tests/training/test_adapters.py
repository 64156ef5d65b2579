import copy
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support.checkpoints import (
    edit_json,
    random_ids,
    random_model,
    reference_logits,
    reference_scores,
)
from support.families import DECODERS, ENCODERS, build
from support.running import serving

from logprobe import TrainerClient

IDS = random_ids(200)
BOTH_STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def load(client, name, folder, **more):
    response = client.http.post(
        "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder), **more}
    )
    assert response.status_code == 200, response.text


def values(client, model=None, **body):
    return client.complete(IDS, model=model, echo=True, max_tokens=0, logprobs=0, **body)[
        "logprobs"
    ]["token_logprobs"][1:]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        (
            "llama",
            {
                "target_modules": ["v_proj", "up_proj"],
                "use_rslora": True,
                "layers_to_transform": [1],
            },
        ),
        ("llama", {"r": 33, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"k_proj": 40}}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("gpt_neox", {}),
        ("phi3", {}),
        ("qwen3_5", {}),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]}),
        ("lfm2", {}),
        ("gemma4", {}),
        ("gemma4-experts", {"target_modules": ["k_proj", "router.proj"]}),
        ("gpt_oss", {"target_modules": ["q_proj", "o_proj"]}),
    ],
)
def test_an_adapter_matches_peft(save, adapt, model_type, settings):
    base = build(*DECODERS[model_type][:2])
    model, folder = adapt(base, **settings)
    expected = reference_scores(model, IDS)
    assert abs(expected - reference_scores(base, IDS)).max() > 0.1
    with serving(save(base)) as client:
        load(client, "a", folder)
        np.testing.assert_allclose(values(client, "a"), expected, atol=1e-3)
        TrainerClient(client.url).push_weights(model)
        np.testing.assert_allclose(values(client), expected, atol=1e-3)
    assert (reference_scores(model, IDS) == expected).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "w8a8"])
@pytest.mark.parametrize("case", ["llama", "qwen3_5_moe"])
def test_adapters_mix_in_a_batch_and_never_share_the_cache(save, adapt, case, dtype):
    folder = save(reference := build(*DECODERS[case][:2]))
    first, second = (
        adapt(reference, 1, target_parameters=BOTH_STACKS if "moe" in case else None)[1],
        adapt(reference, 2, target_modules=["q_proj", "down_proj"])[1],
    )
    with serving(folder, dtype=dtype, max_num_batched_tokens=150) as client:
        load(client, "a", first)
        load(client, "b", second)
        names = ["a", "b", None, "a"]
        body = {
            "return_logprob": True,
            "logprob_start_len": 0,
            "sampling_params": {"sampling_seed": 1, "max_new_tokens": 20},
        }

        def outcome(reply):
            return reply["meta_info"]["input_token_logprobs"], reply["meta_info"][
                "output_token_logprobs"
            ]

        cold = [
            outcome(client.post("/generate", input_ids=IDS, lora_path=n, cache_salt=str(i), **body))
            for i, n in enumerate(names)
        ]
        assert cold[0] != cold[1] != cold[2]
        assert (
            list(
                map(outcome, client.post("/generate", input_ids=[IDS] * 4, lora_path=names, **body))
            )
            == cold
        )
        version = client.complete("a", model="a")["weight_version"]
        load(client, "a", second, load_inplace=True)
        assert client.complete("a", model="a")["weight_version"] != version
        assert outcome(client.post("/generate", input_ids=IDS, model="a", **body)) == cold[1]


def test_loading_listing_and_unloading(server, folder, reference, adapt):
    adapter = adapt(reference)[1]
    assert server.post("/load_lora_adapter", lora_name="a", lora_path=str(adapter))["success"]
    assert [(m["id"], m["parent"]) for m in server.get("/v1/models")["data"]] == [
        (str(folder), None),
        ("a", str(folder)),
    ]
    assert (
        "taken"
        in server.error("/v1/load_lora_adapter", lora_name="a", lora_path=str(adapter))["message"]
    )
    expected = values(server, "a")
    server.post("/unload_lora_adapter", lora_name="a")
    server.error("/v1/completions", 404, model="a", prompt="a")
    server.error("/v1/unload_lora_adapter", 404, lora_name="a")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(folder))
    with serving(adapter) as client:
        assert values(client) == expected
        with pytest.raises(RuntimeError, match="adapter built in"):
            TrainerClient(client.url).push_weights(reference)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_a_feature_that_is_lacking_is_refused_by_name(client, reference, adapt, settings, named):
    folder = adapt(reference, **settings)[1]
    assert (
        named in client.error("/load_lora_adapter", lora_name="a", lora_path=str(folder))["message"]
    )


def test_an_adapter_of_another_model_is_refused(client, adapt, tmp_path):
    folder = shutil.copytree(adapt(random_model(intermediate_size=80))[1], tmp_path / "other")
    assert (
        "shape"
        in client.error("/load_lora_adapter", lora_name="a", lora_path=str(folder))["message"]
    )


def test_pushing_sends_the_active_adapters_modules_and_refuses_to_untie(server, reference, adapt):
    model = adapt(reference, modules_to_save=["lm_head"])[0]
    model.add_adapter(
        "other", peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    )
    model.base_model.model.lm_head.modules_to_save["default"].weight.data *= 0.5
    TrainerClient(server.url).push_weights(model)
    np.testing.assert_allclose(values(server), reference_scores(model.eval(), IDS), atol=1e-3)
    tied = adapt(random_model(tie_word_embeddings=True), target_modules=["lm_head"])[0]
    with pytest.raises(ValueError, match="ties them"):
        TrainerClient(server.url).push_weights(tied)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}),
        ("qwen3_moe-unnormed", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_parameters": BOTH_STACKS, "alpha_pattern": {"gate_up_proj": 20}}),
        ("mixtral", {"target_modules": "all-linear", "use_rslora": True}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": BOTH_STACKS}),
        ("gemma4-experts", {"target_modules": ["q_proj"], "target_parameters": BOTH_STACKS}),
    ],
)
def test_an_adapter_on_experts_matches_peft_loaded_pushed_and_merged(save, adapt, case, settings):
    base = build(*DECODERS[case][:2])
    model, folder = adapt(base, **settings)
    assert any("experts" in name for name, _ in model.named_parameters() if "lora" in name)
    expected = reference_scores(model, IDS)
    assert abs(expected - reference_scores(base, IDS)).max() > 0.1
    with serving(save(base)) as client:
        load(client, "a", folder)
        np.testing.assert_allclose(values(client, "a"), expected, atol=1e-3)
        trainer = TrainerClient(client.url)
        trainer.push_weights(model, adapter_only=True)
        assert trainer.score([IDS])[0].logprobs.tolist() == values(client, "a")
        trainer.push_weights(model)
        np.testing.assert_allclose(trainer.score([IDS])[0].logprobs, expected, atol=1e-3)


@pytest.mark.parametrize("stacked", [False, True])
def test_an_adapter_on_separate_experts_as_transformers_4_had_them(save, tmp_path, stacked):
    base = build(*DECODERS["mixtral"][:2])
    merged, halves = copy.deepcopy(base), {}
    experts = merged.model.layers[1].mlp.experts
    gates, ups = experts.gate_up_proj.data.chunk(2, dim=1)
    for name, weight in (("2.w1", gates[2]), ("2.w3", ups[2]), ("4.w2", experts.down_proj.data[4])):
        down, up = torch.randn(2, weight.shape[1]) / 4, torch.randn(len(weight), 2) / 4
        module = f"base_model.model.model.layers.1.block_sparse_moe.experts.{name}"
        halves |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        weight += 3 * up @ down
    save_file(halves, tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA", lora_alpha=6)
    with serving(save(base, save_original_format=not stacked)) as client:
        load(client, "a", tmp_path)
        np.testing.assert_allclose(values(client, "a"), reference_scores(merged, IDS), atol=1e-3)


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_with_its_own_head(save, adapt, tied):
    base = random_model(tie_word_embeddings=tied)
    model, folder = adapt(base, modules_to_save=["lm_head"])
    model.base_model.model.lm_head.modules_to_save["default"].weight.data *= -0.7
    model.save_pretrained(folder)
    long, body = random_ids(600), {"echo": True, "logprobs": 0, "seed": 1, "ignore_eos": True}
    with serving(save(base)) as client:
        plain = values(client)
        load(client, "a", folder)
        np.testing.assert_allclose(values(client, "a"), reference_scores(model, IDS), atol=1e-3)
        assert values(client) == plain
        sample = client.complete(long, model="a", return_token_ids=True, **body)
        found = sample["logprobs"]["token_logprobs"][1:]
        expected = reference_scores(model, long + sample["token_ids"])
        np.testing.assert_allclose(found, expected, atol=1e-3)

        def outputs(names):
            settings = {"return_logprob": True, "sampling_params": {"sampling_seed": 1}}
            replies = client.post(
                "/generate", input_ids=[IDS] * len(names), lora_path=names, **settings
            )
            return [reply["meta_info"]["output_token_logprobs"] for reply in replies]

        assert outputs(["a", None, "a"]) == outputs(["a"]) + outputs([None]) + outputs(["a"])


@pytest.mark.parametrize(
    ("model_type", "stored_as", "task", "labels"),
    [
        ("llama", "ForCausalLM", "SEQ_CLS", 1),
        ("llama", "ForSequenceClassification", "SEQ_CLS", 3),
        ("llama", "ForCausalLM", "TOKEN_CLS", 3),
        ("bert", "", "SEQ_CLS", 3),
        ("roberta", "ForMaskedLM", "SEQ_CLS", 3),
        ("modernbert", "ForSequenceClassification", "SEQ_CLS", 3),
    ],
)
def test_pefts_default_classifier(save, adapt, model_type, stored_as, task, labels):
    """Its head is new, whatever head the base was saved with."""
    settings = ENCODERS[model_type][1] if model_type == "modernbert" else {}
    base = save(build(model_type, settings | {"pad_token_id": 0}, stored_as))
    kind = "Sequence" if task == "SEQ_CLS" else "Token"
    classifier = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(
        base, num_labels=labels, ignore_mismatched_sizes=True
    )
    model, folder = adapt(classifier, task_type=task, target_modules=["Wqkv"] if settings else None)
    expected = reference_logits(model, IDS).ravel()
    with serving(folder) as client:
        (built_in,) = client.post("/v1/reward", messages=IDS)["data"]
    np.testing.assert_allclose(built_in["score"], expected, atol=1e-3)
    if stored_as != "ForMaskedLM":  # Which is no model to serve.
        with serving(base) as client:
            load(client, "a", folder)
            assert client.post("/v1/reward", model="a", messages=IDS)["data"] == [built_in]
            update = client.http.post("/update_weights_from_disk", json={"model_path": str(base)})
            # These heads go through a layer of the base, of which the adapter has taken a copy.
            borrows = model_type != "llama"
            assert (".dense" in update.text) == borrows != update.is_success
            client.post("/unload_lora_adapter", lora_name="a")
            client.post("/update_weights_from_disk", model_path=str(base))
            again = {"lora_name": "a", "lora_path": str(folder)}
            loading = client.http.post("/load_lora_adapter", json=again)
            assert ("been updated" in loading.text) == borrows != loading.is_success
