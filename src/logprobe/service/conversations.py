"""Which tokens of a conversation, or of a preference pair, a trainer's loss has."""

import os
import re
import secrets
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress
from typing import TypeVar

from logprobe.errors import RequestError
from logprobe.service.chat import Chat, chat_prompt, render_chat, template_for
from logprobe.service.continuations import Input, TokenizedChoices, opening_id, shared_length
from logprobe.service.loading.model import ServedModel
from logprobe.service.prompts import Prompt, check_ids, make_prompt
from logprobe.service.service import Service
from logprobe.service.settings import Settings
from logprobe.text.history import text_of
from logprobe.text.pieces import Span
from logprobe.text.template import GENERATION_MARK, Message

Item = TypeVar("Item")
_HAS_MARKS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


@dataclass(frozen=True)
class TokenizedTurns:
    ids: list[int]  # Up to the end of the assistant's last turn.
    turns: list[range]  # The positions of each of the assistant's turns.


def tokenize_turns(model: ServedModel, settings: Settings, chat: Chat) -> TokenizedTurns:
    """Tokenizes a conversation, and finds the tokens that the assistant's turns overlap."""
    chat = replace(chat, add_generation_prompt=False)
    for role in {message["role"] for message in chat.messages} - {"assistant"}:
        if role.strip().lower() in ("assistant", "model", "gpt"):
            raise RequestError(
                "messages", f"the role {role!r} would not be scored: name it assistant"
            )
    weights = [each.get("weight", 1) for each in chat.messages if each["role"] == "assistant"]
    if any(weight not in (0, 1) for weight in weights):
        raise RequestError("messages", "a turn's weight must be 0 or 1")
    if not any(weights):
        raise RequestError("messages", "there is no turn of the assistant to score")
    if _HAS_MARKS.search(template_for(model, settings, chat)):
        text, spans = _marked_turns(model, settings, chat)
    else:
        text, spans = _rendered_turns(model, settings, chat)
    if not all(weights):
        if len(spans) != len(weights):
            raise RequestError("messages", "a weight of 0 needs one {% generation %} block a turn")
        spans = list(compress(spans, weights))
    prompt = make_prompt(model, "messages", text, False, echoed=True)
    offsets, turns = prompt.offsets, list[range]()
    for start, end in spans:
        # The tokens that spell one character share an offset.
        first = bisect_left(offsets, offsets[bisect_right(offsets, start) - 1])
        first = max(first, turns[-1].stop if turns else 1)
        if turn := range(first, bisect_left(offsets, end)):
            turns.append(turn)
    if not turns:
        raise RequestError("messages", "the chat template gives the assistant's turns no token")
    return TokenizedTurns(prompt.ids[: turns[-1].stop], turns)


def _in_time(items: Iterable[Item], settings: Settings, field: str) -> Iterator[Item]:
    """Gives all the renderings of one input the time that a single one has."""
    deadline = time.monotonic() + settings.limits.max_template_seconds
    for item in items:
        if time.monotonic() > deadline:
            raise RequestError(field, "they take too long to render (--max-template-seconds)")
        yield item


def _marked_turns(model: ServedModel, settings: Settings, chat: Chat) -> tuple[str, list[Span]]:
    """Follows a template's own `{% generation %}` blocks."""
    mark = f"<{secrets.token_hex()}>"
    marked = replace(chat, variables={**chat.variables, GENERATION_MARK: mark})
    parts, text = (
        render_chat(model, settings, marked).split(mark),
        render_chat(model, settings, chat),
    )
    if "".join(parts) != text or not len(parts) % 2:
        raise RequestError("messages", "the chat template alters its own {% generation %} blocks")
    ends = list(accumulate(map(len, parts)))
    return text, list(zip(ends[:-1:2], ends[1::2], strict=True))


def _rendered_turns(model: ServedModel, settings: Settings, chat: Chat) -> tuple[str, list[Span]]:
    """Takes for each turn what the template writes after the generation prompt.

    A turn stays as it is written while it is the last. Some templates later drop its reasoning.
    """
    text, spans = "", list[Span]()
    for number, message in _in_time(enumerate(chat.messages), settings, "messages"):
        if message["role"] != "assistant":
            continue
        closed = render_chat(model, settings, replace(chat, messages=chat.messages[: number + 1]))
        start = _turn_start(model, settings, chat, number, closed)
        text, history = _history(model, text, closed[:start])
        spans = [*spans[:-1], *((first, len(text)) for first, _ in spans[-1:])]
        spans.append((len(text) + start - history, len(text) + len(closed) - history))
        text += closed[history:]
    return text, spans


