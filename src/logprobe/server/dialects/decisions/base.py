"""What the three shapes share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict

from logprobe.api.decisions import Decision, Verdict, as_text, plan_decisions
from logprobe.api.runtime import Runtime
from logprobe.engine import Update
from logprobe.errors import RequestError
from logprobe.server.dialects.common_fields import AdapterFields
from logprobe.server.dialects.reply_parts import input_versions, refuse_aborted
from logprobe.server.http.context import Call
from logprobe.server.http.replies import PendingReply
from logprobe.server.http.schemas import Body, Json, Unread
from logprobe.service.job import Job

Described = str | Json | list[Any]  # What is not text goes into the prompt as JSON.


class Strict(Body):
    """A part of a question. With a misspelled key it would ask something else."""

    model_config = ConfigDict(extra="forbid")


@dataclass(frozen=True)
class Verdicts:
    model: str
    each: list[Verdict]
    input_tokens: int  # Of all the prompts, each counted once.
    cached_tokens: int


class DecisionFields(AdapterFields):
    unread = Unread(refused=("read_kwargs", "joint", "images", "files", "audio", "videos"))
    chat_template_kwargs: Json = {}
    cache_salt: str | None = None
    priority: int = 0

    def start(
        self,
        call: Call,
        subject: Any,
        decisions: Sequence[Decision],
        word: Callable[[Verdicts], Json],
        system: str | None = None,
    ) -> PendingReply:
        runtime = Runtime(call.service, self.served(call, "generate"))
        options = self.pick("cache_salt", "priority")
        work = plan_decisions(
            runtime, as_text(subject), decisions, system, self.chat_template_kwargs, **options
        )

        def reply(updates: list[Update]) -> Json:
            refuse_aborted(updates)
            each, rest, cached = work.finish(updates), iter(updates), 0
            for verdict in each:  # One label's sequence computes the prompt for the others.
                own = [next(rest).cached_tokens for _ in verdict.tokens.sequences]
                cached += min(len(verdict.prompt_ids), *own)
            tokens = sum(len(verdict.prompt_ids) for verdict in each)
            found = Verdicts(runtime.model.name, each, tokens, cached)
            return word(found) | input_versions(updates)

        job = work.start()
        assert isinstance(job, Job)
        return PendingReply(job, reply)


def option(name: Any, description: Any) -> str:
    return ": ".join(filter(None, (as_text(name), as_text(description))))


def check_distinct(field: str, values: Iterable[Any]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise RequestError(field, f"{value!r:.60} is there twice")
        seen.add(value)
