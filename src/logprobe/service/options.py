"""What a caller can ask of a generation, in one vocabulary for all interfaces."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from logprobe.service.settings import LogprobsMode
from logprobe.text.grammar import Grammar
from logprobe.text.replies.formats import Layout


def _between(low: float, high: float) -> Any:
    """Declares a number that goes to the sampler. If it is None, the model's default can apply."""
    return field(default=None, metadata={"range": (low, high)})


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The one list of sampling options, under vLLM's names.

    Python's `generate` takes all of them. A dialect passes on those that its body has.
    """

    max_tokens: int | None = None  # If given, it must fit the context.
    min_tokens: int = 0
    temperature: float | None = _between(0, 1e30)
    top_p: float | None = _between(1e-30, 1)
    top_k: int | None = _between(-1, math.inf)
    min_p: float | None = _between(0, 1)
    repetition_penalty: float | None = _between(1e-30, 1e30)
    presence_penalty: float | None = _between(-2, 2)
    frequency_penalty: float | None = _between(-2, 2)
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True


SAMPLING_OPTIONS = {option.name: option.type for option in fields(SamplingOptions)}
SAMPLER_RANGES: dict[str, tuple[float, float]] = {
    option.name: option.metadata["range"] for option in fields(SamplingOptions) if option.metadata
}


@dataclass(frozen=True, kw_only=True)
class Options(SamplingOptions):
    """The sampling options, and all else that decides what is computed for a prompt."""

    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    stream: bool = False
    priority: int = 0
    cache_salt: str | None = None
    grammar: Grammar | None = None
    layout: Layout | None = None  # If it has reasoning, the grammar and the stops wait for its end.
    logits_processors: Sequence[str | Mapping[str, Any]] = ()

    # How an interface fills in what is left out, and treats special tokens.
    model_defaults: bool = False  # Whether the model's generation config gives the defaults.
    default_max_tokens: int | None = None  # It is shortened to fit. None is all the room left.
    stops_see_special_tokens: bool = False  # Also those that the text leaves out.
    show_stop_token: bool = False  # With `include_stop_str_in_output`: also a special one.
    shown_tokens: Sequence[str] = ()  # Special tokens that a parser needs to see.

    # The number of alternatives to report, -1 for all; None for no logprobs.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    first_scored: int = 1
    logprob_token_ids: Sequence[int] = ()
    prompt_logprob_token_ids: Sequence[int] = ()
    pools_prompt_token_ids: bool = False  # Then those ids have one value, for all together.
    # In their place, other ids for each scored position of the prompt. -1 stands for none.
    prompt_id_rows: Sequence[Sequence[int]] | None = None
    first_routed: int | None = None  # The first position whose experts are reported, if any.
    ranks: bool = False
    entropy: bool = False
    kept_sets: bool = False
    kept_logprobs: bool = False  # Of the kept sets' ids, among themselves.
    logprobs_mode: LogprobsMode | None = None
    tempered_by_default: bool = False  # For the output, if no mode is set anywhere.
    hidden_states: Literal["all", "last"] | None = None

    @property
    def entries(self) -> int:
        """About how many items its lists have, of which checking it makes a copy."""
        stops = sum(1 + len(stop) // 16 for stop in self.stop)
        return stops + len(self.stop_token_ids) + len(self.logit_bias)
