"""Reasoning and tool calls on a live server, under published templates and special tokens."""

import json
from contextlib import ExitStack
from functools import cache, partial

import pytest
from support.checkpoints import random_model
from support.replies import CALLS
from support.running import serving
from support.tokenizers import EOS, save_byte_level, save_with_template
from transformers import PreTrainedTokenizerFast

from logprobe.text.replies.formats import CALL_FORMATS, REASONING_FORMATS

PATH = "/v1/chat/completions"
ASKED = [{"role": "user", "content": "Name a river."}]
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "enum": ["ż"], "description": "d"},
        "b": {"type": "array", "const": [1, True], "description": "d"},
    },
    "required": ["a", "b"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}}]
ARGUMENTS = '{"a": "ż", "b": [1, true]}'
# Each format's template, the token that ends its turns, and how its model reasons.
FAMILIES = {
    "hermes": ("qwen3", "<|im_end|>", "<think>Hm.</think>"),
    "json": ("llama3_1", "<|eot_id|>", ""),
    "qwen3_xml": ("qwen3_5_think", "<|im_end|>", "Hm.</think>"),
    "mistral": ("mistral_medium_3_5", "</s>", "[THINK]Hm.[/THINK]"),
    "gemma4": ("gemma4_v5", "<turn|>", "<|channel>thought\nHm.<channel|>"),
    "lfm2": ("lfm2_2_5_v4", "<|im_end|>", "<think>Hm.</think>"),
    "harmony": ("gptoss", "<|return|>", "<|channel|>analysis<|message|>Hm.<|end|>"),
}
FINAL = "<|start|>assistant<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def family(save):
    """Gives a server of a format, with no flag for it, and the id that ends a turn there."""
    model = random_model(vocab_size=384, max_position_embeddings=4096)

    @cache
    def server(name):
        template, end, _ = FAMILIES[name]
        formats = filter(None, (CALL_FORMATS[name], REASONING_FORMATS.get(name)))
        special = [token for each in formats for token in (*each.special, *each.stops)]
        folder = save(model, partial(save_with_template, name=template, end=end, special=special))
        client = stack.enter_context(serving(folder, logits_processor_pattern="support"))
        return client, client.ids(end)[0]

    with ExitStack() as stack:
        yield server


