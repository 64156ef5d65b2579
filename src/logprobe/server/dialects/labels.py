"""The logprobs of some ids as the next token, for SGLang's and vLLM's scoring routes."""

from collections.abc import Sequence

from logprobe.engine import Update
from logprobe.program.arrays import Floats
from logprobe.server.dialects.reply_parts import Usage, refuse_aborted
from logprobe.server.http.schemas import Json
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt


def label_options(ids: Sequence[int], salt: str | None, priority: int = 0) -> Options:
    """Asks for one token, which is never shown."""
    return Options(
        cache_salt=salt,
        priority=priority,
        max_tokens=1,
        temperature=0,
        logprobs=0,
        logprob_token_ids=ids,
        logprobs_mode="raw_logprobs",
    )


def label_logprobs(updates: Sequence[Update]) -> list[Floats]:
    refuse_aborted(updates)
    return [update.scores.chosen[0] for update in updates if update.scores is not None]


def prompt_usage(prompts: Sequence[Prompt], updates: Sequence[Update]) -> Json:
    return Usage(prompts).total([Update(u.index, cached_tokens=u.cached_tokens) for u in updates])
