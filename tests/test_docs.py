"""The examples in the README and the manual, on the real models that they name."""

import math
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.checkpoints import edit_json
from support.commands import ROOT, TOOLS, free_port, launched
from support.trained import RANKER, SMOL

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"(<!-- Not run.*-->\n)?```(sh|python)\n((?s:.*?))```")
EXAMPLES = {
    f"{page.stem}-{number}": (language, code)
    for page in PAGES
    for number, (exempt, language, code) in enumerate(BLOCK.findall(page.read_text()))
    if not exempt
}
PORTS = re.compile(r"\b(8000|8001|8002|8100|23333|29000|30000)\b")
# A server goes to the background once it listens, on a free port unless it names one.
SHELL = """set -eo pipefail
curl() { command curl --fail --silent --show-error "$@"; }
logprobe() {
  [ "$1" = serve ] || { command logprobe "$@"; return; }
  [[ "$*" = *--port* ]] || set -- "$@" --port $([ "$2" = api_server ] && echo 23333 || echo 8000)
  log=$(mktemp -p .); command logprobe "$@" 2>"$log" &
  until grep -q "serving on" "$log"; do kill -0 $! || { cat "$log"; exit 1; }; sleep 0.1; done
}
"""


SCORE = """curl http://127.0.0.1:8000/v1/completions \\
  -d '{"model": "%s", "prompt": "Ice is cold", "echo": true, "max_tokens": 0, "logprobs": 0}'
"""
MODELS = "curl http://127.0.0.1:8000/v1/models\n"
# For each example: what is run after it, and patterns for what the two must print. The names in
# angle brackets stand for the numbers in `figures`.
OUTPUTS = {
    "README-1": ("", [r"\|words *\|.*\|perplexity *\|.*\| *<perplexity>"]),
    "README-2": ("", [r"^<cold>\n Canberra\n$"]),
    "README-3": ("", ['"logprob": <whole>,', r'"token_logprobs":\[null,<is>,<cold>\]']),
    "comparing-0": ("cat report.html", [r'"documents": 3, .*"kl": 0\.00\d', "<svg.*</mark>"]),
    "comparing-1": ("", [r"^0\.0\d+ .*\n\[0\.0"]),
    "conversations-0": ("", [r'"turn_token_counts": \[4, 4\]}\n.*"token_count": 9,']),
    "conversations-1": ("", [r'"chosen_logprob": -\d\.\d+, "rejected_logprob": -\d\d\.']),
    "conversations-2": ("", [r" \['56<\|im_end\|>\\n'\]\nTrue\n$"]),
    "corpora-0": ("cat summary.json", [r'^{"file": "ferry.txt", "lo', r'"bits_per_byte": 1\.\d']),
    "distillation-0": (
        "print(float(own.exp().max()) <= 1, len(own) > 4)",
        [r"^True\nTrue True\n$"],
    ),
    "dpo-0": ("", [r"^0\.0 0\.0 0\.6931\n$"]),
    "grpo-0": ("", [r"\n0\.0\n$"]),
    "tools-0": ("", [r"^2 True\n2 True\n$"]),
    "judging-0": ("cat judged.csv summary.json", [",label_mass,correct", r'"accuracy": 1.0']),
    "judging-1": ("", [r"^Yes \[0\.[5-9].*\] 0\.[3-9]"]),
    "words-0": ("cat surprisal.csv", [r"surprisal,token_count\n1,The,310,\d", r"fell.,655,1\d\."]),
    "words-1": ("", [r"^The \d.*\nhorse (?s:.*)\nfell. 1\d\."]),
    "files-0": ("cat scores.csv", [r'"response": ".*"reward": -?\d.*\nid,', r'"\[<cold>, -\d']),
    "gpu-0": (SCORE % "", [r'"token_logprobs":\[null,<near_is>']),
    "lmdeploy-0": ("", [r'"output_token_logprobs":\[(\[-[\d.e-]+,\d+\],?){1,4}\]']),
    "openai-0": ("", [r'"token_logprobs":\[null,<is>,<cold>\]']),
    "openai-1": ("", [r'"text":"The river that flows".*"logprob":-1\.0\d+,']),
    "decisions-0": ("", [r'"noul":0\.\d+,.*"probabilities":{"billing":0\.\d+,"repairs":0\.']),
    "openai-2": ("", [r"\|words *\|.*\|perplexity *\|.*\| *<perplexity>"]),
    "performance-0": ("", [r"(?s)single.*\d"]),
    "python-0": (
        "",
        [r"^\[' is', ' cold'\] \[", r"\n four \[0\.[5-9]", r"\[ *\d\.\d+ +-\d+\.\d+ *\]\n$"],
    ),
    "python-1": ("", [r"^' unable to dock' ' un'\nTrue\n$"]),
    "python-2": ("", [r"^<cold>\n$"]),
    "rewards-0": ("", [r'"score":\[<reward>\]']),
    "scaling-0": ("cat scores.jsonl", [r'"Ice is cold", "logprob": <whole>,.*\n.*"Tea is hot"']),
    "scaling-2": ("", [r'"prompt_tokens":2,"completion_tokens":[1-4],']),
    "scaling-3": (SCORE.replace("8000", "8002") % "", ["<cold>"]),
    "serving-0": (SCORE % "", ["<cold>"]),
    "serving-1": (MODELS + SCORE % "policy", ['"id":"judge".*"max_model_len":256', "<cold>"]),
    "sglang-0": ("", [r'"input_token_logprobs":\[\[null,\d+,null\],\[<is>,']),
    "training-0": (
        "print(len(rewards), teacher[0].logprobs[0].item(), group[0].weight_versions[0][0])",
        [r"^8 <is> step-0\n$"],
    ),
    "training-1": (MODELS + SCORE % "tutor", ['"id":"critic"', r"default\+tutor", "^(?!.*<cold>)"]),
}


