import ssl

import httpx
import pytest
import trustme
from support.checkpoints import random_ids
from support.commands import TOOLS, launched, printed
from support.running import serving

from logprobe import TrainerClient
from logprobe.server.app import create_app
from logprobe.server.http.context import ServerState
from logprobe.server.settings import ServerSettings

OPEN = {"/health", "/health_generate", "/ready", "/ping", "/", "/docs", "/openapi.json"}


def bearing(key):
    return {"Authorization": f"Bearer {key}"}


def test_every_route_of_the_app_needs_the_key(folder):
    with serving(folder, server={"api_keys": ["one", "two"], "admin_key": "root"}) as client:
        routes = create_app(ServerState.around(client.service, ServerSettings()))._app._app.routes
        assert len(routes) > 70
        for route in routes:
            is_open = route.path in OPEN or route.path.startswith("/static/")
            for method in route.methods:
                for headers in ({}, bearing("on"), {"Authorization": "one"}):
                    status = client.http.request(method, route.path, headers=headers).status_code
                    assert status == (200 if is_open else 401), (method, route.path)
        for path in ("/nowhere", "/health/", "/static/%2e%2e/v1/models"):
            assert client.http.get(path).headers["www-authenticate"] == "Bearer"
        for key, admin in (("one", 403), ("two", 403), ("root", 200)):
            assert client.http.get("/v1/models", headers=bearing(key)).status_code == 200
            assert client.http.post("/flush_cache", headers=bearing(key)).status_code == admin
        with pytest.raises(RuntimeError, match="401"):  # Also if the body is far from sent.
            TrainerClient(client.url).score([[5] * 5_000_000])
        assert len(TrainerClient(client.url, api_key="two").score([[5, 6]])[0].logprobs) == 1


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        *(
            ({}, {"Host": host}, 200)
            for host in ("localhost:1", "0.0.0.0:1", "[::1]:1", "127.0.0.9")
        ),
        *(
            ({}, {"Host": host}, 403)
            for host in ("a.example", "localhost.a.example", "[", "10.0.0.1")
        ),
        ({"allowed_hosts": ["a.example"]}, {"Host": "A.example:443"}, 200),
        ({"loopback": False}, {"Host": "a.example"}, 200),
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({}, {"Sec-Fetch-Site": "cross-site"}, 403),
        ({"loopback": False}, {"Origin": "https://a.example"}, 403),
        ({"allowed_origins": ["https://a.example"]}, {"Origin": "https://b.example"}, 403),
        ({"allowed_origins": ["https://a.example"]}, {"Origin": "https://a.example"}, 200),
    ],
)
def test_hosts_and_origins(folder, settings, headers, status):
    with serving(folder, server=settings) as client:
        response = client.http.post("/tokenize", json={"prompt": "a"}, headers=headers)
    assert response.status_code == status
    assert status == 200 or "--allowed-" in response.text


def test_the_flags_for_keys_origins_and_tls(folder, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "a.pem"
    )
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    flags = ["--ssl-certfile", tmp_path / "a.pem", "--ssl-ca-certs", tmp_path / "ca.pem"]
    flags += ["--api-key", "one", "two", "--allowed-origins", '["https://a.example"]']
    with launched("serve", folder, "--port", 0, *flags) as client:
        url, context = (
            f"{client.url}/v1/models",
            ssl.create_default_context(cafile=tmp_path / "ca.pem"),
        )
        with pytest.raises(httpx.TransportError):
            httpx.get(url, verify=context, trust_env=False)
        context.load_cert_chain(tmp_path / "a.pem")
        with httpx.Client(
            verify=context, trust_env=False, headers={"Origin": "https://a.example"}
        ) as http:
            assert http.options(url, headers={"Access-Control-Request-Method": "GET"}).is_success
            assert http.get(url).status_code == 401
            reply = http.get(url, headers=bearing("two")).raise_for_status()
        assert reply.headers["access-control-allow-origin"] == "https://a.example"


IDS = random_ids(70, seed=77)
TURNS = [{"role": "user", "content": "Rain fell all night on the river."}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": IDS, "max_tokens": 1}),
        ("/v1/completions", {"prompt": IDS, "max_tokens": 1, "n": 2, "use_beam_search": True}),
        ("/v1/chat/completions", {"messages": TURNS, "max_tokens": 1}),
        ("/inference/v1/generate", {"token_ids": IDS, "sampling_params": {"max_tokens": 1}}),
        ("/v1/responses", {"input": "Ice", "max_output_tokens": 1}),
        ("/generative_scoring", {"query": "Ice", "items": [" is"], "label_token_ids": [5]}),
        ("/sglang/generate", {"input_ids": IDS, "sampling_params": {"max_new_tokens": 1}}),
        ("/lmdeploy/generate", {"input_ids": IDS, "max_tokens": 1}),
        ("/v1/logprobs", {"input_ids": [IDS]}),
        ("/v1/score", {"query": IDS, "items": [[5]], "label_token_ids": [5]}),
        ("/v1/reward", {"messages": TURNS}),
        ("/classify", {"input": IDS}),
        ("/pooling", {"input": IDS}),
        ("/encode", {"input_ids": IDS}),
        ("/score", {"text_1": "Ice", "text_2": "cold"}),
        ("/rerank", {"query": "Ice", "documents": ["cold"]}),
    ],
)
def test_a_salt_separates_tenants_on_every_route(client, path, body):
    client.service.engine.flush_cache()
    counts, computed = client.service.engine.counts, []
    for salt in ("a", "b", None, "a"):
        before = counts().computed_tokens
        client.http.post(path, json=body | {"cache_salt": salt}).raise_for_status()
        computed.append(counts().computed_tokens - before)
    assert computed[0] == computed[1] == computed[2] > computed[3] == 0


def test_an_empty_key_in_the_environment_does_not_open_the_server(folder):
    result = printed("serve", folder, "--port", 0, env=TOOLS | {"LOGPROBE_API_KEY": ""})
    assert (result.returncode, "must not be empty" in result.stderr) == (2, True)
