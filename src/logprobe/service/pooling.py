"""Rewards, classes and embeddings: which positions a head reads, and what is made of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.program.arrays import Floats
from logprobe.service.chat import Chat, chat_prompt, plain_messages
from logprobe.service.loading.model import ServedModel
from logprobe.service.prompts import Prompt, adds_special_tokens, encode_text
from logprobe.service.settings import Settings
from logprobe.text.tokenizer import Side

_STEP_TOKEN = "<extra_0>"


def default_side(model: ServedModel) -> Side:
    """The side at which an input is truncated by default.

    A decoder's verdict is on its last tokens, and an encoder is trained on the first.
    """
    named = model.head.embedding.truncation_side if model.head.embedding else None
    return named or ("left" if model.program.causal else "right")


def _instruction(model: ServedModel, name: str | None) -> str:
    """The text that sentence-transformers puts before an input: the one named, or its default."""
    embedding = model.head.embedding
    if name is None:
        return embedding.default_prompt if embedding else ""
    if not embedding or name not in embedding.prompts:
        known = ", ".join(embedding.prompts if embedding else ()) or "none"
        raise RequestError("prompt_name", f"{model.name} has no prompt {name}; it has {known}")
    return embedding.prompts[name]


def input_prompt(
    model: ServedModel,
    field: str,
    value: str | list[int] | tuple[str, ...],
    limit: int | None = None,
    side: Side | None = None,
    add_special_tokens: bool = True,
    prompt_name: str | None = None,
) -> Prompt:
    """Makes a prompt of ids, a text or a pair. Texts are truncated inside their frame."""
    side, tokenizer = side or default_side(model), model.tokenizer
    if isinstance(value, list):
        if prompt_name is not None:
            raise RequestError("prompt_name", "it goes before a text, and the input is token ids")
        return Prompt(field, value).truncated(limit, side)
    if model.head.embedding and model.head.embedding.needs_messages:
        raise RequestError(
            field, f"by its modality_config, {model.name} embeds conversations: send messages"
        )
    first, *others = (value,) if isinstance(value, str) else value
    instruction = _instruction(model, prompt_name)
    texts = [instruction + first, *others]
    framed = adds_special_tokens(model, texts[0], add_special_tokens, not model.program.causal)
    frame = tokenizer.frame(framed, len(texts))
    if limit is None:
        parts = [encode_text(model, field, text, False) for text in texts]
    else:
        parts = _truncate_longer_first(model, texts, limit - len(frame), side)
    prompt = Prompt(field, frame.around(*parts))
    if model.definition.segments > 1 and frame.second_segment is not None:
        second = len(frame.opening) + len(parts[0]) + frame.second_segment
        prompt = replace(prompt, second_segment=second)
    if instruction and model.head.embedding and not model.head.embedding.pools_prompt:
        skipped = len(frame.opening) + tokenizer.count(instruction)
        prompt = replace(prompt, first_pooled=min(skipped, len(prompt.ids) - 1))
    return prompt


def _truncate_longer_first(
    model: ServedModel, texts: list[str], room: int, side: Side
) -> list[list[int]]:
    if room < len(texts):
        raise RequestError("truncate_prompt_tokens", "it leaves no room for the text")
    parts = [model.tokenizer.keep(text, room, side) for text in texts]
    lengths = [len(part) for part in parts]
    if lengths == [room, room]:  # The longer one gets the odd token.
        lengths = [model.tokenizer.count(text) for text in texts]
    for done, at in enumerate(sorted(range(len(parts)), key=lengths.__getitem__)):
        share = room // (len(parts) - done)
        parts[at] = parts[at][-share:] if side == "left" else parts[at][:share]
        room -= len(parts[at])
    return parts


def conversation_prompt(
    model: ServedModel,
    settings: Settings,
    chat: Chat,
    limit: int | None = None,
    side: Side | None = None,
    add_special_tokens: bool = False,
) -> Prompt:
    """Makes the prompt of a conversation that is to be scored.

    With no template, the last message is the answer and those before it are the prompt.
    """
    if chat.messages and not (model.templates or chat.template):
        *asked, answer = (message["content"] for message in plain_messages(settings, chat))
        texts = ("\n".join(asked), answer) if asked else (answer,)
        return input_prompt(model, "messages", texts, limit, side)
    side, closing = side or default_side(model), model.head.closing_id
    ids = chat_prompt(model, settings, chat, add_special_tokens, limit, side).ids
    if closing is None:
        return Prompt("messages", ids)
    body = Prompt("messages", ids[:-1] if ids[-1:] == [closing] else ids)
    return Prompt("messages", [*body.truncated(limit and limit - 1, side).ids, closing])


def pair_prompt(
    model: ServedModel,
    settings: Settings,
    field: str,
    query: str,
    document: str,
    limit: int | None,
    side: Side | None,
    variables: Mapping[str, Any] | None = None,
) -> Prompt:
    """Makes a reranker's prompt.

    In a chat template only the document is truncated, by default at its end.
    """

    def prompt(text: str, most: int | None) -> Prompt:
        turns = [{"role": "user", "content": query}, {"role": "assistant", "content": text}]
        chat = Chat(turns, add_generation_prompt=False, variables=variables or {})
        return replace(conversation_prompt(model, settings, chat, most, side), field=field)

    if limit is None or not model.templates:
        return prompt(document, limit)
    count = len(model.tokenizer.keep(document, limit, side or "right")) or 1
    # Tokens can merge with the template's, so the only sure count is that of the whole.
    while count > 0:
        whole = prompt(model.tokenizer.shorten(document, count, side or "right"), 2 * limit + 1)
        if len(whole.ids) <= limit:
            return whole
        count -= len(whole.ids) - limit
    raise RequestError("truncate_prompt_tokens", "the query leaves no room for the document")


def positions(model: ServedModel, prompt: Prompt, each_token: bool) -> Sequence[int]:
    """The positions of a prompt at which the head's output is read."""
    head, ids = model.head, prompt.ids
    if head.pooling == "steps":
        tag = model.tokenizer.id_of(_STEP_TOKEN)
        if not (steps := [position for position, token in enumerate(ids) if token == tag]):
            raise RequestError(prompt.field, f"{model.name} needs {_STEP_TOKEN} after each step")
        return steps
    if each_token or head.pooling == "each":
        return range(len(ids))
    if head.pooling == "mean":
        return range(prompt.first_pooled, len(ids))
    if head.pooling == "first":
        return [prompt.first_pooled]
    return [next((p for p in reversed(range(len(ids))) if ids[p] != head.padding_id), 0)]


