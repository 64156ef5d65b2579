"""A caller's handle on the work that one call started."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from logprobe.engine import Engine, Request, Update, fold
from logprobe.errors import RequestError

_MOST_PIECES = 64


@dataclass
class JobStats:
    """A job's counts and times so far. Times are on the monotonic clock."""

    model: str = ""
    prompt_tokens: int = 0
    generated_tokens: int = 0
    most_values: int = 0  # How many numbers its reply can come to.
    result_bytes: int = 0  # Of the arrays that it has been given.
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None
    first_token: float | None = None

    def add(self, update: Update) -> None:
        self.generated_tokens += len(update.token_ids)
        scores = update.scores, update.prompt_scores, update.other_scores
        kept = *update.kept, *update.kept_logprobs
        arrays = (*scores, update.states, update.routes, update.kl, *kept)
        self.result_bytes += sum(each.nbytes for each in arrays if each is not None)
        if times := update.timeline:
            self.started = min(filter(None, (self.started, times.started)), default=None)
            self.first_token = min(
                filter(None, (self.first_token, times.first_token)), default=None
            )


class Job:
    """Collects the updates of its choices. The engine never waits for a reader: what a slow one
    has not taken is folded into its next update."""

    def __init__(self, engine: Engine, choices: int, on_end: Callable[["Job"], None]) -> None:
        self.choices, self.stats = choices, JobStats()
        self._engine = engine
        self._on_end: list[Callable[[], object]] = [lambda: on_end(self)]
        self._failure: RequestError | None = None
        self._lock = threading.Lock()
        self._unread: dict[int, list[Update]] = {}
        self._unfinished = choices
        self._wake: Callable[[], object] = lambda: None
        self._requests: dict[int, tuple[Engine, Sequence[Request]]] = {}
        self._aborted: set[int] = set()

    def launch(self, groups: dict[int, Sequence[Request]], engine: Engine | None = None) -> None:
        """Starts requests, grouped by the number of the prompt that they serve.

        A comparison's second model can have another `engine` than the job's own.
        """
        engine = engine or self._engine
        with self._lock:
            self._requests |= {number: (engine, group) for number, group in groups.items()}
            engine.submit([request for group in groups.values() for request in group])
            if late := self._aborted & groups.keys():
                engine.abort([request for number in late for request in groups[number]])

    def abort(self, prompts: Collection[int] | None = None) -> None:
        """Ends the choices of some prompts, or of all. They deliver what they have."""
        with self._lock:
            if self._unfinished:
                numbers = set(range(self.choices) if prompts is None else prompts)
                self._aborted |= numbers
                launched = [self._requests[number] for number in numbers & self._requests.keys()]
                for engine in {engine for engine, _ in launched}:
                    engine.abort([r for own, group in launched if own is engine for r in group])

    def aborted(self, prompt: int) -> bool:
        return prompt in self._aborted

    def deliver(self, update: Update) -> None:
        with self._lock:
            self.stats.add(update)
            idle = not self._unread
            (pieces := self._unread.setdefault(update.index, [])).append(update)
            if len(pieces) > _MOST_PIECES and not update.error:
                pieces[:] = [fold(pieces)]
            self._unfinished -= update.finish_reason is not None
            if not self._unfinished:
                self._requests = {}
                while self._on_end:
                    self._on_end.pop()()
        if idle:
            self._wake()

    def fail(self, error: RequestError) -> None:
        """Fails the job from outside, for when the engine cannot say so itself."""
        self._failure = error
        self._wake()

    def at_end(self, action: Callable[[], object]) -> None:
        """Calls `action` once the engine has no more to do for this job, read or not."""
        with self._lock:
            if self._unfinished:
                self._on_end.append(action)
                return
        action()

    def listen(self, wake: Callable[[], object]) -> None:
        """Has `wake` called, on any thread, whenever `take` may have something new."""
        self._wake = wake
        wake()

    def take(self) -> tuple[list[Update], bool]:
        """What is new, one update a choice, and whether that was the last. Raises if one failed."""
        with self._lock:
            unread, self._unread = self._unread, {}
            done = not self._unfinished
        if self._failure and not done:
            raise self._failure
        updates = [fold(pieces) for pieces in unread.values()]
        for update in updates:
            if update.error:
                self.abort()
                raise update.error
        return updates, done

    def wait(self, progress: Callable[[int], object] = int) -> list[Update]:
        """Blocks for the whole result. `progress` is told how many more choices have ended."""
        ready, done = threading.Event(), False
        self.listen(ready.set)
        taken: list[Update] = []
        try:
            while not done:
                ready.wait()
                ready.clear()
                updates, done = self.take()
                taken += updates
                progress(sum(update.finish_reason is not None for update in updates))
        finally:
            self.abort()
        return whole(taken)


def whole(updates: Sequence[Update]) -> list[Update]:
    """Merges a stream into one update for each choice, in order."""
    pieces: dict[int, list[Update]] = {}
    for update in updates:
        pieces.setdefault(update.index, []).append(update)
    return [fold(pieces[index]) for index in sorted(pieces)]
