"""The questions about how likely given tokens are."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from logprobe.api.inputs import as_input, as_messages, as_prompt, holds_messages, is_batch, plain
from logprobe.api.questions.base import Detailed, Templated, as_count, as_flag, as_text, read
from logprobe.api.results import ConversationScore, Perplexity, Score
from logprobe.api.runtime import Detail, Runtime, Work
from logprobe.api.runtime.scored import TokenScores
from logprobe.errors import RequestError
from logprobe.program.arrays import Floats
from logprobe.service.chat import Chat, chat_prompt, render_chat
from logprobe.service.continuations import Input, TokenizedChoices, opening_id, tokenize_choices
from logprobe.service.conversations import tokenize_answers, tokenize_turns
from logprobe.service.prompts import check_ids, tokenized
from logprobe.text.template import Message

Windows = Iterator[tuple[list[int], int]]  # Each with the position from which it is scored.


def with_opening(runtime: Runtime, ids: list[int]) -> list[int]:
    """Puts a token before a text that has no BOS, so that its first token can be scored."""
    opening = opening_id(runtime.model)
    return ids if ids[:1] in ([], [opening]) else [opening, *ids]


def window_size(runtime: Runtime, window: int | None) -> int:
    if window is not None and not 2 <= window <= runtime.longest:
        raise RequestError("window", f"must be from 2 to {runtime.longest}, and is {window}")
    return window or runtime.longest


def sliding_windows(ids: list[int], window: int, stride: int | None) -> Windows:
    """Scores each token but the first once, in the first window that reaches it."""
    stride = window // 2 if stride is None else stride
    if not 1 <= stride <= window:
        raise RequestError("stride", f"must be from 1 to the window, {window}, and is {stride}")
    stride = min(stride, window - 1)
    yield ids[:window], 1
    for start in range(stride, len(ids) - window + stride, stride):
        yield ids[start : start + window], window - stride


def _rolling_windows(ids: list[int], window: int) -> Windows:
    """As lm-eval's: each predicts `window` tokens, and the last reaches back to be as long."""
    for done in range(0, len(ids) - 1, window):
        end = min(done + window, len(ids) - 1)
        start = max(0, end - window)
        yield ids[start : end + 1], done + 1 - start


def long_ids(runtime: Runtime, text: Input) -> list[int]:
    """Tokenizes a text of any length, or checks its ids."""
    if isinstance(text, str):
        limits = runtime.service.settings.limits
        text = tokenized(runtime.model, limits, "text", text, True, False).ids if text else []
    if not text:
        raise RequestError("text", "must not be empty")
    check_ids(runtime.model, "text", text)
    return text


@dataclass(kw_only=True)
class Text(Detailed[Score], Templated[Score], name="text"):
    """The tokens of a text after its first. In windows, the answer is a `Perplexity`."""

    text: Input = read(as_input)
    bos: bool = read(as_flag, False)
    windowed: bool = read(as_flag, False)
    window: int | None = read(as_count, None)
    stride: int | None = read(as_count, None)
    rolling: bool = read(as_flag, False)

    def plan(self, runtime: Runtime) -> Work[Score]:
        model, maker = runtime.require("generate"), runtime.maker(self.detail)
        text = self.source(self.text)
        whole = self.window is None and self.stride is None and not (self.windowed or self.rolling)
        ids = runtime.encode(text, "text") if whole else long_ids(runtime, text)
        window, unwritten = window_size(runtime, self.window), 0
        if self.rolling:
            if self.stride is not None:
                raise RequestError("stride", "rolling windows have none: each follows the last")
            added = model.tokenizer.frame().opening if isinstance(text, str) else []
            unwritten = len(added) if ids[: len(added)] == added else 0
            windows = _rolling_windows(ids := [opening_id(model), *ids], window)
        else:
            ids = with_opening(runtime, ids) if self.bos else ids
            windows = iter([(ids, 1)]) if whole else sliding_windows(ids, window, self.stride)
        return runtime.scores(windows, self.detail).then(
            lambda found: maker.ending(
                Score if whole else Perplexity, ids, TokenScores.join(found), unwritten
            )
        )


def _as_inputs(value: Any, name: str) -> list[Input]:
    if not is_batch(value := plain(value)):
        raise RequestError(name, "each context needs a list of texts, or of lists of ids")
    return [as_input(each, name) for each in value]


def choice_scores(
    runtime: Runtime, groups: list[TokenizedChoices], detail: Detail, field: str, **options: Any
) -> Work[list[list[Score]]]:
    """Scores the choices of each of some contexts, all in one job."""
    maker = runtime.maker(detail)

    def finish(found: list[TokenScores]) -> list[list[Score]]:
        rest = iter(found)
        return [
            [maker.ending(Score, ids, next(rest), overlap=own.overlap) for ids in own.sequences]
            for own in groups
        ]

    sequences = ((ids, own.first_scored) for own in groups for ids in own.sequences)
    return runtime.scores(sequences, detail, field, **options).then(finish)


