import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.running import serving
from support.tokenizers import BOS, EOS
from transformers import AutoTokenizer

PATH = "/v1/chat/completions"
ASKED = [{"role": "user", "content": "Name a river."}]
PLACE = {
    "type": "object",
    "properties": {"place": {"$ref": "#/$defs/place"}},
    "required": ["place"],
    "additionalProperties": False,
    "$defs": {"place": {"enum": ["Łódź", "Nile"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PLACE}}
    for name in ("weather", "time")
]


@pytest.fixture
def api(client):
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none") as api:
        yield api


def both_ways(api, **options):
    """The message of a whole reply, which the client's own fold of the stream must equal."""

    def essence(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        return (
            choice.message.content or "",
            getattr(choice.message, "reasoning", None),
            calls,
            choice.finish_reason,
        )

    options = {"model": "policy", "messages": ASKED, "seed": 0} | options
    whole = essence(api.chat.completions.create(**options).choices[0])
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in api.chat.completions.create(stream=True, **options):
        state.handle_chunk(chunk)
    assert essence(state.current_completion_snapshot.choices[0]) == whole
    return whole


def test_top_logprobs_has_exactly_k_entries_best_first(api):
    def tops(k):
        options = {"max_tokens": 8, "seed": 1, "extra_body": {"ignore_eos": True, "top_k": 2}}
        reply = api.chat.completions.create(
            model="policy", messages=ASKED, logprobs=True, top_logprobs=k, **options
        )
        return [
            [top.logprob for top in entry.top_logprobs]
            for entry in reply.choices[0].logprobs.content
        ]

    with ThreadPoolExecutor(4) as pool:
        *shorter, longest = pool.map(tops, [None, 1, 5, 20])
    assert [len(row) for row in longest] == [20] * 8
    assert all(row == sorted(row, reverse=True) for row in longest)
    assert shorter == [[row[:k] for row in longest] for k in (0, 1, 5)]


def test_bytes_are_the_tokens_own(either_client):
    found = either_client.chat("a", logprobs=True, **either_client.saying("🦉"))
    entries = [entry["bytes"] for entry in found["logprobs"]["content"] if entry["bytes"] != [32]]
    assert len(entries) > 1
    assert [byte for entry in entries for byte in entry] == [240, 159, 166, 137]
    assert found["message"]["content"].strip() == "🦉"


def test_ids_are_those_of_apply_chat_template_with_one_bos(client, folder):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "time", "arguments": {"place": "Nile"}},
    }
    turns = [
        *ASKED,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "9"},
    ]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        turns, tools=TOOLS, add_generation_prompt=True, return_dict=False
    )
    call["function"]["arguments"], turns[1]["content"] = '{"place": "Nile"}', None
    turns[0] = {"role": "user", "content": [{"type": "text", "text": "Name a river."}]}
    assert expected.count(BOS) == 1
    for special in (None, True):
        body = {"messages": turns, "tools": TOOLS, "add_special_tokens": special}
        assert (
            client.post(PATH, max_tokens=1, return_token_ids=True, **body)["prompt_token_ids"]
            == expected
        )
        assert client.post("/tokenize", **body)["tokens"] == expected
    closed = client.post("/tokenize", messages=ASKED, add_generation_prompt=False)["tokens"]
    assert client.post("/v1/reward", messages=ASKED)["usage"]["prompt_tokens"] == len(closed)


def test_continuing_the_final_message(client):
    turns = [*ASKED, {"role": "assistant", "content": "The "}]
    reply = client.post(
        PATH,
        messages=turns,
        continue_final_message=True,
        echo=True,
        return_prompt_text=True,
        **client.saying("river"),
    )
    assert reply["prompt_text"].endswith("assistant: The ")
    assert reply["choices"][0]["message"]["content"] == "The river"
    assert (
        client.error(PATH, messages=turns, continue_final_message=True, add_generation_prompt=True)[
            "param"
        ]
        == "continue_final_message"
    )


def test_what_lmdeploys_client_sends(client):
    nulls = dict.fromkeys(
        ["max_completion_tokens", "min_new_tokens", "stop", "user", "logit_bias", "stream_options"]
    )
    nested = {"logprobs": True, "top_logprobs": 5, "max_tokens": 99, "return_token_ids": True}
    response = client.http.post(
        PATH,
        json={"messages": "Ice is", "max_tokens": 4, "ignore_eos": True, "kwargs": nested, **nulls},
    )
    assert "\n" not in response.text
    assert response.json()["prompt_token_ids"] == [BOS, *client.ids("Ice is")]
    assert [
        len(e["top_logprobs"]) for e in response.json()["choices"][0]["logprobs"]["content"]
    ] == [5] * 4


def test_reasoning_and_tool_calls(api, client):
    call = '<tool_call>{"name": "time", "arguments": {"place": "Łódź"}}</tool_call>'
    script = client.saying(f"<think>Hm.</think>Wait.{call}\n{call}", EOS)
    made = ("time", '{"place": "Łódź"}')
    assert both_ways(api, tools=TOOLS, extra_body=script) == (
        "Wait.",
        "Hm.",
        [made] * 2,
        "tool_calls",
    )
    assert both_ways(api, tools=TOOLS, parallel_tool_calls=False, extra_body=script)[2] == [made]
    assert both_ways(api, tools=TOOLS, tool_choice="none", extra_body=script)[2:] == ([], "stop")


