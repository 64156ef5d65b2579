"""The engine's one request type, and the updates that answer it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from logprobe.engine.adapter_head import AdapterHead
from logprobe.errors import RequestError
from logprobe.program.arrays import Bitmask, Floats, Ints
from logprobe.program.scores import LogprobSpec, Scores
from logprobe.program.step import NO_SECOND_SEGMENT, Reference, SamplerSettings

FinishReason = Literal["stop", "length", "abort", "error"]
# Called with the prompt's ids, the output's ids and the logits.
LogitsProcessor = Callable[[list[int], list[int], Floats], Floats]


class Transcript(Protocol):
    """The text of an output, which may end it."""

    def add(self, token: int, may_stop: bool) -> str | None:
        """Adds a token, and returns the stop string that it completes, if any."""

    def add_stop_token(self, token: int) -> None: ...

    def take(self, final: bool) -> tuple[str, list[int]]:
        """The text that is settled since the last call, and an offset for each settled token."""


class Constraint(Protocol):
    """A grammar's state."""

    def allowed(self) -> Bitmask: ...

    def advance(self, token: int) -> bool:
        """Takes a token, and returns whether it ends the output."""


@dataclass(slots=True)
class Timeline:
    """Moments on the monotonic clock."""

    arrived: float
    started: float | None = None
    first_token: float | None = None
    last_token: float | None = None


@dataclass(slots=True)
class Update:
    """What is new for one request.

    Prompt scores come in its first update, and states and routes in its last.
    """

    index: int
    token_ids: list[int] = field(default_factory=list)
    scores: Scores | None = None
    text: str = ""
    offsets: list[int] = field(default_factory=list)  # Of the tokens, in the whole output's text.
    prompt_scores: Scores | None = None
    states: Floats | None = None
    routes: Ints | None = None  # A row for each token from `first_routed` on, but the last.
    # In a comparison: the other model's prompt scores, and the KL from this one's to those.
    other_scores: Scores | None = None
    kl: Floats | None = None
    # For each token, the ids that it was sampled from, and if asked for, their logprobs.
    kept: list[Ints] = field(default_factory=list)
    kept_logprobs: list[Floats] = field(default_factory=list)
    # The output so far as (version, start, end). The prompt's scores are the first version's.
    versions: Sequence[tuple[str, int, int]] = ()
    fingerprint: str | None = None  # Of the last version.
    timeline: Timeline | None = None
    seed: int | None = None
    cached_tokens: int = 0
    preemptions: int = 0
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # The stop token or string.
    error: RequestError | None = None

    @property
    def weight_version(self) -> str | None:
        return self.versions[-1][0] if self.versions else None


def fold(updates: Sequence[Update]) -> Update:
    """Merges consecutive updates of one request. A whole reply is its stream, merged."""
    if len(updates) == 1:
        return updates[0]
    scores = [update.scores for update in updates if update.scores is not None]
    return replace(
        updates[-1],
        token_ids=[token for update in updates for token in update.token_ids],
        scores=Scores.join(scores) if scores else None,
        text="".join(update.text for update in updates),
        offsets=[offset for update in updates for offset in update.offsets],
        kept=[ids for update in updates for ids in update.kept],
        kept_logprobs=[values for update in updates for values in update.kept_logprobs],
        prompt_scores=updates[0].prompt_scores,
    )


def row_keys(embeddings: Floats) -> list[int]:
    """Digests that stand in a prompt for embedding rows. They are negative, unlike any id."""
    digests = (hashlib.blake2b(row.tobytes(), digest_size=16).digest() for row in embeddings)
    return [~int.from_bytes(digest) for digest in digests]


@dataclass(frozen=True)
class Adapter:
    serial: int  # New at every load, and part of the identity of what it caches.
    weights: object
    fingerprint: str  # It follows the base's.
    suffix: str = ""  # Of the weight version.
    head: AdapterHead | None = None


@dataclass(eq=False, slots=True)
class Request:
    """One sequence to compute. Scoring asks for no new tokens; a reward asks for states."""

    model: int
    prompt: list[int]
    deliver: Callable[[Update], None]  # Called on one of the engine's threads.
    index: int = 0
    samples: int = 1  # How many its prompt has, on the first of them. 0 on the others.
    stream: bool = False  # If not, updates are held back until the last.
    priority: int = 0
    continues: bool = False  # Work that is already under way, which a pause lets finish.
    salt: str | None = None
    adapter: Adapter | None = None
    embeddings: Floats | None = None  # Then `prompt` has their `row_keys`.
    second_segment: int = NO_SECOND_SEGMENT

    prompt_logprob_spec: LogprobSpec | None = None
    first_scored: int = 1  # The position at which the prompt's scores begin.
    # For a spec with `ids_per_row`: those of each scored position. -1 stands for none.
    prompt_id_rows: Ints | None = None
    first_routed: int | None = None  # If set, the experts of the tokens from there are reported.
    # A last token that is scored after the prompt, and never run through the layers.
    final_target: int | None = None
    reference: Reference | None = None  # With a row for each scored position.
    state_positions: Sequence[int] = ()  # Ascending. Those never computed are left out.
    through_head: bool = False
    mean_of_states: bool = False  # Then one row is delivered, for the mean of the hidden states.

    max_tokens: int = 0
    min_tokens: int = 0
    seed: int = 0
    sampling: SamplerSettings = field(default_factory=SamplerSettings)
    logprob_spec: LogprobSpec | None = None
    most_kept: int = 0  # If not 0, kept sets are reported, up to this many ids in all.
    kept_logprobs: bool = False  # Whether they come with their logprobs.
    stop_ids: frozenset[int] = frozenset()
    allowed: Bitmask | None = None
    banned_sequences: Sequence[list[int]] = ()
    processors: Sequence[LogitsProcessor] = ()
    transcript: Transcript | None = None
    constraint: Constraint | None = None

    @property
    def acts_on_each_token(self) -> bool:
        """Whether something is done once for each new token, and cannot be taken back."""
        reports = self.state_positions or self.most_kept or self.first_routed is not None
        return bool(self.constraint or self.processors or reports)
