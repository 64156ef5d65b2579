"""Rewards, classes and embeddings: which positions a head reads, and what is made of them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from logprobe.backends.step import Floats
from logprobe.errors import RequestError
from logprobe.service.model import ServedModel
from logprobe.service.prompts import (
    Chat,
    Prompt,
    Side,
    chat_prompt,
    has_bos,
    plain_message,
)
from logprobe.service.settings import Settings

_STEP_TOKEN = "<extra_0>"


def default_side(model: ServedModel) -> Side:
    """A decoder's verdict is on its last tokens, and an encoder is trained on the first."""
    return "left" if model.program.causal else "right"


def input_prompt(
    model: ServedModel,
    field: str,
    value: str | list[int] | tuple[str, ...],
    limit: int | None = None,
    side: Side | None = None,
    add_special_tokens: bool = True,
) -> Prompt:
    """From ids, one text, or a pair of texts."""
    side = side or default_side(model)
    if isinstance(value, list):
        return Prompt(field, value).truncated(limit, side)
    texts = (value,) if isinstance(value, str) else value
    if model.program.causal and has_bos(model, texts[0]):
        add_special_tokens = False
    encoding = model.tokenizer.encode_within(texts, limit, side, add_special_tokens)
    prompt = Prompt(field, encoding.ids)
    if model.definition.segments > 1 and 1 in (kinds := encoding.type_ids):
        return replace(prompt, second_segment=kinds.index(1))
    return prompt


def conversation_prompt(
    model: ServedModel,
    settings: Settings,
    chat: Chat,
    limit: int | None = None,
    side: Side | None = None,
    add_special_tokens: bool = False,
) -> Prompt:
    """With no template, the last message is the answer and those before it are the prompt."""
    if chat.messages and not (model.templates or chat.template):
        *asked, answer = (plain_message(message)["content"] for message in chat.messages)
        texts = ("\n".join(asked), answer) if asked else (answer,)
        return input_prompt(model, "messages", texts, limit, side)
    ids = chat_prompt(model, settings, chat, add_special_tokens).ids
    closing = model.head.closing_id
    if closing is None:
        return Prompt("messages", ids).truncated(limit, side or default_side(model))
    body = Prompt("messages", ids[:-1] if ids[-1:] == [closing] else ids)
    body = body.truncated(limit and limit - 1, side or default_side(model))
    return Prompt("messages", [*body.ids, closing])


def positions(model: ServedModel, prompt: Prompt, each_token: bool) -> Sequence[int]:
    head, ids = model.head, prompt.ids
    if head.pooling == "steps":
        tag = model.tokenizer.id_of(_STEP_TOKEN)
        if not (steps := [position for position, token in enumerate(ids) if token == tag]):
            raise RequestError(prompt.field, f"{model.name} needs {_STEP_TOKEN} after each step")
        return steps
    if each_token or head.pooling in ("each", "mean"):
        return range(len(ids))
    if head.pooling == "first":
        return [0]
    return [next((p for p in reversed(range(len(ids))) if ids[p] != head.padding_id), 0)]


def has_rows(model: ServedModel) -> bool:
    """Whether its output is one row for each token or step, and not one for the input."""
    return model.head.pooling in ("each", "steps")


def pooled(model: ServedModel, rows: Floats) -> Floats:
    """One vector for the input. Rows that are the output themselves lie one after another."""
    if model.head.pooling != "mean":
        return rows.ravel()
    return np.asarray(np.cumsum(rows, axis=0, dtype=np.float64)[-1] / len(rows), np.float32)


def reward(model: ServedModel, rows: Floats) -> Floats:
    """The head's raw output; for a process reward model, the probability that each step is good."""
    return softmax(rows)[:, 1] if model.head.pooling == "steps" else pooled(model, rows)


def softmax(values: Floats) -> Floats:
    weights = np.exp(values.astype(np.float64) - values.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True), np.float32)


def dot(first: Floats, second: Floats) -> float:
    """Exactly rounded, so that it is the same on every machine."""
    return math.fsum(first.astype(np.float64) * second)


def activated(model: ServedModel, values: Floats) -> Floats:
    """Probabilities for a classifier, and unit length for an embedding."""
    if model.head.task == "embed":
        rows = np.atleast_2d(values)
        lengths = [[math.sqrt(dot(row, row)) or 1.0] for row in rows]
        return np.asarray(rows / lengths, np.float32).reshape(values.shape)
    if model.head.activation == "sigmoid":
        return softmax(np.stack([np.zeros_like(values), values], axis=-1))[..., 1]
    return softmax(values) if model.head.activation == "softmax" else values