def test_llama_3_tool_calls(folder):
    with serving(
        folder, logits_processor_pattern="support", server={"tool_format": "json"}
    ) as client:
        found = client.chat(
            "a", tools=TOOLS, **client.saying('{"name": "time", "parameters": {}}', EOS)
        )
    assert found["message"]["tool_calls"][0]["function"] == {"name": "time", "arguments": "{}"}


@pytest.mark.parametrize(
    ("choice", "reason"),
    [("required", "tool_calls"), ({"type": "function", "function": {"name": "time"}}, "stop")],
)
def test_a_forced_call_follows_its_schema(api, choice, reason):
    content, _, [(name, arguments)], ending = both_ways(
        api, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
    )
    assert (content, ending) == ("", reason)
    assert name in ("time", "weather")
    assert json.loads(arguments)["place"] in ("Łódź", "Nile")


def test_a_grammar_waits_for_open_reasoning_to_end(api, client):
    body = client.saying("Hm.</think>") | {
        "max_tokens": 30,
        "structured_outputs": {"choice": ["yes"]},
    }
    assert both_ways(api, reasoning_effort="low", extra_body=body) == ("yes", "Hm.", [], "stop")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": "[0-9]{3}-ż"}}, "[0-9]{3}-ż"),
        ({"structured_outputs": {"choice": ["yes", "no 🦉"]}}, "yes|no 🦉"),
        ({"structured_outputs": {"grammar": 'root ::= "a" ("b" | "c")'}}, "a[bc]"),
        (
            {"structured_outputs": {"json": PLACE, "disable_any_whitespace": True}},
            '{"place":"(Łódź|Nile)"}',
        ),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "p", "schema": PLACE},
                }
            },
            r'{\s*"place"\s*:\s*"(Łódź|Nile)"\s*}',
        ),
        ({"guided_choice": ["yes", "no"], "min_tokens": 9}, "yes|no"),
    ],
)
def test_structured_output_keeps_the_unmasked_logprobs(either_client, fields, pattern):
    reply = either_client.post(
        PATH, messages=ASKED, n=3, seed=0, logprobs=True, return_token_ids=True, **fields
    )
    for choice in reply["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"])
        assert choice["finish_reason"] == "stop"
        scored = either_client.complete(
            reply["prompt_token_ids"] + choice["token_ids"], echo=True, max_tokens=0, logprobs=0
        )
        values = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert values == scored["logprobs"]["token_logprobs"][-len(values) :]


def test_structural_tags(client):
    tag = {
        "type": "structural_tag",
        "triggers": ["<f="],
        "structures": [{"begin": "<f=time>", "schema": PLACE, "end": "</f>"}],
    }
    found = client.chat("a", response_format=tag, **client.saying("So <f=") | {"max_tokens": 150})
    assert re.match(
        r'So <f=time>{\s*"place"\s*:\s*"(Łódź|Nile)"\s*}</f>', found["message"]["content"]
    )


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("messages", {"messages": []}),
        ("messages.0.role", {"messages": [{"content": "a"}]}),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        ),
        ("messages", {"messages": [{"role": "assistant", "tool_calls": [{"function": "f"}]}]}),
        ("top_logprobs", {"top_logprobs": 3}),
        ("top_logprobs", {"top_logprobs": 999, "logprobs": True}),
        ("chat_template", {"chat_template": "plain"}),
        ("chat_template", {"chat_template_kwargs": {"chat_template": "plain"}}),
        ("structured_outputs", {"structured_outputs": {"disable_any_whitespace": True}}),
        (
            "response_format",
            {
                "response_format": {
                    "type": "structural_tag",
                    "triggers": ["<"],
                    "structures": [{"begin": 1}],
                }
            },
        ),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}),
        ("response_format", {"response_format": {"type": "json_schema"}}),
    ],
)
def test_refusals(client, field, body):
    assert client.error(PATH, **{"messages": ASKED} | body)["param"] == field


def test_the_openai_client_on_the_other_routes(api):
    assert [model.id for model in api.models.list()] == ["policy", "alias", "judge"]
    options = {
        "model": "alias",
        "prompt": "Ice",
        "seed": 1,
        "logprobs": 2,
        "extra_headers": {"X-Request-Id": "mine"},
    }
    whole = api.completions.create(**options)
    assert (whole.id, whole.model) == ("cmpl-mine", "policy")
    assert (
        "".join(c.choices[0].text for c in api.completions.create(stream=True, **options))
        == whole.choices[0].text
    )
    floats = (
        api.embeddings.create(model="judge", input="Ice", encoding_format="float").data[0].embedding
    )
    assert api.embeddings.create(model="judge", input="Ice").data[0].embedding == floats
    with pytest.raises(openai.NotFoundError):
        api.completions.create(model="other", prompt="Ice")
