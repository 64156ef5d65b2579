"""The self-test passes, and each of its checks fails when its own fault is planted."""

import importlib.util
from dataclasses import replace

import pytest
from support.checkpoints import VOCABULARY, random_model
from support.devices import GPUS
from support.families import DECODERS, ENCODERS, build
from support.services import bits, score, service_for

from logprobe.backends.hardware import Hardware
from logprobe.backends.pytorch import head
from logprobe.backends.pytorch.graphs import CudaGraphs
from logprobe.service.settings import ModelSettings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton"),
]
TRITON = Hardware("pytorch", "cuda" if GPUS else "cpu")
GRAPH, BATCH = "a graph equals plain launches", "alone equals batched"
RESCORED, KERNELS = "sampled equals rescored", "the kernels agree with plain PyTorch"
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
SMALL |= {"hidden_size": 32, "intermediate_size": 32}
MIXED = {"layer_types": ["linear_attention"], "linear_num_key_heads": 1, "num_experts": 3}
MIXED |= {"linear_num_value_heads": 1, "linear_value_head_dim": 9}


@pytest.fixture(scope="module")
def small(save):
    return save(random_model(**SMALL))


def started(folder, hardware=TRITON, dtype="auto", **settings):
    """With so short a context that the interpreter is quick."""
    model = ModelSettings(str(folder), dtype=dtype, max_model_len=None if GPUS else 10)
    return service_for(
        model, hardware=hardware, self_test=True, **{"kv_cache_tokens": 1024} | settings
    )


def outcomes(service):
    return {check.name: check.outcome for check in service.models[0].self_test.checks}


def failures(folder):
    with started(folder) as service:
        return {check.name: check.detail for check in service.models[0].self_test.failed}


@pytest.mark.parametrize("case", ["hybrid with experts", "encoder"])
def test_triton_passes_the_self_test(save, case):
    if case == "encoder":
        model = build("bert", ENCODERS["bert"][1] | SMALL, "ForSequenceClassification")
    else:
        model = build("qwen3_next", DECODERS["qwen3_next"][1] | SMALL | MIXED)
    with started(save(model), dtype="bfloat16") as service:
        found = outcomes(service)
    assert found.pop(RESCORED) == ("skipped" if case == "encoder" else "passed")
    assert found == dict.fromkeys((GRAPH, BATCH, KERNELS), "passed")


def plant(monkeypatch, kernel, fault):
    """Makes a kernel call `fault` with its arguments when it is done."""
    from logprobe.backends.pytorch.triton_kernels import TritonKernels

    sound = getattr(TritonKernels, kernel)
    monkeypatch.setattr(TritonKernels, kernel, lambda k, *given: (sound(k, *given), fault(*given)))


def test_triton_fails_with_a_kernel_that_rounds_by_the_batch(small, monkeypatch):
    plant(monkeypatch, "norm", lambda x, out, *_: out.mul_(1 + 1e-6 * (len(x) > 16)))
    assert BATCH in (found := failures(small))
    assert KERNELS not in found


def test_triton_fails_with_a_head_that_rounds_by_the_batch(small, monkeypatch):
    def fault(x, matrix, out, *_):
        out.mul_(1 + 1e-6 * (out.shape[1] == VOCABULARY and len(x) > 10))

    plant(monkeypatch, "matmul", fault)
    assert BATCH in failures(small)


def test_triton_fails_with_a_head_that_scores_samples_otherwise(small, monkeypatch):
    def sample(kernels, logits, rows):
        for row in rows:
            row.spec = row.spec and replace(row.spec, stage="tempered", temperature=1.000001)
        return sound(kernels, logits, rows)

    sound = head.sample
    monkeypatch.setattr(head, "sample", sample)
    assert list(failures(small)) == [RESCORED]


def test_triton_fails_with_a_graph_that_keeps_its_first_inputs(small, monkeypatch, caplog):
    def capture(graphs, batch):
        return sound(graphs, replace(batch, tokens=batch.tokens.clone()))

    sound = CudaGraphs._capture
    monkeypatch.setattr(CudaGraphs, "_capture", capture)
    # The others pass, because the graphs are dropped at once.
    assert list(failures(small)) == [GRAPH]
    assert f"self-test failed: {GRAPH}" in caplog.text
    assert "NOT bit-exact" in caplog.text


def test_triton_fails_with_a_kernel_that_is_wrong_in_every_batch(small, monkeypatch):
    plant(monkeypatch, "attend", lambda projected, angles, cache, sinks, out, *_: out.mul_(1.01))
    found = failures(small)
    assert (list(found), found[KERNELS].split()[0]) == ([KERNELS], "attention")


def test_triton_falls_back_to_plain_launches(small, monkeypatch, caplog):
    def capture(graphs, batch):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    with service_for(small, hardware=TRITON) as service:
        expected = bits(score(service, [[5, 6, 7]])[0].prompt_scores)
    monkeypatch.setattr(CudaGraphs, "_capture", capture)
    with service_for(small, hardware=replace(TRITON, enforce_eager=True)) as service:
        assert bits(score(service, [[5, 6, 7]])[0].prompt_scores) == expected
    assert "a capture failed" not in caplog.text
    with service_for(small, hardware=TRITON) as service:
        assert bits(score(service, [[5, 6, 7]])[0].prompt_scores) == expected
    with started(small) as service:
        assert outcomes(service) == dict.fromkeys((BATCH, RESCORED, KERNELS), "passed") | {
            GRAPH: "skipped"
        }
    assert caplog.text.count("CUDA graphs are off") == 2
