"""Short, seeded runs of the fuzzers. LOGPROBE_FUZZ multiplies their length."""

import importlib.util
import os
import subprocess
import sys

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from support.commands import TOOLS
from support.running import serving

from logprobe.server.app import ROUTES
from logprobe.service.settings import Limits

pytestmark = pytest.mark.slow

LENGTH = int(os.environ.get("LOGPROBE_FUZZ", "1"))
# Their bodies name a hub repository or an address, and a test must not have the server go there.
REACHING_OUT = ("update_weights_from_disk", "load_lora_adapter", "init_weight")


@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="needs atheris")
@pytest.mark.parametrize("target", ["tensors", "gguf", "replies", "stops", "files"])
def test_a_parser_neither_crashes_nor_hangs(target, tmp_path):
    command = [sys.executable, "-m", "support.fuzzing", target, "-seed=1", f"-runs={4000 * LENGTH}"]
    # Through a shell that forks, or libFuzzer would take this process's peak memory for its own.
    command = ["sh", "-c", '"$@"; exit $?', "sh", *command]
    result = subprocess.run(command, env=TOOLS, cwd=tmp_path, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    assert f"Done {4000 * LENGTH} runs" in result.stderr
    assert "cov: " in result.stderr  # Without coverage it drops its seeds, and only tries noise.


@pytest.fixture(scope="module")
def target(folder, judge_folder):
    limits = Limits(max_n=8, max_beam_width=4)
    with serving(folder, judge_folder, limits=limits, trust_request_chat_template=True) as client:
        yield client, schemathesis.openapi.from_dict(client.get("/openapi.json"))


HANDLERS = {
    (route.handler, route.choose): path
    for path, route in ROUTES.items()
    if route.body and path != "/update_weights" and not any(w in path for w in REACHING_OUT)
}


@pytest.mark.parametrize("path", HANDLERS.values())
def test_no_body_that_the_document_suggests_gets_a_5xx(target, path):
    client, document = target
    route, operation = ROUTES[path], document[path]["POST"]

    @settings(
        max_examples=8 * LENGTH, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(
        operation.as_strategy(GenerationMode.POSITIVE)
        | operation.as_strategy(GenerationMode.NEGATIVE)
    )
    def send(case):
        bodies = [case.body]
        if isinstance(case.body, dict):  # One odd field in a sound body gets further than many.
            bodies += [(route.example or {}) | {name: value} for name, value in case.body.items()]
        for body in bodies:
            try:
                request = client.http.build_request("POST", path, json=body)
            except (TypeError, ValueError):
                request = client.http.build_request("POST", path, content=ascii(body))
            response = client.http.send(request)
            assert response.status_code < 500, (body, response.text)
            assert "internal error" not in response.content.decode(errors="replace"), body
            if route.admin:
                client.service.engine._loop.call(
                    lambda: client.service.engine._scheduler.resume(0, "paused")
                )

    send()
    assert client.get("/health")