def _choice_scores(
    runtime: Runtime, choices: TokenizedChoices, detail: Detail, field: str, context_field: str
) -> Work[list[Score]]:
    # If the two are too long together, the longer one is at fault.
    longer = field if max(map(len, choices.sequences)) > 2 * choices.first_scored else context_field
    return choice_scores(runtime, [choices], detail, longer).then(lambda found: found[0])


@dataclass(kw_only=True)
class Continuations(Detailed[list[Score]], Templated[list[Score]], name="continuations"):
    """Each of `choices`, or one `continuation`, after a text or where an answer would begin."""

    context: Input | list[Message] = read(as_prompt)
    choices: list[Input] | None = read(_as_inputs, None)
    continuation: Input | None = read(as_input, None)
    separator: str | None = read(as_text, None)

    def plan(self, runtime: Runtime) -> Work[list[Score]]:
        model, service = runtime.require("generate"), runtime.service
        if self.continuation is None:
            field, endings = "choices", self.choices or []
        elif self.choices is None:
            field, endings = "continuation", [self.continuation]
        else:
            raise RequestError("choices", "it cannot be combined with continuation")
        if is_chat := isinstance(context := self.source(self.context), Chat):
            context = render_chat(model, service.settings, context)
        choices = tokenize_choices(
            service, model, context, endings, field, self.separator, not is_chat, is_chat
        )
        return _choice_scores(runtime, choices, self.detail, field, "context")


def _as_answers(value: Any, name: str) -> list[Input | list[Message]]:
    if not (is_batch(value := plain(value)) and value):
        raise RequestError(name, "must be a list of texts, or of lists of messages")
    if [] in (answers := [as_prompt(each, name) for each in value]):
        raise RequestError(name, "one of them is an empty list")
    return answers


def _as_text_or_messages(value: Any, name: str) -> str | list[Message]:
    value = plain(value)
    return as_messages(value, name) if holds_messages(value) else as_text(value, name)


@dataclass(kw_only=True)
class Answers(Detailed[list[Score]], Templated[list[Score]], name="answers"):
    """Whole answers to a prompt, each with its end-of-turn token or EOS, as DPO scores them."""

    prompt: str | list[Message] | None = read(_as_text_or_messages, None)
    answers: list[Input | list[Message]] = read(_as_answers)

    def plan(self, runtime: Runtime) -> Work[list[Score]]:
        model = runtime.require("generate")
        prompt, answers = self._divided()
        choices = tokenize_answers(runtime.service, model, self.source(prompt), answers)
        return _choice_scores(runtime, choices, self.detail, "answers", "prompt")

    def _divided(self) -> tuple[Any, list[Any]]:
        """Takes the prompt from the answers, if they begin with it themselves."""
        prompt, answers = self.prompt, list[Any](self.answers)
        turns = all(map(holds_messages, answers))
        if holds_messages(prompt) or (prompt is not None and not turns):
            return prompt, answers
        if not (turns or all(isinstance(answer, str) for answer in answers)):
            raise RequestError("prompt", "it is needed, unless the answers all begin with it")
        columns, last = zip(*answers, strict=False), max(min(map(len, answers)) - 1, 0)
        shared = next((at for at, row in enumerate(columns) if row.count(row[0]) < len(row)), last)
        if not turns and answers[0][:shared].endswith(" "):
            shared -= 1
        if not shared:
            if prompt is None:
                raise RequestError("prompt", "it is needed, since the answers do not begin alike")
            return as_messages(prompt), answers
        return answers[0][:shared], [answer[shared:] for answer in answers]


@dataclass(kw_only=True)
class Turns(Detailed[ConversationScore], Templated[ConversationScore], name="turns"):
    """The assistant's turns of a conversation."""

    messages: list[Message] = read(as_messages)

    def plan(self, runtime: Runtime) -> Work[ConversationScore]:
        model, maker = runtime.require("generate"), runtime.maker(self.detail)
        found = tokenize_turns(model, runtime.service.settings, self.chat(self.messages))
        return runtime.scores([(found.ids, found.turns[0].start)], self.detail, "messages").then(
            lambda scored: maker.conversation(found.ids, found.turns, scored[0])
        )


@dataclass(kw_only=True)
class NextToken(Templated[Floats], name="next_token"):
    """The logprob of every token of the vocabulary, after a context."""

    context: Input | list[Message] = read(as_prompt)

    def plan(self, runtime: Runtime) -> Work[Floats]:
        model = runtime.require("generate")
        if isinstance(context := self.source(self.context), Chat):
            ids = chat_prompt(model, runtime.service.settings, context).ids
        else:
            ids = runtime.encode(context, "context") or [opening_id(model)]
        every = range(model.vocab_size)
        return runtime.scores(
            [([*ids, 0], len(ids))], Detail(), "context", prompt_logprob_token_ids=every
        ).then(lambda found: found[0].scores.chosen[0])
