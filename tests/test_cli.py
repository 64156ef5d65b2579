import json
import re
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest
from support.commands import COMMAND, launched, printed
from support.families import DECODERS, build
from support.services import wait_until

pytestmark = pytest.mark.slow


def test_vllms_launch_line(folder):
    flags = """--port 0 --served-model-name a b --dtype bfloat16 --max_model_len 0.5K
        --enable-prefix-caching --enable-force-include-usage --return-tokens-as-token-ids
        --logprobs-mode processed_logprobs --enable-request-id-headers
        --enable-tokenizer-info-endpoint --scheduling-policy priority
        --tool-call-parser llama3_json --reasoning-parser deepseek_r1
        --logits-processor-pattern support"""
    with launched(
        "serve", folder, *flags.split(), "--chat-template", "{{ messages[0].content }}!"
    ) as client:
        assert [(m["id"], m["max_model_len"]) for m in client.get("/v1/models")["data"]] == [
            ("a", 512),
            ("b", 512),
        ]
        first, last = client.events(
            "/v1/completions", prompt="a", max_tokens=1, top_k=1, logprobs=0
        )
        assert first["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 1
        assert first["choices"][0]["logprobs"]["token_logprobs"] == [0.0]
        assert first["choices"][0]["logprobs"]["tokens"][0].startswith("token_id:")
        assert client.post("/tokenize", messages=[{"role": "user", "content": "a"}])[
            "tokens"
        ] == client.ids("a!")
        assert client.get("/tokenizer_info")["eos_token"] == "</s>"
        sent = client.http.post("/v1/completions", json={"prompt": "a", "request_id": "x\r\ny"})
        assert sent.headers["x-request-id"] == "x%0D%0Ay"
        body = client.saying('<think>Hm.</think>{"name": "f", "parameters": {}}')
        body |= {"messages": "a", "tools": [{"function": {"name": "f"}}]}
        message = client.post("/v1/chat/completions", **body)["choices"][0]["message"]
        assert (message["reasoning"], message["tool_calls"][0]["function"]["name"]) == ("Hm.", "f")


def test_lmdeploys_launch_line(folder):
    flags = "--server-port 0 --model-name mine --backend pytorch --logprobs-mode raw_logprobs"
    with launched("serve", "api_server", folder, *flags.split()) as client:
        info = client.get("/server_info")
        assert (info["served_model_name"], info["bit_exact"]) == ("mine", True)


def test_several_models_and_the_best_of_n_example(folder, judge_folder):
    judge = f"{judge_folder},name=judge,dtype=bfloat16,max-model-len=700"
    with launched("serve", folder, judge, "--port", 0) as client:
        infos = [client.get(f"/server_info?model={name}") for name in ("", "judge")]
        assert [(i["dtype"], i["context_length"]) for i in infos] == [
            ("float32", 1024),
            ("bfloat16", 700),
        ]
        example = Path(__file__).parents[1] / "examples" / "best_of_n.py"
        printed = subprocess.check_output(
            [sys.executable, example, "--url", client.url, "-n", "4"], text=True
        )
    rewards = [float(line.split()[0]) for line in printed.strip().split("\n")]
    assert len(rewards) == 4
    assert rewards == sorted(rewards, reverse=True)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["./nowhere"], "neither a folder, nor"),
        (["{folder}", "--dtype", "float8"], "auto, bfloat16 or float32"),
        (["{folder},colour=red"], "unknown setting colour"),
        (["{folder}", "{folder}"], "two models are named"),
        (["{folder}", "--chat-template", "missing.jinja"], "--chat-template"),
        (["{folder}", "--lora-modules", "a={folder}"], "no adapter_config.json"),
        (["{folder}", "--return-sampling-mask"], "processed_logprobs"),
        (["{folder}", "--port", "{busy}"], "cannot listen"),
    ],
)
def test_a_refusal_at_the_start_is_a_message(folder, arguments, named):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        arguments = [each.format(folder=folder, busy=busy.getsockname()[1]) for each in arguments]
        result = subprocess.run(
            [*COMMAND, "serve", "--port", "0", *arguments],
            capture_output=True,
            text=True,
            timeout=60,
        )
    assert result.returncode
    assert named in result.stderr
    assert "Traceback" not in result.stderr


