"""Runs the reply parser, and has a call in each format."""

from dataclasses import replace

from logprobe.text.replies.parser import ReplyParser

# Each calls f with {"a": "ż", "b": [1, true]}.
_JSON = '{"a": "ż", "b": [1, true]}'
CALLS = {
    "harmony": "<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json"
    f"<|message|>{_JSON}<|call|>",
    "gemma4": '<|tool_call>call:f{a:<|"|>ż<|"|>,b:[1,true]}<tool_call|>',
    "lfm2": "<|tool_call_start|>[f(a='ż', b=[1, True])]<|tool_call_end|>",
    "olmo3": '<function_calls>f(a="\\u017c", b=[1, true])</function_calls>',
    "mistral": f"[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{_JSON}",
    "qwen3_xml": "<tool_call>\n<function=f>\n<parameter=a>\nż\n</parameter>\n"
    "<parameter=b>\n[1, true]\n</parameter>\n</function>\n</tool_call>",
    "hermes": f'<tool_call>\n{{"name": "f", "arguments": {_JSON}}}\n</tool_call>',
    "json": f'{{"name": "f", "parameters": {_JSON}}}',
}


def parse(layout, pieces):
    """The parts of a reply that comes in pieces. Text that goes straight on is joined."""
    parser, parts = ReplyParser(layout), []
    fed = [*(parser.feed(piece) for piece in pieces), parser.feed("", final=True)]
    for part in (part for found in fed for part in found):
        last = parts[-1] if parts else None
        if last and last.kind == part.kind != "call" and last.start + len(last.text) == part.start:
            parts[-1] = replace(last, text=last.text + part.text)
        else:
            parts.append(part)
    return parts
