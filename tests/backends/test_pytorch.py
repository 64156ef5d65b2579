"""What the contract leaves out: compiling for real cards, choosing a back end, and dying ranks."""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.checkpoints import random_ids, reference_scores
from support.commands import ROOT, TOOLS, launched, printed
from support.devices import GPUS
from support.services import service_for, wait_until

from logprobe.backends import choice
from logprobe.backends.hardware import Hardware
from logprobe.errors import ModelError

pytestmark = pytest.mark.slow

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
# These two have every kernel between them. LOGPROBE_COMPILE=all adds the rest on every card.
MODELS = ["llama-8b", "qwen3.5-35b-a3b"]
FURTHER = ["llama-8b-int8-tp4", "gpt-oss-20b", "gemma-4-31b", "bert-base"]


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("card", SHARED_BYTES)
def test_every_kernel_compiles_and_one_stream_fills_the_card(card):
    # The card with the least shared memory always gets all the models.
    models = MODELS + FURTHER * (card == 89 or os.environ.get("LOGPROBE_COMPILE") == "all")
    command = [sys.executable, "-m", "support.compiling", str(card), *models]
    launches = list(map(json.loads, subprocess.check_output(command, env=TOOLS).splitlines()))
    sources = (ROOT / "src/logprobe/backends/pytorch/triton_kernels").glob("*.py")
    text = "".join(file.read_text() for file in sources)
    # A kernel is a compiled function that no other one calls.
    compiled = re.findall(r"@triton.jit[^@]*?\ndef (\w+)", text)
    kernels = {name for name in compiled if len(re.findall(rf"\b{name}\(", text)) == 1}
    assert {launch["kernel"] for launch in launches} == kernels
    for launch in launches:
        assert launch["shared"] <= SHARED_BYTES[card], launch
        assert launch["mma"] == (launch["dtype"] == "*bf16"), launch
        assert not launch["tf32"]

    large = [
        launch
        for launch in launches
        if launch["model"] == "llama-8b" and launch["kernel"] in ("_multiply", "_attend")
    ]
    prefill, stream = large[:6], large[6:]
    assert {launch["step"] for launch in stream} == {"one stream"}
    assert min(launch["programs"] for launch in stream) >= 128
    # One compiled kernel serves both, so the compiler cannot make them round differently.
    assert [launch["variant"] for launch in stream] == [launch["variant"] for launch in prefill]


def test_two_ranks_serve_over_gloo_and_fail_cleanly_when_one_dies(folder, reference):
    flags, ids = (
        "--port 0 --backend pytorch --device cpu --tp 2 --logprobs-mode raw_logprobs",
        random_ids(50),
    )
    with launched("serve", folder, *flags.split()) as client, ThreadPoolExecutor(1) as pool:
        values = client.complete(ids, echo=True, max_tokens=0, logprobs=0)["logprobs"]
        assert values["token_logprobs"][1:] == pytest.approx(
            reference_scores(reference, ids), abs=1e-3
        )
        assert "not bit-exact" in "".join(client.log)
        assert client.get("/server_info")["tp_size"] == 2

        running = pool.submit(
            client.error, "/v1/completions", 500, prompt="a", max_tokens=1000, ignore_eos=True
        )
        wait_until(lambda: client.get("/load")["server_load"])
        (rank,) = psutil.Process(client.process.pid).children()
        os.kill(rank.pid, signal.SIGKILL)
        assert "rank" in running.result()["message"]
        assert client.http.get("/health").status_code == 503
        assert client.process.wait(30) == 1


@pytest.mark.skipif(GPUS, reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("hardware", "remedy"),
    [
        (Hardware(tensor_parallel_size=2), "add --backend pytorch"),
        (Hardware("cpu", "cuda"), "add --backend pytorch"),
        (Hardware(device="cuda"), "PyTorch finds 0"),
        (Hardware(device="tpu"), "cpu, cuda, cuda:N or mps"),
    ],
)
def test_a_refusal_says_what_to_add(hardware, remedy):
    with pytest.raises(ModelError, match=remedy):
        choice.open_backend(hardware)


@pytest.mark.skipif(GPUS, reason="needs a machine with no GPU")
def test_with_no_gpu_pytorch_runs_on_the_cpu_and_says_so(folder):
    result = printed("score", folder, "--backend", "pytorch", input="Ice is cold", env=TOOLS)
    assert json.loads(result.stdout)["logprob"] < 0
    assert "finds no GPU" in result.stderr


def test_models_that_cannot_share_memory_divide_it(folder, judge_folder):
    backend = choice.open_backend(Hardware("pytorch", "cpu"))
    backend.cache_budget = lambda one_context, step_tokens: 10_000_000
    with service_for(folder, judge_folder, backend=backend, kv_cache_tokens=None) as service:
        taken = [model.capacity // 32 * model.block_bytes for model in service.models]
    assert 9_900_000 < sum(taken) <= 10_000_000


def test_the_gpu_check_runs_with_no_cpp_module_and_no_server(tmp_path):
    absent = ("logprobe.backends.cpu", "logprobe.server")
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    options = {"cwd": ROOT, "env": TOOLS | {"PYTHONPATH": str(tmp_path)}, "text": True}
    tests = [
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "--confcutdir",
        "tests/contract",
        "tests/contract",
        "-k",
    ]
    assert "1 passed" in subprocess.check_output(
        [sys.executable, *tests, "ties_go and triton and not tp2"], **options
    )
    timing = ["benchmarks/gpu.py", "--device", "cpu", "--runs", "1", "tiny"]
    printed = subprocess.check_output([sys.executable, *timing], **options)
    assert [printed.count(each) for each in ("x transformers", "adapter", "trainer")] == [4, 1, 1]