@pytest.fixture(scope="module")
def server():
    with launched("serve", SMOL, RANKER, "--port", 0) as client:
        yield client


@pytest.fixture(scope="module")
def figures(server):
    """What every interface must give for the examples' inputs."""
    reply = server.complete("Ice is cold", echo=True, max_tokens=0, logprobs=0)
    _, verb, cold = reply["logprobs"]["token_logprobs"]
    turns = [{"role": "user", "content": "7 x 8?"}, {"role": "assistant", "content": "56"}]
    return {
        "is": verb,
        "cold": cold,
        "whole": verb + cold,
        "near_is": int(verb),  # PyTorch's plain operations have bits of their own.
        "perplexity": f"{math.exp(-cold):.4f}",
        "reward": server.post("/v1/reward", messages=turns)["data"][0]["score"][0],
    }


@pytest.fixture
def desk(tmp_path):
    """What a reader brings: two adapters, and a task that needs no hub."""
    for name in ("tutor", "critic"):
        (adapter := tmp_path / "adapters" / name).mkdir(parents=True)
        edit_json(adapter / "adapter_config.json", peft_type="LORA")
        shapes = {"A": (1, 576), "B": (576, 1)}
        tensors = {
            f"layers.0.self_attn.q_proj.lora_{h}.weight": np.ones(s) for h, s in shapes.items()
        }
        save_file(tensors, adapter / "adapter_model.safetensors")
    edit_json(tmp_path / "words.json", context="Ice is", word=" cold")
    rows = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": "words.json"},
        "test_split": "train",
    }
    texts = {
        "doc_to_text": "context",
        "doc_to_target": "word",
        "target_delimiter": "",
        "metric_list": [{"metric": "perplexity"}],
    }
    edit_json(tmp_path / "task.yaml", task="words", output_type="loglikelihood", **rows, **texts)
    return tmp_path


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_an_example_prints_the_right_result(name, desk, server, figures):
    (language, code), (afterwards, patterns) = EXAMPLES[name], OUTPUTS[name]
    code, shared_port = code + afterwards, server.http.base_url.port
    ports = {} if "logprobe serve" in code else {"8000": shared_port, "8100": shared_port}
    code = re.sub(r"(logprobe serve .*) &$", r"\1", code, flags=re.M).replace(
        "lambada_openai", "task.yaml"
    )
    code = PORTS.sub(
        lambda m: str(ports.setdefault(m[0], free_port())), SHELL * (language == "sh") + code
    )
    command = ["bash" if language == "sh" else sys.executable, "-c", code]
    output = desk / "printed"  # Not a pipe, which a server in the background would keep open.
    with (
        output.open("w") as file,
        subprocess.Popen(
            command, cwd=desk, env=TOOLS, stdout=file, start_new_session=True
        ) as process,
    ):
        try:
            assert process.wait(200) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    for pattern in patterns:
        filled = re.sub(r"<(\w+)>", lambda m: re.escape(str(figures[m[1]])), pattern)
        assert re.search(filled, output.read_text())


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_files_that_a_guide_names_exist(page):
    tops = [ROOT / top for top in ("src", "csrc", "tests")]
    files = [f"{path}/" for top in tops for path in (top, *top.rglob("*"))]
    named = re.findall(r"`([\w/]+(?:/|\.py|\.h|\.cpp|\.txt))`", (ROOT / page).read_text())
    assert len(named) > 20
    assert [n for n in named if not any(f.endswith(f"/{n.rstrip('/')}/") for f in files)] == []
