"""Walks each route's table: every field of every upstream is honoured, harmless or refused."""

import re
import tomllib
import typing
from pathlib import Path

import pytest
from support.families import DECODERS, build
from support.running import serving

from logprobe.server.app import ROUTES
from logprobe.server.http.schemas import Body
from logprobe.service.settings import ModelSettings

UPSTREAMS = tomllib.loads(Path(__file__).with_name("upstream_fields.toml").read_text())
PLACES = sorted({place for routes in UPSTREAMS.values() for place in routes})
# What a sound body needs before one of its objects can have a further field.
OBJECTS = {
    "structured_outputs": {"choice": ["a"]},
    "response_format": {"type": "text"},
    "stream_options": {},
    "sampling_params": {},
}
CHANGING = re.compile(r'"(id|request_id|created|created_at|e2e_latency|seed)":[^,}]+')


def body_of(place):
    path, *inner = place.split()
    body = ROUTES[path].body
    for name in inner:
        kinds = typing.get_args(kind := body.model_fields[name].annotation) or [kind]
        body = next(k for k in kinds if isinstance(k, type) and issubclass(k, Body))
    return body


def fields(place, treatment):
    return [name for name, own in body_of(place).table().items() if own == treatment]


def sound_body(place, **added):
    """The route's example, which is made to give the same reply each time, with further fields."""
    path, *inner = place.split()
    body = dict(ROUTES[path].example)
    if "sampling_params" in body:
        body["sampling_params"] = body["sampling_params"] | {"temperature": 0}
    elif "seed" in ROUTES[path].body.model_fields:
        body["temperature"] = 0
    for name in inner:
        added = {name: OBJECTS[name] | body.get(name, {}) | added}
    return path, body | added | ({"stream": True} if "stream_options" in inner else {})


@pytest.fixture(scope="module")
def client(save, folder, judge_folder):
    """A server of its own, because a wrongly accepted body of an admin route would change it."""
    embedder = ModelSettings(str(folder), ("embedder",), runner="pooling")
    with serving(save(build(*DECODERS["mixtral"][:2])), judge_folder, embedder) as client:
        yield client


@pytest.mark.parametrize("upstream", UPSTREAMS)
def test_every_field_of_an_upstream_is_in_its_routes_table(upstream):
    missing = {
        place: set(names.split()) - body_of(place).table().keys()
        for place, names in UPSTREAMS[upstream].items()
    }
    assert {place: names for place, names in missing.items() if names} == {}


def test_every_route_with_a_body_is_listed_or_our_own():
    listed = {body_of(place) for place in PLACES}
    others = {route.paths[0] for route in ROUTES.values() if route.body not in (None, *listed)}
    assert others == {"/v1/ask", "/v1/logprobs", "/abort_requests", "/kv_blocks"}


@pytest.mark.parametrize("place", [place for place in PLACES if fields(place, "refused")])
def test_a_refused_field_is_named_unless_it_asks_for_nothing(client, place):
    neutral = body_of(place).all_unread().neutral
    for name in fields(place, "refused"):
        for value in ("on", [0], *([0] if name in neutral else ())):
            path, sent = sound_body(place, **{name: value})
            assert f"{name}: " in client.error(path, **sent)["message"], name
        for value in (None, *neutral.get(name, (False, 0, [], [None], ""))):
            path, sent = sound_body(place, **{name: value})
            ROUTES[path].body.parse(sent)


@pytest.mark.parametrize("place", [p for p in PLACES if not ROUTES[p.split()[0]].admin])
def test_harmless_fields_change_nothing_and_are_not_logged(client, place, caplog):
    def reply(**added):
        path, sent = sound_body(place, **added)
        client.service.engine.flush_cache()
        response = client.http.post(path, json=sent)
        assert response.status_code == 200, response.text
        if "stream_options" in place:  # A stream is cut wherever its reader happens to be.
            return "".join(re.findall('"text":"(.*?)","logprobs"', response.text))
        return CHANGING.sub("", response.text)

    harmless = set(fields(place, "harmless")) - {"session_id"} | {"novel " + place}
    echoed = {"metadata", "user", "safety_identifier"} if place == "/v1/responses" else set()
    assert reply(**dict.fromkeys(harmless - echoed, "on")) == reply()
    assert caplog.messages == [f"ignoring the unknown field 'novel {place}'"]


def test_the_document_has_the_tables(client):
    operation = client.get("/openapi.json")["paths"]["/v1/completions"]["post"]
    for treatment in ("harmless", "refused"):
        names = operation[f"x-{treatment}-fields"]
        assert names == sorted(fields("/v1/completions", treatment))
        assert f"`{names[0]}`" in operation["description"]


TURNS = [{"role": "user", "content": "Ice"}]
# Some fields count only beside others. Each of these is added to its route's example.
FURTHER = {
    "/v1/completions": [{"max_tokens": 1, "echo": False, "return_routed_experts": True}],
    "/v1/chat/completions": [{"return_routed_experts": True}],
    "/tokenize": [{"prompt": None, "messages": TURNS}],
    "/v1/responses": [{"reasoning": {"effort": "low"}}],
    **{
        path: [{"input": None, "messages": TURNS}, {"encoding_format": "base64"}]
        for path in ("/v1/embeddings", "/pooling", "/classify")
    },
}


@pytest.mark.parametrize("path", [p for p in PLACES if p in ROUTES and not ROUTES[p].admin])
def test_an_honoured_field_is_read(client, path, monkeypatch):
    read, own = set(), ROUTES[path].body

    def spy(body, name):
        read.add(name)
        return Body.__getattribute__(body, name)

    monkeypatch.setattr(own, "__getattribute__", spy, raising=False)
    for added in [{}, *FURTHER.get(path, ())]:
        model = "embedder" if path == "/v1/embeddings" else None
        client.post(path, **sound_body(path, model=model, **added)[1])
    # LMDeploy's do_preprocess can only be true.
    assert own.model_fields.keys() - read - {"do_preprocess"} == set()