def test_bench_compares_two_servers(client, piece_client, tmp_path):
    result = printed(
        "bench", "--url", client.url, "--url", f"{piece_client.url}/v1", "--runs", 1, "--json"
    )
    rows = json.loads(result.stdout)
    assert [row["workload"] for row in rows[::2]] == ["choice", "perplexity", "rollout", "single"]
    for first, last in zip(rows[::2], rows[1::2], strict=True):
        assert first["ratio_to_last"] == first["runs"][0] / last["runs"][0]
        assert 0 < first["first_token_seconds"]["p50"] <= first["latency_seconds"]["p99"]

    (tmp_path / "own.txt").write_text("Rain fell all night. " * 20)
    own = ["--url", client.url, "--prompts", tmp_path / "own.txt", "--runs", 1]
    assert "tokens/s" in printed("bench", "single", *own).stdout
    assert "too few for these runs" in printed("bench", "choice", *own).stderr


def test_bench_starts_this_logprobe_and_a_release_and_compares_them(folder, tmp_path):
    # Building a real release takes minutes. This one notes its arguments, and passes them on.
    program = f"""import os, sys
open({str(tmp_path / "ran")!r}, "w").write(" ".join(sys.argv[1:]))
os.execv({sys.executable!r}, [{sys.executable!r}, "-m", "logprobe", *sys.argv[1:]])"""
    with zipfile.ZipFile(wheel := tmp_path / "logprobe-0-py3-none-any.whl", "w") as archive:
        archive.writestr("logprobe/__main__.py", program)
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: logprobe\nVersion: 0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"logprobe-0.dist-info/{name}", text)
    own, other = f"{folder} --threads 1", f"{folder} -q w8a8"
    flags = ["--serve", own, "--serve", other, "--release", wheel, "--runs", 1, "--json"]
    rows = json.loads(printed("bench", "single", *flags).stdout)
    assert [row["server"] for row in rows] == [own, other, str(wheel)]
    assert rows[0]["ratio_to_last"] == rows[0]["runs"][0] / rows[2]["runs"][0]
    assert (tmp_path / "ran").read_text().startswith(f"serve {own}")
    for row in rows:
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", int(row["url"].rpartition(":")[2])))

    assert "--release needs --serve" in printed("bench", "--release", wheel).stderr
    assert "Invalid value" in printed("bench", "--serve", f"{folder} --threads 0").stderr


def test_a_terminated_bench_ends_its_servers(folder):
    with subprocess.Popen([*COMMAND, "bench", "--serve", folder, "--runs", "50"]) as bench:
        wait_until(psutil.Process(bench.pid).children)
        server = psutil.Process(bench.pid).children()[0]
        wait_until(server.net_connections)
        bench.terminate()
    if running := server.is_running():
        server.kill()
    assert not running


def test_profile_lists_tasks_and_counts_the_experts_that_a_batch_reads(save):
    folder = save(build(*DECODERS["qwen3_moe"][:2]))
    flags = ["profile", folder, "--tokens", 100, "--batch", 40]
    _, batch, single = (
        next(line for line in phase["lines"] if line["name"] == "experts")
        for phase in json.loads(printed(*flags, "--json").stdout)
    )
    config = json.loads((folder / "config.json").read_text())
    experts = config.get("num_experts") or config["num_local_experts"]
    most = experts / config["num_experts_per_tok"]
    assert single["bytes"] < batch["bytes"] <= most * single["bytes"]
    assert (batch["tasks"][0], single["tasks"][0]) == (40, 1)  # Each row is routed by itself.
    assert re.search(r"^ *experts .* 40, \d+", printed(*flags, "--tasks").stdout, re.MULTILINE)


def test_profile_counts_each_operations_work(folder):
    scoring, _, single = json.loads(
        printed("profile", folder, "--tokens", 100, "--batch", 2, "--json").stdout
    )
    work = {line["name"]: line["operations"] for line in scoring["lines"]}
    assert work["linear 60 to 154"] == 2 * 100 * 2 * 60 * 154
    assert work["attention"] == 2 * 5050 * 4 * 60
    assert (scoring["tokens"], single["tokens"]) == (100, 32)
