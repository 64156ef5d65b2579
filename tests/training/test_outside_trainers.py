"""The clients that TRL, prime-rl and slime have for vLLM and SGLang."""

from types import SimpleNamespace

import pytest
from accelerate import Accelerator
from support.checkpoints import random_ids
from support.running import serving
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.vllm_client import VLLMClient
from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer, select_adapter_sync

IDS = random_ids(40)


def values(client, **body):
    found = client.complete(IDS, echo=True, max_tokens=0, logprobs=0, **body)
    return found["logprobs"]["token_logprobs"]


def test_trls_own_client_syncs_an_adapter_alone(server, reference, adapt, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    theirs, accelerator = AsyncVLLMClient(server.url, timeout=30), Accelerator(cpu=True)
    theirs.wait_for_server_ready()
    # Its sync needs these of a trainer, whose own start would launch rollout workers.
    trainer = SimpleNamespace(
        vllm_client=theirs,
        accelerator=accelerator,
        args=SimpleNamespace(max_staleness=0),
        model_version=0,
        rollout_worker=None,
        _lora_dir=str(tmp_path),
        _lora_name="policy",
        _adapter_name="default",
    )
    seen = [values(server)]
    for step in (1, 2):
        trainer.model, saved = adapt(reference, seed=step)
        assert select_adapter_sync(theirs.get_server_info(), trainer.model, trainer.args)
        AsyncGRPOTrainer._sync_weight_lora(trainer, 0.0)
        server.post(
            "/load_lora_adapter", lora_name="saved", lora_path=str(saved), load_inplace=True
        )
        assert values(server, model=f"policy-v{step}") == values(server, model="saved") not in seen
        seen.append(values(server, model="saved"))
    assert list(server.service.adapters) == ["saved", "policy-v2"]


def test_trls_own_client_gets_sampling_masks(folder, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("trl.generation.vllm_client.is_vllm_available", lambda *_, **__: True)
    settings = {"logprobs_mode": "processed_logprobs", "server": {"return_sampling_mask": True}}
    with serving(folder, **settings) as client:
        theirs = VLLMClient(client.url, connection_timeout=5)
        found = theirs.generate([IDS], n=2, top_k=3, max_tokens=4, return_sampling_mask=True)
        theirs.session.close()
    for ids, masks in zip(found["completion_ids"], found["sampling_mask"], strict=True):
        assert all(token in mask and len(mask) == 3 for token, mask in zip(ids, masks, strict=True))


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "systemone"])
def test_sglangs_ways_to_name_an_adapter(server, reference, adapt, route):
    server.post("/load_lora_adapter", lora_name="tutor", lora_path=str(adapt(reference)[1]))
    base = server.service.models[0].name
    messages = [{"role": "user", "content": "Ice"}]
    body = {
        "completions": {"prompt": "Ice", "max_tokens": 1, "seed": 0, "logprobs": 0},
        "chat/completions": {"messages": messages, "max_tokens": 1, "seed": 0, "logprobs": True},
        "responses": {"input": "Ice", "max_output_tokens": 1, "seed": 0, "top_logprobs": 1},
        "systemone": {
            "state": "Ice",
            "questions": {"a": {"type": "noul", "instructions": "Cold?"}},
        },
    }[route]

    def answer(**named):
        reply = server.post(f"/v1/{route}", **body, **named)
        return reply.get("answers") or reply.get("choices", [reply])[0]["logprobs"]

    expected = answer(model="tutor")
    assert answer(model=f"{base}:tutor") == answer(model="default:tutor") == expected != answer()
    assert answer(lora_path="tutor") == answer(model=base, lora_path="tutor") == expected
    assert server.error(f"/v1/{route}", 404, model="other:tutor", **body)["param"] == "model"
    server.post("/load_lora_adapter", lora_name="rival", lora_path=str(adapt(reference, 2)[1]))
    error = server.error(f"/v1/{route}", model="rival", lora_path="tutor", **body)
    assert error["param"] == "lora_path"


def test_prime_rl_updates_from_a_folder(server, newer_folder):
    before = values(server)
    server.http.post("/pause?mode=keep&clear_cache=false").raise_for_status()
    server.post("/update_weights", weight_dir=str(newer_folder))
    server.post("/resume")
    with serving(newer_folder) as fresh:
        assert values(server) == values(fresh) != before
    assert "Pickles" in server.error("/update_weights", update_info={"names": []})["message"]


def test_prime_rl_loads_one_name_at_every_step(server, folder, reference, adapt):
    first, second = ({"lora_name": "a", "lora_path": str(adapt(reference, s)[1])} for s in (1, 2))
    server.post("/load_lora_adapter", **second)
    assert "--lora-load-inplace" in server.error("/load_lora_adapter", **first)["message"]
    with serving(folder, server={"replace_adapters": True}) as client:
        for step in (first, second):
            client.post("/load_lora_adapter", **step)
        assert values(client, model="a") == values(server, model="a")


def test_slime_is_told_the_ranks_that_join_its_group(server):
    assert server.get("/server_info")["num_gpus"] == server.get("/get_world_size")["world_size"]
