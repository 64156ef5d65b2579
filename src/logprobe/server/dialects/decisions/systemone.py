"""POST /v1/systemone. A reply has the keys of vLLM's, SGLang's and llama.cpp's."""

import math
import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from logprobe.api.decisions import (
    MOST_LEVELS,
    MOST_OPTIONS,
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
    option,
)
from logprobe.server.dialects.reply_parts import openai_error
from logprobe.server.http.context import Call
from logprobe.server.http.replies import ErrorFormat, PendingReply
from logprobe.server.http.routing import Router
from logprobe.server.http.schemas import Json, Many, Unread

router = Router("Decisions", ErrorFormat(openai_error, {"messages": "state"}))
_MOST_QUESTIONS = 1000
_MEDIA_PARTS = ("image_url", "input_audio")


def _lead(shares: list[float]) -> float:
    """How far the best option is ahead of a guess: 0 if all are alike, 1 if it is certain."""
    count = len(shares)
    return 1.0 if count == 1 else min(1.0, max(0.0, (count * max(shares) - 1) / (count - 1)))


def _closeness(shares: list[float], best: int) -> float:
    """How near the levels lie to the best one: 0 if as far as an even spread is from its middle."""
    count = len(shares)
    distance = math.fsum(share * abs(level - best) for level, share in enumerate(shares))
    even = math.fsum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return 1.0 if count == 1 else max(0.0, 1 - distance / even)


class Instructed(Strict):
    instructions: Described | None = None


class Sides(Strict):
    true: Described | None = None
    false: Described | None = None


class Noul(Instructed):
    type: Literal["noul"]
    criteria: Sides | None = None

    def decision(self) -> Decision:
        sides = self.criteria or Sides()
        question, options = as_text(self.instructions), [as_text(sides.true), as_text(sides.false)]
        if not "".join([question, *options]).strip():
            raise RequestError("questions", "a noul needs instructions or criteria")
        return Decision("yes_no", question, options)

    def answer(self, verdict: Verdict) -> Json:
        yes, no = shares = verdict.probabilities
        return {"noul": yes, "probabilities": {"yes": yes, "no": no}, "confidence": _lead(shares)}


class CriteriaChoice(Instructed):
    type: Literal["choice"]
    criteria: dict[str, Any] = Field(min_length=1, max_length=MOST_OPTIONS)

    def decision(self) -> Decision:
        options = [option(*pair) for pair in self.criteria.items()]
        return Decision("choice", as_text(self.instructions), options)

    def answer(self, verdict: Verdict) -> Json:
        return {
            "choice": list(self.criteria)[verdict.choice.index],
            "probabilities": dict(zip(self.criteria, verdict.probabilities, strict=True)),
            "confidence": _lead(verdict.probabilities),
        }


class CriteriaScore(Instructed):
    type: Literal["score"]
    criteria: Many[Any] = Field(min_length=1, max_length=MOST_LEVELS)

    def decision(self) -> Decision:
        return Decision("score", as_text(self.instructions), list(map(as_text, self.criteria)))

    def answer(self, verdict: Verdict) -> Json:
        shares = verdict.probabilities
        return {
            "score": expected_level(shares),
            "legend": {str(number): level for number, level in enumerate(self.criteria)},
            "probabilities": {str(number): share for number, share in enumerate(shares)},
            "confidence": _closeness(shares, verdict.choice.index),
        }


Question = Annotated[Noul | CriteriaChoice | CriteriaScore, Field(discriminator="type")]


class SystemOneBody(DecisionFields):
    unread = Unread(
        refused=("prompt_format_version", "return_prompt_token_ids", "packing", "assets"),
        neutral={"temperature": (1,), "long_mode": ("full",)},
    )
    state: Any
    questions: dict[str, Question] = Field(min_length=1)
    instructions: str | None = None
    request_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _count_questions(cls, data: Any) -> Any:
        """Unlike a list, an object gets an error for each of its bad values."""
        questions = data.get("questions") if isinstance(data, dict) else None
        if isinstance(questions, dict) and len(questions) > _MOST_QUESTIONS:
            raise RequestError("questions", f"there are over {_MOST_QUESTIONS}")
        return data

    def check_state(self) -> None:
        """Refuses a conversation with media, which llama.cpp would show to the model."""
        messages = self.state.get("messages") if isinstance(self.state, dict) else self.state
        for message in messages if isinstance(messages, list) else ():
            parts = message.get("content") if isinstance(message, dict) else None
            for part in parts if isinstance(parts, list) else ():
                if isinstance(part, dict) and part.get("type") in _MEDIA_PARTS:
                    raise RequestError("state", f"content of type {part['type']} is not supported")


@router.post(
    "/v1/systemone",
    body=SystemOneBody,
    example={
        "state": "It broke after two days.",
        "questions": {"complaint": {"type": "noul", "instructions": "Is this a complaint?"}},
    },
)
def systemone(call: Call, body: SystemOneBody) -> PendingReply:
    """Ask questions about one state, in System One's shapes."""
    body.check_state()

    def word(found: Verdicts) -> Json:
        answers, diagnostics = {}, {}
        for (name, question), verdict in zip(body.questions.items(), found.each, strict=True):
            mass, greedy = verdict.choice.label_mass, (s.is_greedy for s in verdict.choice.scores)
            answers[name] = {
                "type": question.type,
                **question.answer(verdict),
                "x_label_mass": mass,
            }
            diagnostics[name] = {"label_mass": mass, "argmax_is_label": any(greedy)}
        return {
            "id": f"decision-{body.request_id or uuid.uuid4().hex}",
            "object": "structured_decision",
            "created": int(time.time()),
            "model": found.model,
            "answers": answers,
            "diagnostics": diagnostics,
            "usage": {"input_tokens": found.input_tokens, "output_tokens": 0},
        }

    asked = [question.decision() for question in body.questions.values()]
    return body.start(call, body.state, asked, word, body.instructions)
