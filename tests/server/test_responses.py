"""POST /v1/responses, through the openai package."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.tokenizers import EOS

PATH = "/v1/responses"
LOGPROBS = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
PLACE = {
    "type": "object",
    "properties": {"place": {"enum": ["Łódź", "Nile"]}},
    "required": ["place"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "name": "time", "parameters": PLACE, "strict": False}]
CALL = '<tool_call>{"name": "time", "arguments": {"place": "Łódź"}}</tool_call>'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def api(client):
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", max_retries=0) as api:
        yield api


def saying(client, text, *ending):
    script = client.saying(text, *ending)
    return {"max_output_tokens": script.pop("max_tokens"), "extra_body": script}


def without_ids(value):
    if isinstance(value, list):
        return list(map(without_ids, value))
    if not isinstance(value, dict):
        return value
    changing = ("id", "call_id", "created_at", "seed", "input_tokens_details")
    return {key: without_ids(own) for key, own in value.items() if key not in changing}


def both_ways(api, **options):
    """A whole response. Its events must have the client's types, and add up to the same."""
    options = {"model": "policy", "input": "Name a river."} | options
    whole = api.responses.with_raw_response.create(**options).http_response.json()
    events = [e.to_dict() for e in api.responses.create(stream=True, **options)]
    assert [EVENT.validate_python(e).sequence_number for e in events] == list(range(len(events)))
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    assert events[-1]["type"] == f"response.{whole['status']}"
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    for item in done:
        deltas = [e for e in events if e.get("item_id") == item["id"] and "delta" in e]
        part = item["content"][0] if "content" in item else {"text": item["arguments"]}
        assert "".join(event["delta"] for event in deltas) == part["text"]
        assert [entry for e in deltas for entry in e.get("logprobs", ())] == part.get(
            "logprobs", []
        )
    return Response.model_validate(whole)


def test_a_response_has_the_bits_of_a_chat_completion(api, client):
    sampling = {"seed": 3, "ignore_eos": True, "return_token_ids": True, "top_k": 40}
    found = both_ways(
        api, instructions="Be brief.", max_output_tokens=12, extra_body=sampling, **LOGPROBS
    )
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a river."},
    ]
    chat = client.post(
        "/v1/chat/completions",
        messages=messages,
        max_tokens=12,
        logprobs=True,
        top_logprobs=2,
        **sampling,
    )
    choice = chat["choices"][0]
    assert (found.prompt_token_ids, found.token_ids) == (
        chat["prompt_token_ids"],
        choice["token_ids"],
    )
    assert found.logprobs == choice["logprobs"]["content"]
    assert found.output_text == choice["message"]["content"]
    assert (found.status, found.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (found.usage.input_tokens, found.usage.output_tokens) == (
        len(found.prompt_token_ids),
        12,
    )


def test_a_messages_logprobs_are_those_of_its_text(api, client):
    said = f"<think>Hm, 龜.</think>The 🦉 «żółw»{CALL}\n{CALL} So."
    found = both_ways(api, tools=TOOLS, **LOGPROBS, **saying(client, said, EOS))
    reasoning, first, *calls, last = found.output
    assert reasoning.content[0].text == "Hm, 龜."
    assert [(c.name, c.arguments) for c in calls] == [("time", '{"place": "Łódź"}')] * 2
    # The space before the last text is left out of it, but its token holds a letter of it too.
    for message, text in ((first, "The 🦉 «żółw»"), (last, "So.")):
        [part] = message.content
        spelled = bytes(byte for entry in part.logprobs for byte in entry.bytes)
        assert (part.text, spelled.decode().strip()) == (text, text)
    own, start = first.content[0].to_dict()["logprobs"], len(client.ids("<think>Hm, 龜.</think>"))
    assert own == found.logprobs[start : start + len(own)]
    assert len(found.logprobs) == found.usage.output_tokens == len(client.ids(said)) + 1
    assert found.usage.output_tokens_details.reasoning_tokens == len(client.ids("Hm, 龜."))


@pytest.mark.parametrize(
    ("said", "kinds"),
    [
        (f"<think>Hm.</think>\n\n{CALL}", ["reasoning", "function_call"]),
        ("<think>Hm.</think>\n\nNile", ["reasoning", "message"]),
        (" ", ["message"]),
        ("", ["message"]),
    ],
)
def test_white_space_alone_is_no_message_beside_other_items(api, client, said, kinds):
    found = both_ways(api, tools=TOOLS, **saying(client, said, EOS))
    assert [item.type for item in found.output] == kinds
    assert found.output_text == (said.rpartition(">")[2] if "message" in kinds else "")


def test_a_tool_loop_renders_as_the_same_chat_does(api, client):
    script = saying(client, f"<think>Hm.</think>Wait.{CALL}", EOS)
    asked = [{"role": "user", "content": [{"type": "input_text", "text": "When?"}]}]
    first = api.responses.create(model="policy", input=asked, tools=TOOLS, **script)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "9"}
    second = api.responses.create(
        model="policy",
        input=[*asked, *first.output, result],
        tools=TOOLS,
        max_output_tokens=1,
        extra_body={"return_token_ids": True},
    )
    call = {"function": {"name": "time", "arguments": '{"place": "Łódź"}'}}
    messages = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "content": "9"},
    ]
    tools = [
        {"type": "function", "function": {"name": "time", "parameters": PLACE, "strict": False}}
    ]
    assert (
        second.prompt_token_ids
        == client.post("/tokenize", messages=messages, tools=tools)["tokens"]
    )


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "time"}])
def test_a_forced_call(api, choice):
    options = {"tool_choice": choice, "parallel_tool_calls": False, "extra_body": {"seed": 0}}
    [call] = both_ways(api, tools=TOOLS, reasoning={"effort": "none"}, **options).output
    assert (call.name, json.loads(call.arguments)["place"] in ("Łódź", "Nile")) == ("time", True)


