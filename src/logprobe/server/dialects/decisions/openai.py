"""POST /v1/decisions, as OpenAI and vLLM have it."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictStr

from logprobe.api.decisions import MOST_LEVELS, MOST_OPTIONS, Decision, Verdict, expected_level
from logprobe.server.dialects.common_fields import BOOKKEEPING
from logprobe.server.dialects.decisions.base import (
    DecisionFields,
    Strict,
    Verdicts,
    check_distinct,
    option,
)
from logprobe.server.dialects.reply_parts import openai_error, token_usage
from logprobe.server.http.context import Call
from logprobe.server.http.replies import ErrorFormat, PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Json, Many, Unread
from logprobe.text.history import text_of

router = Router("Decisions", ErrorFormat(openai_error, {"messages": "input"}))


class UserMessage(Strict):
    type: Literal["message"] = "message"
    role: Literal["user"]
    content: str | Many[Json]


class Named(Strict):
    instructions: str
    name: str | None = None


def _confidence(verdict: Verdict) -> float:
    """The best label's probability in the whole vocabulary."""
    return max(verdict.probabilities) * verdict.choice.label_mass


class Predicate(Named):
    type: Literal["predicate"]

    def decision(self) -> Decision:
        return Decision("yes_no", self.instructions, ["", ""])

    def answer(self, verdict: Verdict) -> Json:
        return {"probability": verdict.probabilities[0]}


class Value(Strict):
    value: StrictStr | StrictBool
    description: str = ""


class ValueChoice(Named):
    type: Literal["choice"]
    choices: Many[Value] = Field(min_length=2, max_length=MOST_OPTIONS)

    def decision(self) -> Decision:
        check_distinct("questions.choices", (each.value for each in self.choices))
        options = [option(each.value, each.description) for each in self.choices]
        return Decision("choice", self.instructions, options)

    def answer(self, verdict: Verdict) -> Json:
        pairs = zip(self.choices, verdict.probabilities, strict=True)
        return {
            "choice": self.choices[verdict.choice.index].value,
            "probabilities": [{"value": c.value, "probability": share} for c, share in pairs],
            "confidence": _confidence(verdict),
        }


class Level(Strict):
    label: str
    description: str = ""


class LevelScore(Named):
    type: Literal["score"]
    levels: Many[Level] = Field(min_length=2, max_length=MOST_LEVELS)

    def decision(self) -> Decision:
        levels = [option(level.label, level.description) for level in self.levels]
        return Decision("score", self.instructions, levels)

    def answer(self, verdict: Verdict) -> Json:
        rows = enumerate(zip(self.levels, verdict.probabilities, strict=True))
        return {
            "score": expected_level(verdict.probabilities),
            "probabilities": [
                {"value": number, "label": level.label, "probability": share}
                for number, (level, share) in rows
            ],
            "confidence": _confidence(verdict),
        }


Question = Annotated[Predicate | ValueChoice | LevelScore, Field(discriminator="type")]


class DecisionsBody(DecisionFields):
    unread = Unread(
        harmless=BOOKKEEPING,
        # SGLang's, whose questions have an id.
        refused=("return_prompt_token_ids", "prompt_format_version"),
        neutral={"temperature": (1,)},
    )
    input: str | Many[UserMessage]
    questions: Many[Question] = Field(min_length=1)

    def subject(self) -> str:
        if isinstance(self.input, str):
            return self.input
        return "\n\n".join(text_of({"content": message.content}) for message in self.input)


@router.post(
    "/v1/decisions",
    body=DecisionsBody,
    example={
        "input": "It broke after two days.",
        "questions": [{"type": "predicate", "instructions": "Is this a complaint?"}],
    },
)
def decisions(call: Call, body: DecisionsBody) -> PendingReply:
    """Ask questions about one input. Questions with an `id` are SGLang's."""

    def word(found: Verdicts) -> Json:
        answers = [
            question.pick("type", "name")
            | question.answer(verdict)
            | {"label_mass": verdict.choice.label_mass}
            for question, verdict in zip(body.questions, found.each, strict=True)
        ]
        usage = token_usage(found.input_tokens, found.cached_tokens, 0, 0)
        return {"model": found.model, "answers": answers, "usage": usage}

    return body.start(call, body.subject(), [each.decision() for each in body.questions], word)