def normalized(model: ServedModel, update: Update) -> Update:
    """Applies the mean and the standard deviation that a reward model's config may have."""
    if not model.head.normalization or update.states is None:
        return update
    mean, deviation = np.array(model.head.normalization, np.float32)
    return replace(update, states=(update.states - mean) / deviation)


def has_rows(model: ServedModel) -> bool:
    """Whether its output is one row for each token or step, and not one for the input."""
    return model.head.pooling in ("each", "steps")


def reward(model: ServedModel, rows: Floats) -> Floats:
    """The head's raw output; for a process reward model, the probability that each step is good."""
    return softmax(rows)[:, 1] if model.head.pooling == "steps" else rows.ravel()


def softmax(values: Floats) -> Floats:
    weights = np.exp(values.astype(np.float64) - values.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True), np.float32)


def dot(first: Floats, second: Floats) -> float:
    """The dot product, exactly rounded, so that it is the same on every machine."""
    return math.fsum(first.astype(np.float64) * second)


def unit_length(values: Floats) -> Floats:
    rows = np.atleast_2d(values)
    lengths = [[math.sqrt(dot(row, row)) or 1.0] for row in rows]
    return np.asarray(rows / lengths, np.float32).reshape(values.shape)


def activated(model: ServedModel, values: Floats, wanted: bool | None = None) -> Floats:
    """Probabilities for a classifier, and unit length for an embedding, unless not `wanted`.

    By default an embedding is normalised if its folder says so, or says nothing.
    """
    if wanted is False:
        return values
    if model.head.embedding:
        return unit_length(values) if wanted or model.head.embedding.normalized else values
    if model.head.activation == "sigmoid":
        return softmax(np.stack([np.zeros_like(values), values], axis=-1))[..., 1]
    return softmax(values) if model.head.activation == "softmax" else values