def test_structured_output_through_the_clients_helpers(api):
    class Answer(pydantic.BaseModel):
        place: Literal["Łódź", "Nile"]

    options = {"model": "policy", "input": "Where?", "text_format": Answer}
    options |= {"reasoning": {"effort": "none"}, "extra_body": {"seed": 0}}
    with api.responses.stream(**options) as stream:
        streamed = stream.get_final_response().output_parsed
    assert isinstance(streamed, Answer)
    assert api.responses.parse(**options).output_parsed == streamed


def test_a_response_repeats_the_callers_labels(api):
    labels = {"metadata": {"run": "7"}, "user": "grader"}
    found = api.responses.create(model="policy", input="Ice", max_output_tokens=1, **labels)
    assert {name: getattr(found, name) for name in labels} == labels


def test_enable_thinking_reaches_the_template(client):
    body = {"input": "a", "max_output_tokens": 1, "return_token_ids": True}
    ids = client.post(PATH, enable_thinking=True, **body)["prompt_token_ids"]
    assert client.post("/detokenize", tokens=ids)["prompt"].endswith("<think>")


def test_an_unfinished_message_goes_on(client):
    begun = {"role": "assistant", "content": "The", "status": "incomplete"}
    reply = client.post(PATH, input=[begun], max_output_tokens=1, return_token_ids=True)
    assert client.post("/detokenize", tokens=reply["prompt_token_ids"])["text"] == "assistant: The"


def test_events_are_named_and_a_failure_is_one_of_them(api, client):
    body = {"input": "a", "stream": True, "max_output_tokens": 1}
    frame = client.http.post(PATH, json=body).text.split("\n\n")[0]
    assert frame.startswith('event: response.created\ndata: {"type":"response.created"')
    failing = ["support.processors.slow", "support.processors.broken_later"]
    own = {"logits_processors": failing, "ignore_eos": True, "allowed_token_ids": client.ids("a")}
    with pytest.raises(openai.APIError, match="a processor failed"):
        list(api.responses.create(model="policy", input="a", stream=True, extra_body=own))


@pytest.mark.parametrize(
    ("field", "named", "body"),
    [
        ("store", "nothing is stored", {"store": True}),
        ("previous_response_id", "nothing is stored", {"previous_response_id": "resp_1"}),
        ("tools", "web_search", {"tools": [{"type": "web_search"}]}),
        ("tool_choice", "file_search", {"tool_choice": {"type": "file_search"}}),
        ("input", "item_reference", {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        (
            "input",
            "input_image",
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
        ),
        ("input", "call_1", {"input": [{"type": "function_call_output", "call_id": "call_1"}]}),
        ("input", "encrypted", {"input": [{"type": "reasoning", "encrypted_content": "a"}]}),
        ("input", "incomplete", {"input": [{"type": "reasoning", "status": "incomplete"}]}),
        ("add_generation_prompt", "not supported", {"add_generation_prompt": False}),
        ("max_tokens", "not supported", {"reasoning": {"max_tokens": 0}}),
        ("input", "a role", {"input": [{"content": "a"}]}),
        ("input", "empty", {"input": []}),
        ("max_tokens", "not supported", {"max_tokens": 3}),
        ("max_output_tokens", "maximum context length", {"max_output_tokens": 9000}),
        ("text.format", "schema", {"text": {"format": {"type": "json_schema"}}}),
    ],
)
def test_refusals(client, field, named, body):
    error = client.error(PATH, **{"input": "a"} | body)
    assert (error["param"], named in error["message"]) == (field, True)


def test_routes_that_are_not_served_say_why(api, client):
    with pytest.raises(openai.NotFoundError, match="responses are not stored"):
        api.responses.retrieve("resp_1")
    assert "Anthropic" in client.error("/v1/messages", 404)["message"]
