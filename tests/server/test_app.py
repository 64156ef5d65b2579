import json
import re
import socket
from types import SimpleNamespace

import pytest
from support.checkpoints import random_ids
from support.running import serving
from support.services import stepping

from logprobe.server.app import ROUTES


def test_every_documented_example_works(client):
    paths = client.get("/openapi.json")["paths"]
    for (path, methods), (own, route) in zip(paths.items(), ROUTES.items(), strict=True):
        assert path == own.replace(":path", "")
        ((method, operation),) = methods.items()
        content = operation.get("requestBody", {}).get("content", {}).get("application/json")
        assert operation["summary"]
        if route.admin:  # These would change the server.
            assert not route.body or route.body.parse(content["example"])
            continue
        response = client.http.request(
            method, path.format(model="policy"), json=content and content["example"]
        )
        assert response.status_code == (404 if path == "/tokenizer_info" else 200), path


def test_the_docs_page_loads_nothing_from_outside(client):
    page = client.http.get("/docs").text
    assets = re.findall(r'(?:src|href)="(?!data:)([^"]+)"', page)
    assert len(assets) == 3
    assert "://" not in page
    assert all(client.http.get(asset).status_code == 200 for asset in assets)


@pytest.mark.parametrize(
    "content", [b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 100_000]
)
def test_a_body_that_is_not_a_json_object(client, content):
    response = client.http.post("/v1/completions", content=content)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


def test_an_unknown_field_is_logged_once(client, caplog):
    for _ in range(2):
        client.complete("a", max_tokens=1, **{"novel\nfield": 1, "user": "me"})
    assert [record.getMessage() for record in caplog.records] == [
        "ignoring the unknown field 'novel\\nfield'"
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_work_within_a_step(client, stream):
    body = json.dumps({"prompt": "a", "max_tokens": 900, "ignore_eos": True, "stream": stream})
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    engine = client.service.engine
    with stepping(client.service) as advance:
        with socket.create_connection(("127.0.0.1", client.http.base_url.port)) as connection:
            connection.sendall((head + body).encode())
            advance(3)
            assert client.get("/load") == {"server_load": 1}
        advance.until_a_command_waits()
        advance(1)
        assert (
            engine._loop.call(client.service.load).used_tokens
            == client.get("/load")["server_load"]
            == 0
        )


def test_a_dead_engine_fails_its_requests_and_its_health(folder):
    with serving(folder) as client:
        client.service.engine._scheduler.commit = lambda plan, sampled: 1 / 0
        for _ in range(2):
            assert "the engine died" in client.error("/v1/completions", 500, prompt="a")["message"]
        assert client.http.get("/health").status_code == 503


def test_a_failed_step_ends_its_requests_and_leaves_the_cache_sound(folder):
    body = {
        "prompt": random_ids(40) + random_ids(9, seed=1),
        "echo": True,
        "logprobs": 0,
        "seed": 1,
    }
    with serving(folder) as client:
        expected, queue = (
            client.complete(cache_salt="apart", **body),
            client.service.engine._scheduler.queues[0],
        )
        client.complete(random_ids(50))
        runner, queue.runner = queue.runner, SimpleNamespace(run=lambda step: 1 / 0)
        assert "a step failed" in client.error("/v1/completions", 500, **body)["message"]
        queue.runner = runner
        assert client.complete(**body) == expected
