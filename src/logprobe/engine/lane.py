"""One model's place in the engine."""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass, field

from logprobe.backends.program import Program
from logprobe.backends.protocol import Runner
from logprobe.engine.cache import BlockCache, Store
from logprobe.engine.request import Adapter
from logprobe.engine.sequence import Sequence


@dataclass(eq=False)
class Lane:
    program: Program
    runner: Runner
    cache: BlockCache  # Its own, or one that models share.
    store: Store
    fingerprint: str
    epoch: int = 0  # Raising it makes all that is cached unreachable.
    version: str = "default"  # Only a name: the cache never relies on it.
    seconds: float = 0.0
    running: list[Sequence] = field(default_factory=list)
    waiting: list[tuple[tuple[float, ...], Sequence]] = field(default_factory=list)
    # While there is a reason to hold it, new sequences stay in `held`. Frozen, none moves at all.
    holds: set[str] = field(default_factory=set)
    held: list[Sequence] = field(default_factory=list)
    frozen: bool = False

    @property
    def can_move(self) -> bool:
        return bool(self.running or self.waiting) and not self.frozen

    def root(self, adapter: Adapter | None, salt: str | None) -> Hashable | None:
        """Sequences share blocks under one root. An encoder's are never shared."""
        return (self, self.epoch, adapter and adapter.serial, salt) if self.program.causal else None

    def enqueue(self, sequence: Sequence) -> None:
        if self.holds and not sequence.request.continues:
            self.held.append(sequence)
        else:
            heapq.heappush(self.waiting, (sequence.order, sequence))

    def sequences(self) -> list[Sequence]:
        return [*self.running, *(sequence for _, sequence in self.waiting), *self.held]

    def drop_ended(self) -> None:
        self.held = [sequence for sequence in self.held if not sequence.finish_reason]
        self.waiting = [entry for entry in self.waiting if not entry[1].finish_reason]
        heapq.heapify(self.waiting)
