"""One step's work for a back end. A slot is block * block_tokens + the place in that block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from logprobe.program.arrays import Bitmask, Floats, Ints
from logprobe.program.scores import LogprobSpec, Scores

# What sampling gives in place of a token.
NOT_FINITE = -1
NOTHING_ALLOWED = -2
NO_SECOND_SEGMENT = 2**31 - 1


@dataclass(frozen=True, slots=True)
class SamplerSettings:
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps all.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Sequence[tuple[int, float]] = ()

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence to run through the layers."""

    tokens: list[int]
    position: int
    blocks: list[int]
    embeddings: Floats | None = None  # Rows that stand in for the first tokens.
    second_segment: int = NO_SECOND_SEGMENT  # The position at which an encoder's pair divides.
    adapter: object = None  # As the back end made it.
    # For a model with recurrent state: the snapshot to start from, or None at position 0; and as
    # (tokens, snapshot), in rising order, where to save the state after so many of these tokens.
    # No snapshot is both read and written in a step, so the step can be run again.
    snapshot: int | None = None
    saves: Sequence[tuple[int, int]] = ()
    # The cache already has this many of the first tokens. They only run to bring the state along.
    replayed: int = 0


@dataclass(slots=True)
class Reference:
    """Another model's side of some scored rows. Its arrays have a row for each of theirs.

    Its head runs beside the step's own, so the logits of both exist for a few rows at a time.
    """

    head: object  # As that model's runner gave it.
    hidden: Floats  # That model's final hidden states.
    scores: Scores  # Gets that model's values.
    kl: Floats  # Gets KL(reference || the step's model).


@dataclass(slots=True)
class ScoreRows:
    """Scores each target as the token after its slot, into `scores` from `row` on."""

    slots: list[int]
    targets: list[int]
    spec: LogprobSpec
    scores: Scores
    row: int
    reference: Reference | None = None
    ids: Ints | None = None  # For a spec with `ids_per_row`. It has a row for each of `scores`.


@dataclass(slots=True)
class SampleRow:
    """Samples the token at `position` from the slot before it."""

    slot: int
    position: int
    seed: int
    sampling: SamplerSettings
    spec: LogprobSpec | None = None
    scores: Scores | None = None
    row: int = 0
    history: Sequence[int] = ()  # For the penalties: the prompt, then the output.
    prompt_length: int = 0
    banned: Sequence[int] = ()
    allowed: Bitmask | None = None
    process: Callable[[Floats], Floats] | None = None
    # Gets the number of tokens that no mask or filter removed, and then their ids.
    kept: Ints | None = None
    kept_logprobs: Floats | None = None  # Gets the processed logprob of each of those ids.


@dataclass(slots=True)
class StateRows:
    """Copies out the slots' hidden states or, with `head`, the head's outputs for them."""

    slots: list[int]
    head: bool
    out: Floats
    mean: bool = False  # Then there is one row, for the mean of the hidden states.


@dataclass(slots=True)
class RouteRows:
    """Copies out the experts that the slots' tokens went to: layer by layer, the best first."""

    slots: list[int]
    out: Ints


@dataclass(slots=True)
class Tap:
    """Copies out what an operation of the body computes for each of the spans' tokens.

    `out` is float32 or bfloat16: a tensor for the PyTorch back end, and else an array, which has
    bfloat16 as uint16.
    """

    operation: int
    out: Any
    sums: bool = False  # Of a linear operation, what goes into its activation.


@dataclass(slots=True)
class Step:
    """Block copies (from, to) run first and in order, then the spans, then the rest."""

    copies: list[tuple[int, int]] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    score_rows: list[ScoreRows] = field(default_factory=list)
    sample_rows: list[SampleRow] = field(default_factory=list)
    state_rows: list[StateRows] = field(default_factory=list)
    route_rows: list[RouteRows] = field(default_factory=list)
    taps: list[Tap] = field(default_factory=list)  # In the order of their operations.