def _turn_start(
    model: ServedModel, settings: Settings, chat: Chat, number: int, closed: str
) -> int:
    """Where the last turn begins in `closed`, which is the conversation up to turn `number`."""
    if number:
        before = replace(chat, messages=chat.messages[:number], add_generation_prompt=True)
    else:
        nothing = [{"role": "assistant", "content": ""}]
        before = replace(chat, messages=nothing, continue_final_message=True)
    opened = render_chat(model, settings, before)
    if closed.startswith(opened):
        return len(opened)
    # The generation prompt can end in more than a finished turn begins with, such as <think>.
    start = len(os.path.commonprefix([opened, closed]))  # noqa: RUF071 (They are no paths.)
    asked, answer = (
        text_of(message).strip() for message in (before.messages[-1], chat.messages[number])
    )
    if asked and opened.rfind(asked) + len(asked) > start:
        raise _unclear(model)
    return min(start, closed.rfind(answer)) if answer in closed[start - len(answer) :] else start


def _history(model: ServedModel, text: str, head: str) -> tuple[str, int]:
    """Gives the earlier turns as they are kept, and their length in the next turn's `head`."""
    if head.startswith(text):
        return text, len(text)
    special = tuple(model.vocabulary.labels[token] for token in model.vocabulary.special)
    ending = text.rstrip()
    if end := next(filter(ending.endswith, special), ""):
        # A whole conversation can end in a further token, or in another one than its turns do.
        if head.startswith(kept := ending.removesuffix(end)):
            if not kept.rstrip().endswith(special):
                kept += next(filter(head[len(kept) :].startswith, special), "")
            return kept, len(kept)
        *turns, rest = head.split(end, text.count(end))
        if len(turns) == text.count(end) and rest.startswith(space := text[len(ending) :]):
            return text, len(head) - len(rest) + len(space)
    raise _unclear(model)


def _unclear(model: ServedModel) -> RequestError:
    return RequestError(
        "messages",
        f"the chat template of {model.name} rewrites earlier turns, so the assistant's tokens are "
        "unclear: give it one with {% generation %} blocks (chat-template=FILE)",
    )


def tokenize_answers(
    service: Service,
    model: ServedModel,
    prompt: str | Chat,
    answers: Sequence[Input | list[Message]],
) -> TokenizedChoices:
    """Tokenizes a prompt with each whole answer, as DPO does.

    A text gets EOS, and a turn gets the template's ending. Ids are taken as they are.
    """
    eos = model.tokenizer.special_tokens.get("eos_token")

    def encode(source: str | Chat) -> list[int]:
        if isinstance(source, Chat):
            return chat_prompt(model, service.settings, source).ids
        return make_prompt(model, "prompt", source, doubles_bos=False).ids

    own = encode(prompt)

    def whole(answer: Input | list[Message]) -> list[int]:
        turns = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        if ids := [token for token in turns if isinstance(token, int)]:
            check_ids(model, "answers", ids)
            return own + ids
        if isinstance(prompt, Chat):
            messages = [*prompt.messages, *(turn for turn in turns if isinstance(turn, dict))]
            return encode(replace(prompt, messages=messages, add_generation_prompt=False))
        if not isinstance(answer, str):
            raise RequestError("answers", "messages need a prompt of messages")
        if eos is None:
            raise RequestError("answers", f"{model.name} has no EOS token to end a text with")
        return encode(prompt + answer.removesuffix(eos) + eos)

    prompts = (Prompt("answers", whole(a)) for a in _in_time(answers, service.settings, "answers"))
    sequences = [each.ids for each in service.gather(prompts)]
    if not (first := shared_length(own, *sequences)):  # A token is only scored after another.
        sequences, first = [[opening_id(model), *ids] for ids in sequences], 1
    return TokenizedChoices(sequences, first, "")
