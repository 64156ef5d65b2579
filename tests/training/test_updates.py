import copy
import gc
import io
import json
import shutil
import socket
import subprocess
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import safetensors.torch
import torch
from support import broadcaster
from support.checkpoints import edit_json, random_ids, random_model, rewrite
from support.families import DECODERS, build
from support.running import serving
from support.services import stepping, wait_until

from logprobe import TrainerClient
from logprobe.service.control.updates import Staging

IDS = random_ids(300)
UPLOAD = "/update_weights_from_safetensors"


def scored(client, ids=IDS):
    """The values, the cached tokens and the version."""
    reply = client.post("/v1/completions", prompt=ids, echo=True, max_tokens=0, logprobs=0)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["logprobs"]["token_logprobs"], cached, reply["weight_version"]


def fresh(folder, ids=IDS, **settings):
    with serving(folder, **settings) as client:
        return scored(client, ids)[0]


@contextmanager
def broadcasting(client, folder, count=1000):
    """Gives the bodies that announce a folder's tensors, in two parts."""
    file = folder / "model.safetensors"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-P", broadcaster.__file__, file, str(port), str(count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as sender:
        try:
            place = {
                "master_address": "127.0.0.1",
                "master_port": port,
                "rank_offset": 1,
                "world_size": 2,
            }
            assert client.post("/init_weights_update_group", backend="gloo", **place)["success"]
            tensors = sorted(safetensors.torch.load_file(file).items())
            yield [
                {
                    "names": [name for name, _ in part],
                    "dtypes": [str(value.dtype).removeprefix("torch.") for _, value in part],
                    "shapes": [list(value.shape) for _, value in part],
                }
                for part in (tensors[:5], tensors[5:])
            ]
        finally:
            sender.kill()


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "w8a8"])
@pytest.mark.parametrize("way", ["disk", "stream", "broadcast"])
def test_after_an_update_every_value_is_that_of_a_fresh_server(
    folder, newer, newer_folder, way, dtype
):
    with serving(folder, dtype=dtype) as client:
        before = scored(client)
        assert scored(client) == (before[0], 300, "default")
        if way == "disk":
            client.post(
                "/update_weights_from_disk", model_path=str(newer_folder), weight_version="v2"
            )
        elif way == "stream":
            TrainerClient(client.url).push_weights(newer, version="v2")
        else:
            with broadcasting(client, newer_folder) as parts:
                for part in parts:
                    client.post("/update_weights_from_distributed", weight_version="v2", **part)
                client.post("/destroy_weights_update_group")
        assert scored(client) == (fresh(newer_folder, dtype=dtype), 0, "v2")
        assert scored(client)[0] != before[0]


@pytest.mark.parametrize(
    "case",
    ["gpt2", "qwen3_moe", "qwen3_next", "lfm2", "mixtral", "gpt_oss", "gemma4-experts", "gemma4"],
)
def test_a_model_in_memory_may_have_another_layout_than_its_files(save, case):
    model_type, settings, _ = DECODERS[case]
    first, second = (build(model_type, settings | {"seed": seed}) for seed in (0, 1))
    with serving(save(first)) as client:
        scored(client, IDS[:100])  # Its blocks and snapshots must not outlive the weights.
        assert TrainerClient(client.url).push_weights(second) == "1"
        assert scored(client)[0] == fresh(save(second))


