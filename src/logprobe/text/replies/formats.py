"""The formats of reasoning and of tool calls, as data, and how a chat template tells them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from logprobe.text.replies import notations
from logprobe.text.replies.literals import GEMMA_QUOTE

# Where a parser can be. In "opening" and "answer" it looks at how the text goes on.
Section = Literal["opening", "header", "reasoning", "answer", "content", "call"]


@dataclass(frozen=True)
class Channels:
    """A reply that is a run of messages, each with a header that says what it is."""

    prompt_end: str  # A prompt that ends otherwise has begun a message itself.
    header_starts: tuple[str, ...]
    header_end: str
    message_ends: tuple[str, ...]
    recipient: str  # A header with this is a call's.
    reasoning: str  # Any other header with this is the reasoning's.
    headers: tuple[str, ...]  # Those of the reasoning and the answer, which a grammar allows.


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    channels: Channels | None = None
    special: tuple[str, ...] = ()  # Special tokens that the parser has to see.
    stops: tuple[str, ...] = ()  # Special tokens that end the turn.


@dataclass(frozen=True)
class Quote:
    """A stretch of a call inside which a marker is only text."""

    opening: str
    closings: tuple[str, ...]
    escapes: tuple[str, ...] = ()


@dataclass(frozen=True)
class CallFormat:
    sign: str  # A chat template or a tokenizer with this teaches the format.
    openings: tuple[str, ...]  # With none, calls are told by their channel's header.
    closing: str | None  # With none, a call ends at the next one, or with its message.
    notation: notations.Notation
    quote: Quote | None = None
    whole_answer: bool = False  # Then an opening counts only at the start, and is part of the call.
    special: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()


_ANALYSIS, _FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
_ASSISTANT = "<|start|>assistant"
_HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HARMONY = Channels(
    prompt_end=_ASSISTANT,
    header_starts=("<|start|>", "<|channel|>", "to="),
    header_end="<|message|>",
    message_ends=_HARMONY_ENDS,
    recipient="to=",
    reasoning="<|channel|>analysis",
    headers=(_ANALYSIS, _FINAL, _ASSISTANT + _ANALYSIS, _ASSISTANT + _FINAL),
)

# A template that has a format's opening teaches it. The first one that fits is taken.
REASONING_FORMATS = {
    "harmony": ReasoningFormat(
        _ANALYSIS,
        "<|end|>",
        _HARMONY,
        special=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", *_HARMONY_ENDS),
        stops=_HARMONY_ENDS[1:],
    ),
    "gemma4": ReasoningFormat(
        "<|channel>thought\n", "<channel|>", special=("<|channel>", "<channel|>")
    ),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]", special=("[THINK]", "[/THINK]")),
    "think": ReasoningFormat("<think>", "</think>", special=("<think>", "</think>")),
}

# A JSON string has no line break, so a quote that is never closed spoils one call alone.
_JSON_STRING = Quote('"', ('"', "\n"), ("\\\\", '\\"'))
_TAG, _END_TAG = "<tool_call>", "</tool_call>"

CALL_FORMATS = {
    "harmony": CallFormat("<|channel|>commentary", (), None, notations.harmony_calls, _JSON_STRING),
    "gemma4": CallFormat(
        "<|tool_call>",
        ("<|tool_call>",),
        "<tool_call|>",
        notations.gemma_calls,
        Quote(GEMMA_QUOTE, (GEMMA_QUOTE,)),
        special=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
        stops=("<|tool_response>",),
    ),
    "lfm2": CallFormat(
        "<|tool_call_start|>",
        ("<|tool_call_start|>",),
        "<|tool_call_end|>",
        notations.python_calls,
        special=("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "olmo3": CallFormat(
        "<function_calls>",
        ("<function_calls>",),
        "</function_calls>",
        notations.python_calls,
        _JSON_STRING,
        special=("<function_calls>", "</function_calls>"),
    ),
    "mistral": CallFormat(
        "[TOOL_CALLS]",
        ("[TOOL_CALLS]",),
        None,
        notations.mistral_calls,
        _JSON_STRING,
        special=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "qwen3_xml": CallFormat(
        "<parameter=",
        (_TAG,),
        _END_TAG,
        notations.xml_calls,
        Quote("<parameter=", ("</parameter>",)),
        special=(_TAG, _END_TAG),
    ),
    "hermes": CallFormat(
        _TAG, (_TAG,), _END_TAG, notations.json_calls, _JSON_STRING, special=(_TAG, _END_TAG)
    ),
    "json": CallFormat(
        '"parameters"',
        ("<|python_tag|>", "{", "["),
        None,
        notations.bare_json_calls,
        _JSON_STRING,
        whole_answer=True,
    ),
}


def taught_reasoning(template: str) -> str | None:
    """Names the format of reasoning that a chat template teaches, if any."""
    found = (name for name, each in REASONING_FORMATS.items() if each.opening.strip() in template)
    return next(found, "think" if "</think>" in template else None)


def taught_calls(template: str, is_token: Callable[[str], bool]) -> str:
    """Names the format of calls that a chat template teaches.

    A template that only lists the tools leaves that to the tokenizer. Hermes's is the most common.
    """
    found = (
        name
        for has in (template.__contains__, is_token)
        for name, each in CALL_FORMATS.items()
        if has(each.sign)
    )
    return next(found, "hermes")


@dataclass(frozen=True)
class Layout:
    """What one reply can consist of, and where its prompt has left it."""

    reasoning: ReasoningFormat | None = None
    calls: CallFormat | None = None
    schemas: notations.Schemas = field(default_factory=dict)
    start: Section = "opening"
    may_reason: bool = True  # Whether a grammar lets the model open its reasoning.


def first_section(reasoning: ReasoningFormat | None, prompt: str, prefill: str = "") -> Section:
    """Where a reply begins. `prefill` is the part of its message that the prompt already has."""
    if reasoning is None:
        return "opening"
    if prompt.rstrip().endswith(reasoning.opening.rstrip()):
        return "reasoning"
    if reasoning.channels:
        return "opening" if prompt.endswith(reasoning.channels.prompt_end) else "answer"
    is_open = prefill.lstrip().startswith(reasoning.opening) and reasoning.closing not in prefill
    return "reasoning" if is_open else "opening"
