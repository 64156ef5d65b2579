"""`logprobe check`, and what a server makes of its self-test."""

import json

import pytest
from support.checkpoints import random_model
from support.families import DECODERS, build
from support.running import serving
from support.services import bits, score, service_for
from typer.testing import CliRunner

from logprobe.backends.cpu import CpuBackend
from logprobe.backends.hardware import Hardware
from logprobe.backends.pytorch import plain
from logprobe.backends.pytorch.backend import room_on_card
from logprobe.cli import app


def check(*arguments):
    result = CliRunner().invoke(app, ["check", *map(str, arguments)])
    return result.exit_code, result.stdout


@pytest.fixture(autouse=True)
def _plain_kernels(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_native_back_end_passes(save, dtype):
    status, text = check(save(build(*DECODERS["qwen3_next"][:2])), "--dtype", dtype, "--json")
    report = json.loads(text)
    assert [each["outcome"] for each in report["checks"]] == ["skipped", *["passed"] * 3]
    assert (status, dtype in report["model"]) == (0, True)


def test_a_report_names_the_check_that_failed(folder, monkeypatch):
    monkeypatch.setattr(plain, "rotated", lambda x, angles: x)
    status, text = check(folder)
    assert "\nfailed   the kernels agree with plain PyTorch: the median error" in text
    assert (status, "1 of 4 failed" in text, "fingerprint: fp_" in text) == (1, True, True)


def test_two_ranks_compare_their_kernels(folder):
    _, text = check(folder, "--backend", "pytorch", "--device", "cpu", "--tp", 2)
    assert "which is not bit-exact" in text
    assert "there are no graphs: they are not used with --tp" in text
    assert "passed   the kernels agree with plain PyTorch: norms 0.0e+00" in text


@pytest.mark.parametrize("tokens", [32, 64, 16384])
def test_the_self_test_fits_any_cache_and_leaves_no_trace(folder, service, tokens):
    with service_for(folder, self_test=True, kv_cache_tokens=tokens) as tested:
        outcomes = [each.outcome for each in tested.models[0].self_test.checks]
        assert outcomes == ["skipped", "passed", "passed", "skipped"]
        assert tested.engine.counts().computed_tokens == 0
        found, expected = (score(own, [[5, 6, 7]])[0].prompt_scores for own in (tested, service))
    assert bits(found) == bits(expected)


def test_a_server_that_fails_does_not_claim_to_be_exact(folder, save):
    broken = random_model()
    broken.model.norm.weight.data *= 3e38
    for own, sound in ((folder, True), (save(broken), False)):
        with serving(own, self_test=True) as client:
            info = client.get("/server_info")
            assert client.get("/model_info")["self_test"] == info["self_test"]
        failed = [
            each["name"] for each in info["self_test"]["checks"] if each["outcome"] == "failed"
        ]
        assert info["bit_exact"] == sound == ("NaN" not in info["self_test"]["checks"][1]["detail"])
        assert failed == ([] if sound else ["alone equals batched", "sampled equals rescored"])


def test_a_gpu_tests_itself_and_warns_of_float32(folder, monkeypatch, caplog):
    with service_for(folder, self_test=None) as service:
        assert service.models[0].self_test is None
    monkeypatch.setattr(CpuBackend, "has_tensor_cores", True)
    for dtype in ("float32", "bfloat16", "auto"):
        with service_for(folder, dtype=dtype, self_test=None, hardware=Hardware("cpu")) as service:
            assert not service.models[0].self_test.failed
        assert ("--dtype bfloat16" in caplog.text) == (dtype == "auto")


@pytest.mark.parametrize(
    ("others", "utilization", "taken"),
    [(0, 0.9, 90), (50, 0.9, 40), (45, 0.45, 45), (50, 1.0, 50)],
)
def test_a_shared_card_is_not_filled(others, utilization, taken):
    assert 16 + room_on_card(100, 100 - others - 16, 16, utilization) == taken