def test_a_bad_update_leaves_the_old_weights_whole(
    server, newer, newer_folder, tmp_path, monkeypatch
):
    before, tensors, last = scored(server)[0], newer.state_dict(), "model.norm.weight"
    whole, pickled = safetensors.torch.save(tensors), io.BytesIO()
    torch.save(tensors, pickled)
    files = {
        "ends": whole[:-7],
        "shape": safetensors.torch.save(tensors | {last: torch.ones(61)}),
        "NaN": safetensors.torch.save(tensors | {last: torch.full((60,), torch.nan)}),
        "no tensor": safetensors.torch.save({k: v for k, v in tensors.items() if k != last}),
    }
    damaged = shutil.copytree(newer_folder, tmp_path / "damaged")
    for cause, content in files.items():
        (damaged / "model.safetensors").write_bytes(content)
        assert (
            cause in server.error("/update_weights_from_disk", model_path=str(damaged))["message"]
        )
        assert cause in server.http.post(UPLOAD, content=content).json()["message"]
    (damaged / "model.safetensors").write_bytes(whole)
    edit_json(damaged / "config.json", rms_norm_eps=0.5)
    assert (
        "another configuration"
        in server.error("/update_weights_from_disk", model_path=str(damaged))["message"]
    )
    wrapped = json.dumps({"serialized_named_tensors": b64encode(pickled.getvalue()).decode()})
    for path, content in (
        (UPLOAD, pickled.getvalue()),
        ("/update_weights_from_tensor", pickled.getvalue()),
        ("/update_weights", wrapped),
    ):
        response = server.http.post(path, content=content)
        assert (response.status_code, response.json()["success"]) == (400, False)
        assert UPLOAD in response.json()["message"]
    staged, allocate = [], server.service.backend.allocate
    monkeypatch.setattr(
        server.service.backend, "allocate", lambda *a, **k: staged.append(k) or allocate(*a, **k)
    )
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as dying:
        head = f"POST {UPLOAD} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(whole)}\r\n\r\n"
        dying.sendall(head.encode() + whole[: len(whole) // 2])
        wait_until(lambda: staged)  # The route has begun to take the weights.
    wait_until(lambda: not any(type(each) is Staging for each in gc.get_objects()))
    server.post("/reset_prefix_cache")
    assert scored(server) == (before, 0, "default")


def test_an_update_is_refused_if_a_second_set_does_not_fit(server, newer_folder, monkeypatch):
    monkeypatch.setattr("logprobe.backends.cpu.available_memory", lambda: 1000)
    assert (
        "memory is free"
        in server.error("/update_weights_from_disk", model_path=str(newer_folder))["message"]
    )


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.slow
def test_broadcasts_between_begin_and_end_apply_together_or_not_at_all(server, newer_folder, dies):
    before = scored(server)[0]
    with broadcasting(server, newer_folder, 9 if dies else 1000) as (first, second):
        server.post("/begin_weight_update")
        server.post("/update_weights_from_distributed", **first)
        assert scored(server)[0] == before
        assert server.http.post("/update_weights_from_distributed", json=second).status_code == (
            400 if dies else 200
        )
        assert server.http.post("/end_weight_update").status_code == (400 if dies else 200)
        server.http.post("/destroy_weights_update_group")
    server.post("/reset_prefix_cache")
    assert scored(server) == ((before, 0, "default") if dies else (fresh(newer_folder), 0, "1"))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow
def test_a_broadcast_head_must_equal_the_embeddings_that_it_is_tied_to(save, sign):
    first, second = (random_model(seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    sent = rewrite(
        save(second), lambda t: t | {"lm_head.weight": sign * t["model.embed_tokens.weight"]}
    )
    with serving(save(first)) as client, broadcasting(client, sent) as parts:
        replies = [client.http.post("/update_weights_from_distributed", json=p) for p in parts]
        client.http.post("/destroy_weights_update_group")
        assert ("differ" in replies[0].text) == (sign < 0)
        assert scored(client)[0] == fresh(save(second if sign > 0 else first))


def test_a_rollout_that_spans_an_update_says_which_tokens_are_whose(server, folder, newer_folder):
    prompt, body = (
        IDS[:40],
        {"max_tokens": 30, "ignore_eos": True, "logprobs": 0, "return_token_ids": True},
    )
    with ThreadPoolExecutor(2) as pool:
        with stepping(server.service) as advance:
            sent = pool.submit(server.complete, prompt, echo=True, **body)
            advance(9)
            pausing = pool.submit(server.post, "/pause?mode=keep")
            advance.until_a_command_waits()
        pausing.result()
        server.post("/update_weights_from_disk", model_path=str(newer_folder))
        server.post("/resume")
        choice = sent.result()
    spans = [(span["version"], span["start"], span["end"]) for span in choice["weight_versions"]]
    assert (spans, choice["weight_version"]) == ([("default", 0, 10), ("1", 10, 30)], "1")
    old, new = (fresh(each, prompt + choice["token_ids"]) for each in (folder, newer_folder))
    assert choice["logprobs"]["token_logprobs"] == old[:50] + new[50:]


def test_a_decision_that_spans_an_update_is_refused(server, newer_folder):
    body = {"state": "Ice", "questions": {"cold": {"type": "noul", "instructions": "Is it cold?"}}}
    with ThreadPoolExecutor(2) as pool:
        with stepping(server.service) as advance:
            sent = pool.submit(server.error, "/v1/systemone", 503, **body)
            advance(0)  # The first label goes alone, since it computes the prompt for the other.
            pausing = pool.submit(server.post, "/pause?mode=keep")
            advance.until_a_command_waits()
        pausing.result()
        server.post("/update_weights_from_disk", model_path=str(newer_folder))
        server.post("/resume")
        assert "the weights changed" in sent.result()["message"]


def test_the_gap_to_the_trainer_does_not_grow_with_updates(server, reference):
    client, model, generator = (
        TrainerClient(server.url),
        copy.deepcopy(reference),
        torch.Generator().manual_seed(0),
    )
    for step in range(31):
        [[sample]] = client.sample([IDS[:8]], max_tokens=64, temperature=0.8, seed=step)
        ids = IDS[:8] + sample.token_ids
        assert (client.score([ids], temperature=0.8)[0].logprobs[7:] == sample.logprobs).all()
        own = (model(torch.tensor([ids])).logits[0, 7:-1] / 0.8).log_softmax(-1).detach()
        assert abs(own[range(len(own)), ids[8:]].numpy() - sample.logprobs).mean() < 1e-4
        for parameter in model.parameters():
            parameter.data += 0.01 * torch.randn(parameter.shape, generator=generator)
        client.push_weights(model)


def test_control_routes_default_to_the_only_generative_model(folder, judge_folder, judge):
    with serving(judge_folder, folder) as client:
        client.post("/update_weight_version", new_version="mine")
        TrainerClient(client.url, model=str(judge_folder)).push_weights(judge, version="judged")
        assert client.get("/get_weight_version") == {"weight_version": "mine"}
        assert client.post("/v1/reward", messages=[5, 6])["weight_version"] == "judged"


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({"loopback": False}, {}, 403),
        ({"admin_key": "k"}, {"Authorization": "Bearer other"}, 403),
        ({"admin_key": "k", "loopback": False}, {"Authorization": "Bearer k"}, 200),
        ({}, {"Origin": "http://elsewhere.example"}, 403),
    ],
)
def test_routes_that_change_the_server_are_guarded(folder, settings, headers, status):
    with serving(folder, server=settings) as client:
        for path in ("/resume", "/flush_cache", "/abort_request", *[UPLOAD] * (status == 403)):
            assert client.http.post(path, headers=headers).status_code == status
        assert client.complete("a")["finish_reason"]


def test_an_update_that_was_overtaken_does_not_undo_the_newer_one(server, newer_folder):
    server.post("/begin_weight_update")
    server.post("/update_weights_from_disk", model_path=str(newer_folder))
    assert "overtaken" in server.error("/end_weight_update")["message"]
    assert scored(server)[0] == fresh(newer_folder)
