import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import (
    VOCABULARY,
    edit_json,
    random_ids,
    random_model,
    reference_kl,
    reference_logits,
    reference_scores,
)
from support.exactness import check_exactness
from support.families import DECODERS, DELTA, ENCODERS, build
from support.quantizing import calm_model, gptq
from support.services import bits, generate, in_one_step, pool, score, start

from logprobe.api.runtime import Detail, Runtime, complete
from logprobe.backends.pytorch.sampler import uniform
from logprobe.engine import Snapshot
from logprobe.errors import RequestError
from logprobe.service.control.control import Control
from logprobe.service.control.kv_transfer import KvTransfer
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt

TOLERANCE = 1e-3
IDS = random_ids(70)
FAMILIES = ["llama", "llama-yarn", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_moe-unnormed"]
FAMILIES += ["gemma2", "gemma3", "phi3", "olmo2", "gpt_neox", "gpt2", "gpt2-odd-heads"]
FAMILIES += ["qwen3_5", "qwen3_next", "lfm2", "gemma4", "gemma4-experts", "gpt_oss", "granite"]
FAMILIES += ["ministral3", "opt-projected"]
SMALLER = {"num_hidden_layers": 1, "num_attention_heads": 4, "hidden_size": 32}

ONE_DELTA = {
    "layer_types": ["linear_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_value_head_dim": 9,
}


def close(found, expected):
    return np.abs(np.asarray(found) - np.asarray(expected)).max() < TOLERANCE


@pytest.fixture
def same(backend):
    """Bit for bit, where the back end says that it is exact."""
    return (lambda a, b: a.tolist() == b.tolist()) if backend.exact else close


@pytest.mark.parametrize("case", FAMILIES)
def test_a_family_matches_transformers(backend, serve, save, case):
    model, ids = build(*DECODERS[case][:2]), IDS[:16] if backend.interpreted else IDS
    with serve(save(model), max_num_batched_tokens=50) as service:
        assert close(score(service, [ids])[0].prompt_scores.values, reference_scores(model, ids))


def test_kl_and_the_mass_of_a_set_of_tokens(serve, same, save, folder, reference):
    rival, ids, some = random_model(seed=3, **SMALLER), IDS[:14], range(5, 300, 2)
    with serve(folder, save(rival), max_num_batched_tokens=9) as service:
        first, second = (Runtime(service, model) for model in service.models)
        pooled = {"prompt_logprob_token_ids": some, "pools_prompt_token_ids": True}
        works = [
            first.against(second).scores([(ids, 1), (ids[:5], 3)], Detail()),
            first.against(first).scores([(ids[:5], 1)], Detail()),
            first.scores([(ids, 1)], Detail(), **pooled),
        ]
        (whole, part), (itself,), (alone,) = complete(works, False)
    assert close(whole.kl, reference_kl(reference, rival, ids))
    assert close(whole.other.values, reference_scores(rival, ids))
    assert same(part.kl, whole.kl[2:4])
    assert same(itself.kl, np.zeros(4))
    assert same(whole.scores.values, alone.scores.values)
    logprobs = reference_logits(reference, ids)[:-1].log_softmax(-1)
    assert close(alone.scores.chosen[:, 0], logprobs[:, some].logsumexp(-1))


@pytest.mark.parametrize(("dtype", "mean"), [("bfloat16", 0.03), ("int8", 0.08)])
def test_smaller_formats_stay_near_float32(serve, folder, reference, dtype, mean):
    with serve(folder, dtype=dtype) as service:
        errors = score(service, [IDS])[0].prompt_scores.values - reference_scores(reference, IDS)
    assert 1e-4 < np.abs(errors).mean() < mean


def test_a_quantised_checkpoint_stays_near_its_decoded_weights(backend, serve, save):
    model, ids = calm_model(num_hidden_layers=1), IDS[:16] if backend.interpreted else IDS
    model.load_state_dict(gptq(folder := save(model), ordered=True))
    with serve(folder) as service:
        errors = score(service, [ids])[0].prompt_scores.values - reference_scores(model, ids)
    assert 0 < np.abs(errors).mean() < 0.02


@pytest.mark.parametrize("case", ["bert", "xlm-roberta", "modernbert", "llama"])
def test_classifiers_beside_a_language_model(serve, same, save, folder, case):
    model_type, settings, _ = (ENCODERS | DECODERS)[case]
    model = build(
        model_type, {"pad_token_id": 0, "num_labels": 3} | settings, "ForSequenceClassification"
    )
    with serve(folder, save(model), kv_cache_tokens=128) as service:
        (alone,) = pool(service, [IDS[:18]])
        service.engine.flush_cache()
        beside = start(service, [IDS[:3]], max_tokens=1)
        assert same(pool(service, [IDS[20:25], IDS[:18]])[1], alone)
        assert beside.wait()[0].token_ids
    assert close(alone[0], reference_logits(model, IDS[:18]))


@pytest.mark.parametrize(
    ("case", "dtype"),
    [("llama", "float32"), ("gemma2", "bfloat16"), ("qwen3_moe", "int8"), ("qwen3_5", "float32")],
)
def test_any_mix_equals_each_sequence_alone(backend, save, case, dtype):
    if not backend.exact:
        pytest.skip("it says that it is not exact")
    model_type, settings, _ = DECODERS[case]
    smaller = SMALLER | (ONE_DELTA if case == "qwen3_5" else {})
    folder = save(build(model_type, settings | (smaller if backend.interpreted else {})))
    small = {"count": 3, "longest": 90, "most_tokens": 3, "steps": [33, 50]}
    for seed in [1] if backend.interpreted else range(4):
        check_exactness(
            folder, dtype, seed, backend=backend, **small if backend.interpreted else {}
        )


@pytest.mark.parametrize("window", [None, 45])
def test_the_cuts_of_a_sequence_into_steps_do_not_show(serve, same, save, window):
    """In float32 and over several tiles of keys, where no rounding hides a changed order."""
    folder = save(build("mistral", SMALLER | {"num_key_value_heads": 4, "sliding_window": window}))
    ids, found = random_ids(140), []
    for ends in ([140], [37, 101, 139, 140]):
        with serve(folder) as service:
            found.append([score(service, [ids[:end]])[0] for end in ends][-1].prompt_scores.values)
    assert same(*found)


@pytest.fixture(params=["attention", "hybrid"])
def either_folder(request, save):
    """Two ranks get unequal shares of three key heads."""
    if request.param == "attention":
        return save(random_model(num_key_value_heads=3, num_hidden_layers=1))
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    heads = {"linear_num_key_heads": 3, "linear_num_value_heads": 3, "linear_value_head_dim": 9}
    return save(build("qwen3_5_text", DELTA | layers | heads))


def test_a_preemption_and_a_draft_change_nothing(serve, same, folder):
    options = {"max_tokens": 5, "temperature": 0, "logit_bias": {7: 50}, "logprobs": 0}
    prompts, results = [[7] * 31, [8] + [7] * 30], []
    for settings in ({"num_speculative_tokens": 0}, {"kv_cache_tokens": 64}):
        with serve(folder, **settings) as service:
            results.append(
                np.array([u.scores.values for u in generate(service, prompts, **options)])
            )
            counts = service.engine.counts()
    assert counts.preemptions
    assert counts.accepted_drafts
    assert same(*results)


@pytest.mark.parametrize("mode", ["raw_logprobs", "tempered_logprobs", "raw_logits"])
def test_reports(serve, folder, reference, mode):
    ids, asked = IDS[:12], {"prompt_logprobs": 9, "prompt_logprob_token_ids": [346, 0]}
    with serve(folder) as service:
        (update,) = score(
            service, [ids], ranks=True, entropy=True, temperature=0.7, logprobs_mode=mode, **asked
        )
    found, logits = update.prompt_scores, reference_logits(reference, ids)[:-1]
    logprobs = (logits / (0.7 if "tempered" in mode else 1)).log_softmax(-1)
    values, own = logits if "logits" in mode else logprobs, (range(11), ids[1:])
    assert close(found.values, values[own])
    assert close(found.top_values, values.topk(9).values)
    assert close(found.chosen, values[:, [346, 0]])
    assert close(found.entropy, -(logprobs * logprobs.exp()).sum(-1))
    assert found.top_ids.tolist() == values.topk(9).indices.tolist()
    assert found.ranks.tolist() == (values >= values[own][:, None]).sum(-1).tolist()


def test_ties_go_to_the_lower_id(serve, save):
    model = random_model()
    model.lm_head.weight.data.zero_()
    with serve(save(model)) as service:
        (update,) = score(
            service, [[5, 9]], prompt_logprobs=3, ranks=True, max_tokens=1, temperature=0
        )
    assert (update.prompt_scores.top_ids.tolist(), update.prompt_scores.ranks[0]) == (
        [[0, 1, 2]],
        10,
    )
    assert update.token_ids == [0]


def expected_distribution(logits, prompt, output, options):
    for token, bias in options.get("logit_bias", {}).items():
        logits[token] += bias
    for token in {*prompt, *output}:
        penalty, times = options.get("repetition_penalty", 1), output.count(token)
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
        logits[token] -= options.get("frequency_penalty", 0) * times
        logits[token] -= options.get("presence_penalty", 0) * bool(times)
    weights = np.exp((logits - logits.max()) / options.get("temperature", 1))
    weights *= np.isin(range(VOCABULARY), options.get("allowed_token_ids", range(VOCABULARY)))
    weights[weights < options.get("min_p", 0) * weights.max()] = 0
    weights[weights < np.sort(weights)[-options.get("top_k", VOCABULARY)]] = 0
    ordered = np.sort(weights)[::-1]
    if "top_p" in options:
        weights[
            weights < ordered[np.argmax(ordered.cumsum() >= options["top_p"] * ordered.sum())]
        ] = 0
    return weights / weights.sum()


def test_each_draw_is_the_one_that_its_seed_names(serve, folder, reference):
    cases = [
        {},
        {"temperature": 0.6, "top_p": 0.8},
        {"top_k": 7, "top_p": 0.9, "min_p": 0.05},
        {"top_k": 30, "allowed_token_ids": range(20, 300, 3)},
        {
            "logit_bias": {11: 6.0, 12: 6.0},
            "repetition_penalty": 1.2,
            "frequency_penalty": 0.3,
            "presence_penalty": 0.2,
        },
    ]
    shared = {"max_tokens": 4, "ignore_eos": True, "logprobs": 0, "kept_sets": True}
    shared |= {"logprobs_mode": "processed_logprobs", "kept_logprobs": True}
    prompt = [*IDS[:5], 11]
    with serve(folder) as service:
        items = [
            (Prompt("", prompt), Options(seed=seed, **shared, **own))
            for seed, own in enumerate(cases)
        ]
        updates = service.generate(service.models[0], items).wait()
    for seed, (options, update) in enumerate(zip(cases, updates, strict=True)):
        for step, token in enumerate(update.token_ids):
            output = update.token_ids[:step]
            logits = reference_logits(reference, prompt + output)[-1].numpy()
            shares = expected_distribution(logits, prompt, output, options)
            assert token == np.argmax(shares.cumsum() > uniform(seed, len(prompt) + step))
            assert update.kept[step].tolist() == shares.nonzero()[0].tolist()
            assert close(update.scores.values[step], np.log(shares[token]))
            among_kept = update.kept_logprobs[step]
            assert close(among_kept, np.log(shares[update.kept[step]]))
            if options.get("temperature") != 0:
                assert among_kept[update.kept[step] == token] == update.scores.values[step]


def test_masks_processors_and_their_failures(serve, folder):
    script = [{"qualname": "support.processors.Script", "args": [[2, 40, 41]]}]
    with serve(folder, logits_processor_pattern="support") as service:
        (update,) = generate(service, [[5]], max_tokens=3, min_tokens=1, logits_processors=script)
        assert update.token_ids[0] != 2
        assert update.token_ids[1:] == [40, 41]
        with pytest.raises(RequestError, match="no token to sample"):
            generate(service, [[5]], max_tokens=1, min_tokens=1, allowed_token_ids=[2])


def test_nan_fails_its_own_request_and_spoils_no_earlier_token(serve, same, save):
    model, ids = random_model(), random_ids(20, low=10)
    model.model.embed_tokens.weight.data[9] = torch.nan
    with serve(save(model)) as service:
        (expected,) = score(service, [ids], cache_salt="apart")
        for options in ({"prompt_logprobs": 0, "max_tokens": 0}, {"max_tokens": 1}):
            beside = {"prompt_logprobs": 0, "max_tokens": 0, "cache_salt": str(options)}
            with in_one_step(service):
                bad, good = (
                    start(service, [[*ids, 9, 11]], **options),
                    start(service, [ids], **beside),
                )
            with pytest.raises(RequestError, match="NaN"):
                bad.wait()
            assert same(good.wait()[0].prompt_scores.values, expected.prompt_scores.values)
        (after,) = score(service, [ids])
    assert after.cached_tokens == 20
    assert same(after.prompt_scores.values, expected.prompt_scores.values)


def test_embeddings_in_and_hidden_states_out(serve, same, folder, reference):
    rows, ids = reference.model.embed_tokens.weight.detach()[IDS[:9]].numpy(), IDS[:9]
    options = Options(max_tokens=1, hidden_states="all")
    with serve(folder) as service:
        prompts = Prompt("", ids), Prompt("", [0] * 9, embeddings=rows)
        first, second = service.generate(service.models[0], [(p, options) for p in prompts]).wait()
    assert same(first.states, second.states)
    assert close(first.states, reference.model(torch.tensor([ids])).last_hidden_state[0].detach())


def test_adapters_in_one_batch_match_their_merged_weights(serve, same, folder, reference, tmp_path):
    merged, halves, chance = random_model(), {}, torch.Generator().manual_seed(0)
    for name, layer in merged.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear) and "k_proj" not in name:
            down = torch.randn(3, layer.in_features, generator=chance) / 9
            up = torch.randn(layer.out_features, 3, generator=chance) / 9
            halves |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
            layer.weight.data += 2 * up @ down
    halves["lm_head.weight"] = merged.lm_head.weight.data.mul_(-0.5)
    save_file(halves, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": 6, "modules_to_save": ["lm_head"]}
    edit_json(tmp_path / "adapter_config.json", **config)
    ids = IDS[:20]
    with serve(folder) as service:
        (alone,) = score(service, [ids], cache_salt="apart")
        Control(service).load_adapter(service.models[0], "a", str(tmp_path), replacing=False)
        items = [(Prompt("", ids), Options(max_tokens=0, prompt_logprobs=0))] * 2
        base, adapted = service.generate([service.models[0], service.model("a")], items).wait()
    assert same(base.prompt_scores.values, alone.prompt_scores.values)
    assert close(adapted.prompt_scores.values, reference_scores(merged, ids))
    assert not close(adapted.prompt_scores.values, base.prompt_scores.values)
    assert adapted.fingerprint.startswith(f"{base.fingerprint}+")


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_an_update_equals_a_fresh_start(serve, save, folder, dtype):
    newer = save(random_model(seed=5))
    with serve(newer, dtype=dtype) as service:
        (fresh,) = score(service, [IDS[:9]])
    with serve(folder, dtype=dtype) as service:
        (before,) = score(service, [IDS[:9]])
        updater = Control(service).updater(service.models[0])
        updater.from_disk(str(newer), None)
        updater.begin()  # A copy of the served weights, with no part replaced.
        updater.end()
        (after,) = score(service, [IDS[:9]])
    assert bits(after.prompt_scores) == bits(fresh.prompt_scores) != bits(before.prompt_scores)
    assert after.fingerprint == fresh.fingerprint != before.fingerprint


def test_a_rejected_draft_and_a_replay_leave_a_state_as_it_was(serve, same, save):
    folder = save(build("qwen3_5_text", DELTA | SMALLER | ONE_DELTA))
    options = {"max_tokens": 9, "seed": 1, "logit_bias": {7: 50, 9: 50}, "logprobs": 0}
    prompt = [7, 9, 7, 7, 9, 9] * 3
    with serve(folder, num_speculative_tokens=0) as service:
        (plain,) = generate(service, [prompt], **options)
    with serve(folder) as service:
        score(service, [[*prompt, 5]])
        (update,) = generate(service, [prompt], **options)
        counts = service.engine.counts()
    assert counts.drafted_tokens > counts.accepted_drafts
    assert counts.computed_tokens > 2 * len(prompt)
    assert same(update.scores.values, plain.scores.values)


def test_blocks_move_between_engines(serve, same, either_folder):
    folder = either_folder
    options = {"max_tokens": 2, "temperature": 0, "logprobs": 0}
    with serve(folder) as prefill:
        (local,) = generate(prefill, [IDS], **options)
        giver, model = KvTransfer(prefill, 60), prefill.models[0]
        identity = giver.identity(model, IDS, None)
        prefix = giver.export(giver.offer(model, IDS, None), identity)
    with serve(folder) as decode:
        score(decode, [IDS[:40]])
        state = prefix.snapshot or Snapshot(0, b"")
        content = b"".join([*prefix.blocks, state.content])
        KvTransfer(decode, 60).receive(
            decode.models[0], IDS, None, identity, prefix.tokens, content, state.tokens
        )
        (moved,) = generate(decode, [IDS], **options)
    assert (moved.cached_tokens, moved.token_ids) == (70, local.token_ids)
    assert same(moved.scores.values, local.scores.values)
