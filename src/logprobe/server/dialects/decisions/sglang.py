"""POST /v1/decisions, as SGLang has it."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from logprobe.api.decisions import (
    MOST_LEVELS,
    MOST_OPTIONS,
    WORDING_VERSION,
    Decision,
    Verdict,
    as_text,
    expected_level,
)
from logprobe.errors import RequestError
from logprobe.server.dialects.decisions.base import (
    DecisionFields,
    Described,
    Strict,
    Verdicts,
    check_distinct,
    option,
)
from logprobe.server.dialects.reply_parts import completion_usage, openai_error
from logprobe.server.http.context import Call
from logprobe.server.http.replies import ErrorFormat, PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Json, Many

router = Router("Decisions", ErrorFormat(openai_error, {"messages": "input"}))


class Identified(Strict):
    id: str = Field(min_length=1)
    question: Described


class YesNo(Identified):
    type: Literal["yes_no"]
    yes: Described | None = None
    no: Described | None = None

    def options(self) -> dict[str, str]:
        return {"yes": as_text(self.yes), "no": as_text(self.no)}


class Option(Strict):
    name: str = Field(min_length=1)
    description: Described | None = None


class OptionChoice(Identified):
    type: Literal["choice"]
    options_: Many[Option] = Field(alias="options", min_length=2, max_length=MOST_OPTIONS)

    def options(self) -> dict[str, str]:
        check_distinct("questions.options", (each.name for each in self.options_))
        return {each.name: option(each.name, each.description) for each in self.options_}


class Scale(Identified):
    type: Literal["score"]
    levels: Many[Described] = Field(min_length=2, max_length=MOST_LEVELS)

    def options(self) -> dict[str, str]:
        return {str(number): as_text(level) for number, level in enumerate(self.levels)}


Question = Annotated[YesNo | OptionChoice | Scale, Field(discriminator="type")]


class SglangDecisionsBody(DecisionFields):
    input: Described
    questions: Many[Question] = Field(min_length=1)
    temperature: float = Field(1.0, ge=1e-5)
    prompt_format_version: int = WORDING_VERSION
    return_prompt_token_ids: bool = False

    def answer(self, question: Question, verdict: Verdict) -> Json:
        choice, names = verdict.choice, list(question.options())
        weights = np.exp((choice.logprobs - choice.logprobs.max()) / self.temperature)
        shares = (weights / weights.sum()).tolist()
        answer = {
            "type": question.type,
            "probabilities": dict(zip(names, shares, strict=True)),
            "label_mass": choice.label_mass,
            **({"choice": names[choice.index]} if question.type == "choice" else {}),
            **({"score": expected_level(shares)} if question.type == "score" else {}),
        }
        if not self.return_prompt_token_ids:
            return answer
        if any(score.token_count != 1 for score in choice.scores):
            problem = f"a label of {question.id:.80} is several tokens, which the reply cannot list"
            raise RequestError("return_prompt_token_ids", problem)
        labels = [int(score.token_ids[0]) for score in choice.scores]
        return answer | {"prompt_token_ids": verdict.prompt_ids, "label_token_ids": labels}


@router.post(
    "/sglang/v1/decisions",
    body=SglangDecisionsBody,
    example={
        "input": "It broke after two days.",
        "questions": [{"id": "complaint", "type": "yes_no", "question": "Is this a complaint?"}],
    },
)
def decisions(call: Call, body: SglangDecisionsBody) -> PendingReply:
    """Ask questions about one input, in SGLang's shapes."""
    if body.prompt_format_version != WORDING_VERSION:
        problem = f"this server has its own wording, whose version is {WORDING_VERSION}"
        raise RequestError("prompt_format_version", problem)
    check_distinct("questions.id", (question.id for question in body.questions))

    def word(found: Verdicts) -> Json:
        pairs = zip(body.questions, found.each, strict=True)
        return {
            "object": "decisions",
            "model": found.model,
            "prompt_format_version": WORDING_VERSION,
            "answers": {question.id: body.answer(question, verdict) for question, verdict in pairs},
            "usage": completion_usage(found.input_tokens, 0, found.cached_tokens),
        }

    asked = [Decision(q.type, as_text(q.question), [*q.options().values()]) for q in body.questions]
    return body.start(call, body.input, asked, word)
