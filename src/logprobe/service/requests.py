"""Turns prompts and checked options into the engine's requests."""

import secrets
import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace

from logprobe.engine import Request, Update
from logprobe.service.checked_options import CheckedOptions
from logprobe.service.loading.model import ServedModel
from logprobe.service.processors import load_processor
from logprobe.service.prompts import Prompt


def build_request(
    model: ServedModel,
    prompt: Prompt,
    deliver: Callable[[Update], None],
    priority: int,
    salt: str | None,
) -> Request:
    """Builds the request that computes a prompt. The caller adds what it wants of the result.

    Every request is made here, so that none can miss what its cache entries are known by.
    """
    return Request(
        model=model.model_id,
        prompt=prompt.keys(),
        deliver=deliver,
        priority=priority,
        salt=salt,
        adapter=model.adapter,
        embeddings=prompt.embeddings,
        second_segment=prompt.second_segment,
        final_target=prompt.final_target,
    )


def sample_requests(
    checked: CheckedOptions,
    prompt: Prompt,
    max_tokens: int,
    first_index: int,
    deliver: Callable[[Update], None],
) -> list[Request]:
    """Builds a request for each sample of a prompt. Sample j uses the seed plus j."""
    options, settings = checked.options, checked.settings
    seed = secrets.randbits(52) if options.seed is None else options.seed
    most_kept = max(1, settings.limits.max_reply_values // checked.width)
    pattern = settings.logits_processor_pattern
    shared = build_request(checked.model, prompt, deliver, options.priority, options.cache_salt)
    shared.prompt_id_rows, shared.first_routed = checked.id_rows(), options.first_routed
    return [
        replace(
            shared,
            index=first_index + sample,
            samples=0 if sample else checked.width,
            stream=options.stream,
            prompt_logprob_spec=checked.prompt_logprob_spec,
            first_scored=options.first_scored,
            state_positions=checked.state_positions(prompt, max_tokens),
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            seed=(seed + sample) % 2**64,
            sampling=checked.sampling,
            logprob_spec=checked.logprob_spec,
            most_kept=most_kept if options.kept_sets else 0,
            kept_logprobs=options.kept_logprobs,
            stop_ids=checked.stop_ids,
            allowed=checked.allowed,
            banned_sequences=checked.banned_sequences,
            processors=[load_processor(spec, pattern) for spec in options.logits_processors],
            transcript=checked.transcript(prompt),
            constraint=checked.matcher.copy() if checked.matcher else None,
        )
        for sample in range(checked.width)
    ]


Fitted = tuple[Prompt, CheckedOptions, int]


def fit_reply(
    pairs: Sequence[tuple[Prompt, CheckedOptions]], limit: int
) -> tuple[list[Fitted], int]:
    """Each prompt with its limit on new tokens, and the values that the reply can come to.

    Limits that the request leaves open are the largest with which it stays within `limit`.
    """

    def within(affordable: int) -> tuple[list[Fitted], int]:
        fitted = [(p, checked, checked.max_tokens(p, affordable)) for p, checked in pairs]
        return fitted, sum(checked.reply_values(p, tokens) for p, checked, tokens in fitted)

    fitted, values = within(sys.maxsize)
    if values <= limit:
        return fitted, values

    def total(most: int) -> int:
        return sum(
            checked.reply_values(prompt, min(tokens, most) if checked.is_open_ended else tokens)
            for prompt, checked, tokens in fitted
        )

    longest = max(tokens if checked.is_open_ended else 0 for _, checked, tokens in fitted)
    return within(max(1, bisect_right(range(longest + 1), limit, key=total) - 1))
