"""Questions about one input that a chat model answers with a label. `choose` reads the labels."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from string import ascii_uppercase
from typing import Any, Literal

from logprobe.api.questions.scores import choice_scores
from logprobe.api.results import Choice, decide
from logprobe.api.runtime import Detail, Runtime, Work
from logprobe.errors import RequestError
from logprobe.service.chat import Chat, answer_opening
from logprobe.service.continuations import TokenizedChoices, tokenize_choices
from logprobe.service.prompts import Prompt

# Raise this with any change to the prompt or the labels. It is far from the upstreams' numbers,
# so that a client which has pinned their wording is refused.
WORDING_VERSION = 1001
MOST_OPTIONS, MOST_LEVELS = 255, 10
Kind = Literal["yes_no", "choice", "score"]
_REQUESTS: dict[Kind, str] = {
    "yes_no": "Reply with Yes or No, and nothing else.",
    "choice": "Reply with the label of the best option, and nothing else.",
    "score": "Reply with the number of the level that fits best, and nothing else.",
}


def as_text(value: Any) -> str:
    """Gives a text as it is, nothing for None, and any other value in JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Decision:
    kind: Kind
    question: str
    options: Sequence[str]  # What each label stands for. For yes and no, these can be empty.

    @property
    def labels(self) -> list[str]:
        if self.kind == "yes_no":
            return ["Yes", "No"]
        if self.kind == "score":
            return list(map(str, range(len(self.options))))
        # All have one length, since a label that begins another would take its probability too.
        letters = product(ascii_uppercase, repeat=1 + (len(self.options) > len(ascii_uppercase)))
        return list(map("".join, islice(letters, len(self.options))))

    def worded(self, subject: str) -> str:
        """Writes the user's message. The input comes first, so that all its questions share it."""
        pairs = zip(self.labels, self.options, strict=True)
        options = "\n".join(f"{label}) {option}" for label, option in pairs if option)
        return "\n\n".join(filter(None, (subject, self.question, options, _REQUESTS[self.kind])))


@dataclass(frozen=True)
class Verdict:
    choice: Choice
    tokens: TokenizedChoices

    @property
    def probabilities(self) -> list[float]:
        return list(self.choice.probabilities.tolist())

    @property
    def prompt_ids(self) -> list[int]:
        return self.tokens.sequences[0][: self.tokens.first_scored]


def expected_level(probabilities: Sequence[float]) -> float:
    return math.fsum(level * share for level, share in enumerate(probabilities))


def plan_decisions(
    runtime: Runtime,
    subject: str,
    decisions: Sequence[Decision],
    system: str | None,
    variables: Mapping[str, Any],
    **options: Any,
) -> Work[list[Verdict]]:
    """Plans one job for all the questions. `options` are further `Options`."""
    model, service = runtime.require("generate"), runtime.service
    if variables.get("enable_thinking"):
        problem = "a label is read at once, so enable_thinking must be off"
        raise RequestError("chat_template_kwargs", problem)
    opening = [{"role": "system", "content": system}] if system else []
    chat = Chat([], variables={**variables, "enable_thinking": False})
    tokenized = list[TokenizedChoices]()

    def prompts() -> Iterator[Prompt]:
        for decision in decisions:
            messages = [*opening, {"role": "user", "content": decision.worded(subject)}]
            context = answer_opening(model, service.settings, replace(chat, messages=messages))
            labels, field = decision.labels, "messages"
            tokenized.append(
                tokenize_choices(service, model, context, labels, field, None, False, True)
            )
            yield from (Prompt(field, ids) for ids in tokenized[-1].sequences)

    service.gather(prompts())  # It stops them as soon as they are over a limit.
    return choice_scores(runtime, tokenized, Detail(), "messages", **options).then(
        lambda found: [
            Verdict(decide(decision.labels, scores), own)
            for decision, scores, own in zip(decisions, found, tokenized, strict=True)
        ]
    )
