"""The formats of reasoning and of tool calls, against the templates that teach them."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.replies import CALLS, parse
from support.tokenizers import published_template

from logprobe.text.history import for_template
from logprobe.text.replies.formats import (
    CALL_FORMATS,
    REASONING_FORMATS,
    Layout,
    first_section,
    taught_calls,
    taught_reasoning,
)
from logprobe.text.replies.parser import ReplyParser
from logprobe.text.template import render

# Each published template, with its formats and what it writes at the end of a turn.
TEMPLATES = {
    "qwen2_5": ("hermes", None, "<|im_end|>\n"),
    "qwen3": ("hermes", "think", "<|im_end|>\n"),
    "llama3_1": ("json", None, "<|eot_id|>"),
    "llama3_2": ("json", None, "<|eot_id|>"),
    "qwen3_coder": ("qwen3_xml", None, "<|im_end|>\n"),
    "qwen3_coder_v2": ("qwen3_xml", None, "<|im_end|>\n"),
    "qwen3_5_think": ("qwen3_xml", "think", "<|im_end|>\n"),
    "qwen3_6": ("qwen3_xml", "think", "<|im_end|>\n"),
    "mistral_medium_3_5": ("mistral", "mistral", "</s>"),
    "gemma4": ("gemma4", "gemma4", "<|tool_response>"),
    "gemma4_v10": ("gemma4", "gemma4", "<|tool_response>"),
    "lfm2_2_5_v3": ("lfm2", "think", "<|im_end|>\n"),
    "lfm2_2_5_v4": ("lfm2", "think", "<|im_end|>\n"),
    "olmo3_instruct": ("olmo3", None, "</s>"),
    "gptoss": ("harmony", "harmony", ""),
}
ARGUMENTS = {
    "quoted": 'it\'s "Łódź", \\ 🦉\n  and {a: [1]}\n',
    "digits": "007",
    "empty": "",
    "markers": '</tool_call> [TOOL_CALLS] <tool_call|> </function_calls> </function> <|end|> "',
    "whole": -3,
    "fraction": 1.5e-07,
    "flag": True,
    "nothing": None,
    "list": [1, "x'", False, []],
    "object": {"k k": {"deep": "</tool_call>"}, "t": None},
}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
TYPES |= {dict: "object", type(None): "null"}


def schema_of(arguments):
    members = {k: {"type": TYPES[type(v)], "description": "d"} for k, v in arguments.items()}
    return {"type": "object", "properties": members}


def rendered(name, *each_arguments):
    """The layout that a template teaches, and what it writes for a turn with these calls."""
    template, schema = published_template(name), schema_of(each_arguments[0])
    tool = {"name": "look.up", "description": "d", "parameters": schema}
    variables = {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True}
    variables["tools"] = [{"type": "function", "function": tool}]
    calls = [
        {"id": "call_1", "type": "function", "function": {"name": "look.up", "arguments": own}}
        for own in each_arguments
    ]
    asked = [{"role": "user", "content": "Where?"}]
    turn = {"role": "assistant", "reasoning": "a < b", "tool_calls": calls}
    prompt = render(template, asked, variables | {"add_generation_prompt": True}, False, 10)
    whole = render(template, for_template([*asked, turn], template, False), variables, False, 10)
    reasoning = REASONING_FORMATS.get(taught_reasoning(template))
    layout = Layout(
        reasoning,
        CALL_FORMATS[taught_calls(template, lambda token: False)],
        {"look.up": schema},
        first_section(reasoning, prompt),
    )
    assert whole.startswith(prompt)
    return layout, whole.removeprefix(prompt).removesuffix(TEMPLATES[name][2])


def essence(parts):
    texts = ("".join(p.text for p in parts if p.kind == kind) for kind in ("reasoning", "content"))
    return *texts, [(p.name, json.loads(p.text)) for p in parts if p.kind == "call"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_rendered_call_is_parsed_back_whole_at_every_split(name):
    calls, reasons, _ = TEMPLATES[name]
    given = [ARGUMENTS] if calls in ("json", "harmony") else [ARGUMENTS, {}]
    layout, text = rendered(name, *given)
    assert (layout.calls, layout.reasoning) == (CALL_FORMATS[calls], REASONING_FORMATS.get(reasons))
    whole = parse(layout, [text])
    reasoning, content, found = essence(whole)
    assert (reasoning.strip(), content.strip()) == ("a < b" if reasons else "", "")
    # In JSON, so that 1 is not taken for true.
    assert json.dumps(found, sort_keys=True) == json.dumps(
        [("look.up", own) for own in given], sort_keys=True
    )
    assert parse(layout, text) == whole
    for at in range(len(text)):
        assert parse(layout, [text[:at], text[at:]]) == whole


TEXTS = st.text(st.sampled_from("a1 ,:'\"\\\n()[]{}<>/=é🦉"), max_size=8)
KEYS = st.text("abc_", min_size=1, max_size=3)
VALUES = st.recursive(
    TEXTS | st.integers() | st.booleans() | st.none() | st.floats(-1e20, 1e20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_6", "mistral_medium_3_5", "gemma4_v10", "lfm2_2_5_v4"]
)
@settings(max_examples=40)
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_arguments_come_back(name, arguments):
    layout, text = rendered(name, arguments)
    assert essence(parse(layout, [text]))[2] == [("look.up", arguments)]


MADE = ("f", {"a": "ż", "b": [1, True]})
TAGGED, BARE = CALLS["hermes"], CALLS["json"]
LISTED = '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "ż", "b": [1, true]}, "id": "a1B2c3D4e"}]'
HARMONY = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
    f"Wait.<|end|>{CALLS['harmony']}"
)


@pytest.mark.parametrize(
    ("calls", "start", "text", "expected"),
    [
        *((name, "opening", text, ("", "", [MADE])) for name, text in CALLS.items()),
        ("hermes", "opening", f"Wait.{TAGGED}\n{TAGGED}\n", ("", "Wait.", [MADE, MADE])),
        ("hermes", "opening", f"\n<think>a < b</think>{TAGGED} So.", ("a < b", "So.", [MADE])),
        ("hermes", "opening", TAGGED.removesuffix("</tool_call>"), ("", "", [MADE])),
        ("hermes", "opening", "<tool_call>{broken</tool_call> <tool", ("", ..., [])),
        ("hermes", "opening", '<tool_call>{"name": "f", "arguments": NaN}', ("", ..., [])),
        (
            "hermes",
            "opening",
            f'<tool_call>{{"open\n</tool_call>{TAGGED}',
            ("", '<tool_call>{"open\n</tool_call>', [MADE]),
        ),
        ("json", "opening", f"<|python_tag|>{BARE}; {BARE}", ("", "", [MADE, MADE])),
        ("json", "reasoning", f"hm</think> [{BARE}]", ("hm", "", [MADE])),
        ("json", "opening", '{"name": 3}', ("", ..., [])),
        ("json", "opening", ' {"name": "Ada", "age": 3}', ("", ..., [])),
        ("json", "opening", f"See {BARE}", ("", ..., [])),
        ("json", "opening", f"{BARE} is a call", ("", ..., [])),
        ("mistral", "opening", f"So.{LISTED}\nDone.", ("", "So.Done.", [MADE])),
        ("mistral", "opening", '[TOOL_CALLS]f[ARGS]{"a": ', ("", ..., [])),
        # An earlier LFM2 template escapes nothing.
        (
            "lfm2",
            "opening",
            "<|tool_call_start|>[f(a='it's\nC:\\dir', b=(1,))]<|tool_call_end|>",
            ("", "", [("f", {"a": "it's\nC:\\dir", "b": [1]})]),
        ),
        ("lfm2", "opening", f"<|tool_call_start|>[{BARE}]<|tool_call_end|>", ("", "", [MADE])),
        (
            "olmo3",
            "opening",
            r"""<function_calls>f(a='5" nail', b=(1), c='\101')</function_calls>""",
            ("", "", [("f", {"a": '5" nail', "b": 1, "c": "A"})]),
        ),
        ("olmo3", "opening", '<function_calls>f(a="x" + "y")</function_calls>', ("", ..., [])),
        ("lfm2", "opening", '<|tool_call_start|>[f(a="""x"y""")]', ("", "", [("f", {"a": 'x"y'})])),
        ("lfm2", "opening", "<|tool_call_start|>[f(1)]<|tool_call_end|>", ("", ..., [])),
        ("gemma4", "opening", "<|tool_call>call:f[1]<tool_call|>", ("", ..., [])),
        ("qwen3_xml", "opening", CALLS["qwen3_xml"].replace("</function>", ""), ("", ..., [])),
        ("harmony", "opening", HARMONY, ("Hm.", "Wait.", [MADE])),
        ("harmony", "opening", "<|channel|>analysis<|message|>Hm<|end|><|start|>a", ("Hm", "", [])),
        ("harmony", "opening", "tokens with no header", ("", ..., [])),
        (None, "reasoning", "never ends</thi", ("never ends</thi", "", [])),
        (None, "opening", f"<thin {TAGGED}", ("", ..., [])),
    ],
)
def test_a_reply_is_parsed_alike_in_pieces_of_any_size(calls, start, text, expected):
    reasoning = REASONING_FORMATS.get(calls, REASONING_FORMATS["think"])
    layout = Layout(reasoning, CALL_FORMATS.get(calls), start=start)
    for size in range(1, len(text) + 1):
        parts = parse(layout, [text[at : at + size] for at in range(0, len(text), size)])
        assert essence(parts) == tuple(text if each is ... else each for each in expected)
        assert all(text.startswith(p.text, p.start) for p in parts if p.kind != "call")


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": ["integer", "string"]}, "3.10", "3.10"),
        ({}, "12e4567", "12e4567"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/properties/a"}, "12", 12),
        ({}, "[1]", [1]),
        ({}, '"a"', '"a"'),
    ],
)
def test_the_schema_tells_the_type_of_a_value_in_xml(schema, text, expected):
    named = {"code": {"type": ["string"]}, "all": {"properties": {"a": schema}}}
    call = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    for root in (
        named["all"],
        {"anyOf": [{"$ref": "#/$defs/all"}]},
        {"additionalProperties": schema},
    ):
        schemas = {"f": root | {"$defs": named}}
        [part] = parse(Layout(None, CALL_FORMATS["qwen3_xml"], schemas), [call])
        assert part.text == json.dumps({"a": expected})


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_no_text_is_read_again_but_the_start_of_a_marker(name):
    """That makes the time linear, which `benchmarks/growth.py` measures."""
    own, read = CALL_FORMATS[name], []

    def counting(cursor, schemas):
        read.append(len(cursor.text))
        return own.notation(cursor, schemas)

    call, reasoning = CALLS[name], REASONING_FORMATS.get(name, REASONING_FORMATS["think"])
    unended = call[: call.index("c" if name == "olmo3" else "ż", len(call) // 3) + 1]
    for text in (call * 30, unended * 30, " " * 500 + unended + call[-3:] * 300):
        parser = ReplyParser(Layout(reasoning, replace(own, notation=counting)))
        read.clear()
        for character in text:
            parser.feed(character)
            assert len(parser.held) < 20
        parser.feed("", final=True)
        assert 0 < sum(read) <= len(text)


def test_a_template_that_only_lists_the_tools_leaves_the_format_to_the_tokenizer():
    template = published_template("lfm2_v3")
    assert taught_calls(template, {"<|tool_call_start|>"}.__contains__) == "lfm2"
    assert taught_calls(template, {"{"}.__contains__) == "hermes"
