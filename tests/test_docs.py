"""The examples in the README and the manual, on the real models that they name."""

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

PAGES = [ROOT / "README.md", ROOT / "SECURITY.md", *sorted((ROOT / "docs").glob("*.md"))]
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


@pytest.fixture(scope="module")
def shared_port():
    models = "HuggingFaceTB/SmolLM2-135M-Instruct", "cross-encoder/ms-marco-MiniLM-L6-v2"
    with launched("serve", *models, "--port", 0) as client:
        yield client.http.base_url.port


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
    texts = {"doc_to_text": "context", "doc_to_target": "word", "metric_list": [{"metric": "acc"}]}
    edit_json(tmp_path / "task.yaml", task="words", output_type="loglikelihood", **rows, **texts)
    return tmp_path


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, desk, shared_port):
    language, code = EXAMPLES[name]
    ports = {} if "logprobe serve" in code else {"8000": shared_port, "8100": shared_port}
    code = re.sub(r"(logprobe serve .*) &$", r"\1", code, flags=re.M).replace(
        "lambada_openai", "task.yaml"
    )
    code = PORTS.sub(
        lambda m: str(ports.setdefault(m[0], free_port())), SHELL * (language == "sh") + code
    )
    command = ["bash" if language == "sh" else sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=desk, env=TOOLS, start_new_session=True) as process:
        try:
            assert process.wait(200) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)