def both_ways(client, **body):
    """The message and the reason of a whole reply. Its stream must come to the same."""
    body = {"messages": ASKED, "logprobs": True, "return_token_ids": True, "seed": 0} | body
    whole = client.post(PATH, **body)
    choice, chunks = whole["choices"][0], [e["choices"][0] for e in client.events(PATH, **body)]
    message, deltas = choice["message"], [chunk["delta"] for chunk in chunks]
    for key in ("content", "reasoning"):
        assert "".join(delta.get(key, "") for delta in deltas) == (message[key] or "")
    calls = [call["function"] for call in message.get("tool_calls", ())]
    pieces = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    for key in ("name", "arguments"):
        assert "".join(p.get(key, "") for p in pieces) == "".join(call[key] for call in calls)
    entries = choice["logprobs"]["content"]
    assert [e for chunk in chunks[1:] for e in chunk["logprobs"]["content"]] == entries
    assert [token for chunk in chunks[1:] for token in chunk["token_ids"]] == choice["token_ids"]
    ids = whole["prompt_token_ids"] + choice["token_ids"]
    scored = client.complete(ids, echo=True, max_tokens=0, logprobs=0)["logprobs"]["token_logprobs"]
    assert [entry["logprob"] for entry in entries] == scored[len(whole["prompt_token_ids"]) :]
    return message, choice["finish_reason"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_and_its_reasoning_are_read_and_can_be_sent_back(family, name):
    (client, end), thought = family(name), FAMILIES[name][2]
    # These two end their calls with tokens that the model's config does not name as its end.
    ending = {"harmony": [], "gemma4": client.ids("<|tool_response>")}.get(name, [end])
    script = client.saying(thought + CALLS[name], *ending) | {"max_tokens": 200}
    flag = {"separate_reasoning": True} if "</think>" in thought else {}
    message, reason = both_ways(client, tools=TOOLS, **flag, **script)
    [call] = message["tool_calls"]
    assert (call["function"], reason) == ({"name": "f", "arguments": ARGUMENTS}, "tool_calls")
    assert (message["reasoning"], message["content"]) == ("Hm." if thought else None, None)

    result = {"role": "tool", "tool_call_id": call["id"], "name": "f", "content": "Nile"}
    body = {"messages": [*ASKED, message, result], "tools": TOOLS, "max_tokens": 1}
    prompt = client.post(PATH, return_prompt_text=True, **body)["prompt_text"]
    history = prompt.partition("Name a river.")[2]
    assert ("Hm." in history, "ż" in history, "Nile" in history) == (bool(thought), True, True)


def test_think_stays_in_the_content_of_a_server_with_no_reasoning_parser(family):
    client, end = family("hermes")
    message, _ = both_ways(client, **client.saying("<think>Hm.</think>Nile", end))
    assert (message["reasoning"], message["content"]) == (None, "<think>Hm.</think>Nile")


def test_reasoning_that_is_not_separated_keeps_its_markers(family):
    client, end = family("gemma4")
    said = FAMILIES["gemma4"][2] + "Nile"
    assert (
        both_ways(client, separate_reasoning=False, **client.saying(said, end))[0]["content"]
        == said
    )


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "mistral", "gemma4", "harmony"])
def test_a_grammar_and_the_stops_apply_to_the_answer_alone(family, name):
    client, _ = family(name)
    thought = FAMILIES[name][2] + (FINAL if name == "harmony" else "")
    body = client.saying(thought) | {"max_tokens": 150, "separate_reasoning": True}
    body["logit_bias"] = {client.ids(space)[0]: -100 for space in " \n\r\t"}
    shaped = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    message, reason = both_ways(client, response_format=shaped, **body)
    assert (message["reasoning"], json.loads(message["content"])) == ("Hm.", json.loads(ARGUMENTS))
    assert reason == "stop"

    for choice in ("required", {"type": "function", "function": {"name": "f"}}):
        forced = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
        message, _ = both_ways(client, **forced, **body)
        [call] = message["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == json.loads(ARGUMENTS)
        assert (message["reasoning"], message["content"]) == ("Hm.", None)

    message, reason = both_ways(
        client, stop=[".", "<"], **body | client.saying(f"{thought}Nile. So")
    )
    assert (message["reasoning"], message["content"], reason) == ("Hm.", "Nile", "stop")


def test_under_a_grammar_gpt_oss_can_only_reason_or_answer(family):
    client, _ = family("harmony")
    script = client.saying("<|channel|>commentary to=functions.f") | {"max_tokens": 30}
    reply = client.post(PATH, messages=ASKED, regex="yes", return_token_ids=True, **script)
    text = client.post("/detokenize", tokens=reply["choices"][0]["token_ids"])["prompt"]
    assert text.startswith(("<|channel|>analysis<|message|>", "<|channel|>final<|message|>yes"))


def test_gpt_oss_goes_on_with_a_prefilled_answer_under_its_grammar(family):
    client, _ = family("harmony")
    turns = [*ASKED, {"role": "assistant", "content": "The "}]
    body = {"continue_final_message": True, "regex": "Nile", "max_tokens": 20}
    assert both_ways(client, messages=turns, **body)[0]["content"] == "Nile"


def test_a_format_can_be_named_for_a_tokenizer_that_lacks_its_tokens(folder):
    settings = {"logits_processor_pattern": "support", "server": {"tool_format": "gemma4"}}
    with serving(folder, **settings) as client:
        script = client.saying(CALLS["gemma4"], EOS) | {"messages": ASKED, "tools": TOOLS}
        [call] = client.post(PATH, **script)["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "f", "arguments": ARGUMENTS}


def test_reasoning_whose_end_is_several_tokens(piece_client):
    assert len(piece_client.ids("</think>")) > 2
    body = piece_client.saying("Hm.</think>") | {"max_tokens": 30, "reasoning_effort": "low"}
    message, reason = both_ways(piece_client, guided_choice=["yes"], **body)
    assert (message["reasoning"].strip(), message["content"], reason) == ("Hm.", "yes", "stop")


def test_no_token_carries_text_past_the_end_of_the_reasoning_and_around_the_grammar(save):
    def save_tokenizer(folder):
        save_byte_level(folder)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        tokenizer.add_tokens([">no"])
        tokenizer.save_pretrained(folder)

    folder = save(random_model(vocab_size=384), save_tokenizer)
    with serving(folder, logits_processor_pattern="support", server={"reasoning": True}) as client:
        body = client.saying("</think", *client.ids(">no")) | {"reasoning_effort": "low"}
        assert both_ways(client, **body)[0]["content"] == "no"
        assert not both_ways(client, regex="yes", **body)[0]["content"]


def test_a_pattern_or_a_stop_that_spells_a_marker_is_meant_for_the_whole_reply(piece_client):
    message, _ = both_ways(piece_client, regex="<think>Hm</think>yes", max_tokens=40, tools=[])
    assert (message["reasoning"], message["content"]) == ("Hm", "yes")
    body = piece_client.saying("<think>Hm.</think>Nile", EOS)
    message, reason = both_ways(piece_client, stop="</think>", **body)
    assert (message["reasoning"], message["content"], reason) == ("Hm.", None, "stop")


def test_a_stop_is_found_in_what_only_began_like_the_reasoning(piece_client):
    message, reason = both_ways(piece_client, stop="t", **piece_client.saying("<thy>", EOS))
    assert (message["content"].strip(), reason) == ("<", "stop")


def test_a_grammar_begins_at_once_when_thinking_is_off(family):
    client, _ = family("hermes")
    body = client.saying("<think>Hm.") | {"separate_reasoning": True, "regex": "yes"}
    assert both_ways(client, enable_thinking=False, **body)[0]["content"] == "yes"


@pytest.mark.parametrize("name", ["gemma4", "mistral"])
def test_a_grammar_begins_at_once_unless_reasoning_is_asked_for(family, name):
    client, _ = family(name)
    body = client.saying(FAMILIES[name][2]) | {"regex": "yes", "max_tokens": 50}
    # Mistral's own system prompt would ask for it.
    body["messages"] = [{"role": "system", "content": "Be brief."}, *ASKED]
    for asked, reasoning in (({}, None), ({"reasoning_effort": "high"}, "Hm.")):
        message, _ = both_ways(client, **body, **asked)
        assert (message["reasoning"], message["content"]) == (reasoning, "yes")


def test_under_a_grammar_a_reply_cannot_end_in_its_reasoning(client):
    body = client.saying("<think>Hm.", EOS) | {"max_tokens": 20, "reasoning_effort": "low"}
    assert both_ways(client, **body)[1] == "stop"
    assert both_ways(client, regex="yes", **body)[1] == "length"


def test_the_blank_line_after_the_reasoning_is_no_stop(client):
    body = client.saying("<think>Hm.</think>\n\nNile\n\nSo")
    assert both_ways(client, stop="\n\n", **body)[0]["content"] == "\n\nNile"


def test_a_prefilled_reasoning_goes_on(client):
    turns = [*ASKED, {"role": "assistant", "content": "<think>So"}]
    body = client.saying(" far.</think>Nile", EOS) | {"continue_final_message": True}
    message, _ = both_ways(client, messages=turns, **body)
    assert (message["reasoning"], message["content"]) == (" far.", "Nile")


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("hermes", "assistant\n<think>\n\n</think>\n\n"),
        ("json", "assistant<|end_header_id|>\n\n"),
        ("harmony", FINAL),
    ],
)
def test_a_decisions_label_is_read_where_the_answer_begins(family, name, ending):
    client, _ = family(name)
    asked = [{"id": "a", "type": "score", "question": "How?", "levels": ["ill", "well"]}]
    reply = client.post("/v1/decisions", input="Ice", questions=asked, return_prompt_token_ids=True)
    ids = reply["answers"]["a"]["prompt_token_ids"]
    assert client.post("/detokenize", tokens=ids)["prompt"].endswith(ending)
