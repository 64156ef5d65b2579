"""The state of one request: what it asks of a step, and what it makes of the result."""

import time

import numpy as np

from logprobe.engine.blocks import BlockTable
from logprobe.engine.kept_sets import KeptSets
from logprobe.engine.request import FinishReason, Request, Timeline, Update
from logprobe.engine.snapshots import StateCursor
from logprobe.engine.speculation import Drafter
from logprobe.engine.states import StateBuffer, StateMean
from logprobe.errors import EngineError, RequestError
from logprobe.program.arrays import Floats, Ints, allows
from logprobe.program.operations import Program
from logprobe.program.scores import Scores
from logprobe.program.step import (
    NOTHING_ALLOWED,
    RouteRows,
    SampleRow,
    ScoreRows,
    Span,
    StateRows,
    Step,
)

_NOT_FINITE = "the model computed NaN or infinity for this input"


class Sequence:
    """A request while the engine works on it."""

    def __init__(
        self,
        request: Request,
        table: BlockTable,
        block_tokens: int,
        program: Program,
        recurrent: bool,
    ) -> None:
        self.request = request
        self.table = table
        self.state = StateCursor() if recurrent else None
        self.order: tuple[float, ...] = ()
        self.timeline = Timeline(time.monotonic())
        self.tokens = request.prompt  # Shared with the other samples until it has to grow.
        self.prompt_length = len(self.tokens)
        self.prefilling = True  # With the known tokens, at the start and after a preemption.
        self.cached_tokens = 0
        self.preemptions = 0
        self.finish_reason: FinishReason | None = None
        self._stop_reason: int | str | None = None
        self._error: RequestError | None = None
        self._block_tokens = block_tokens
        self._delivered: int | None = None
        # Each with the first token that it samples, and its fingerprint.
        self._versions: list[tuple[str, int, str]] = []
        self._kept = (
            KeptSets(program.vocab_size, request.kept_logprobs) if request.most_kept else None
        )
        self._drafter = Drafter()
        self.adapter_head = request.adapter.head if request.adapter else None
        self._plans_need_tokens = bool(
            recurrent
            or self.adapter_head
            or request.sampling.penalizes
            or request.banned_sequences
            or request.acts_on_each_token
        )

        # What is scored: positions below `_scored_end`. How far that has come, and the states too.
        self._scored_end = self.prompt_length + (request.final_target is not None)
        self._scored, self._states_read = request.first_scored, 0
        self._prompt_scores = self._scores = None
        if request.prompt_logprob_spec:
            rows_scored = max(0, self._scored_end - request.first_scored)
            self._prompt_scores = Scores.empty(rows_scored, request.prompt_logprob_spec)
        if request.logprob_spec:
            self._scores = Scores.empty(request.max_tokens, request.logprob_spec)
        rows = request.prompt_id_rows
        self._id_rows = None if rows is None else np.maximum(rows, 0)
        self._routes: Ints | None = None
        self._routes_read = 0
        if request.first_routed is not None:
            count = max(0, self.prompt_length + request.max_tokens - 1 - request.first_routed)
            self._routes = np.zeros((count, program.routes_per_token), np.int32)
        self._states: StateBuffer | StateMean | None = None
        self._averages_first = False  # Whether a head reads the mean of the hidden states.
        if request.state_positions:
            program = self.adapter_head.program if self.adapter_head else program
            width = program.output_size if request.through_head else program.hidden_size
            count = len(request.state_positions)
            if request.mean_of_states and not (request.through_head and program.head):
                self._states = StateMean(width)
            else:
                self._averages_first = request.mean_of_states
                self._states = StateBuffer(1 if self._averages_first else count, width)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def start(self) -> int:
        """The position at which its next span begins."""
        return self.state.position if self.state else self.table.length

    @property
    def uncomputed(self) -> int:
        """How many tokens the layers have to run before it can sample."""
        return len(self.tokens) - self.start if self.table.length < len(self.tokens) else 0

    @property
    def needs_layers(self) -> bool:
        """Whether it may have more tokens to run, beyond those that the cache has."""
        return bool(self.uncomputed) or self.request.max_tokens - self.generated > 1

    @property
    def can_decode_ahead(self) -> bool:
        """Whether it wants a token after the one being sampled, and can ask for it already."""
        return not self._plans_need_tokens and self.request.max_tokens - self.generated > 1

    @property
    def unread_rows(self) -> int:
        """How many of the prompt's scores and states have yet to be asked for."""
        scores = self._scored_end - self._scored if self._prompt_scores is not None else 0
        return max(0, scores) + len(self.request.state_positions) - self._states_read

    def begin_version(self, version: str, fingerprint: str) -> None:
        """Notes the weights that compute this sequence from now on."""
        if not self.generated:  # A prompt's scores all come from one version.
            self._scored = self.request.first_scored
            self._states_read = self._routes_read = 0
        self._versions = [entry for entry in self._versions if entry[1] < self.generated]
        if adapter := self.request.adapter:
            version, fingerprint = version + adapter.suffix, fingerprint + adapter.fingerprint
        self._versions.append((version, self.generated, fingerprint))

    def _slot(self, position: int) -> int:
        size = self._block_tokens
        return self.table.indices[position // size] * size + position % size

    def span(self, end: int, draft: list[int]) -> Span:
        """The tokens up to `end` that the layers have yet to run, followed by any draft."""
        request, start = self.request, self.start
        span = Span(
            self.tokens[start:end] + draft, start, self.table.indices, None, request.second_segment
        )
        span.adapter = request.adapter.weights if request.adapter else None
        if request.embeddings is not None and start < self.prompt_length:
            span.tokens = [max(token, 0) for token in span.tokens]
            span.embeddings = request.embeddings[start:end]
        if state := self.state:
            span.snapshot = state.snapshot.index if state.snapshot else None
            span.saves = [(save.position - start, save.snapshot.index) for save in state.saves]
            span.replayed = min(end, self.table.length) - start
        return span

    def request_rows(self, step: Step, computed: int, budget: int) -> tuple[int, bool]:
        """Asks for the prompt scores and states that `computed` positions allow, within a budget.

        Returns the rows asked for, and whether that is all of them.
        """
        request, rows, complete = self.request, 0, True
        if request.prompt_logprob_spec and self._prompt_scores is not None:
            start, limit = self._scored, min(self._scored_end, computed + 1)
            self._scored = end = max(start, min(limit, start + budget))
            rows, complete = end - start, end >= limit
            if rows:
                slots = [self._slot(position) for position in range(start - 1, end - 1)]
                targets, row = self.tokens[start:end], start - request.first_scored
                if request.final_target is not None and end == self._scored_end:
                    targets.append(request.final_target)
                spec, scores = request.prompt_logprob_spec, self._prompt_scores
                step.score_rows.append(
                    ScoreRows(slots, targets, spec, scores, row, request.reference, self._id_rows)
                )
        if self._states is not None and self._averages_first:
            if computed > request.state_positions[-1]:
                slots = [self._slot(position) for position in request.state_positions]
                step.state_rows.append(StateRows(slots, True, self._states.place(0, 1), mean=True))
                self._states_read, rows = len(slots), rows + 1
        elif self._states is not None:
            start = self._states_read
            wanted = request.state_positions[start : start + budget - rows + 1]
            slots = [self._slot(position) for position in wanted if position < computed]
            if len(slots) > budget - rows:
                slots, complete = slots[:-1], False
            self._states_read += len(slots)
            rows += len(slots)
            out = self._states.place(start, len(slots))
            step.state_rows.append(StateRows(slots, request.through_head, out))
        # Routes cost next to nothing, so they are outside the budget.
        if self._routes is not None and request.first_routed is not None:
            positions = range(request.first_routed, computed)[self._routes_read : len(self._routes)]
            routes = self._routes[self._routes_read :][: len(positions)]
            step.route_rows.append(RouteRows(list(map(self._slot, positions)), routes))
            self._routes_read += len(positions)
        return rows, complete

    def draft(self, most: int) -> list[int]:
        """Proposes up to `most` tokens to speculate on."""
        request = self.request
        if request.acts_on_each_token:
            return []
        return self._drafter.propose(
            self.tokens, min(most, request.max_tokens - self.generated - 1)
        )

    def sample_rows(self, draft: list[int]) -> list[SampleRow]:
        """Asks for the next token, and for one after each drafted token."""
        if self.tokens is self.request.prompt:
            self.tokens = list(self.tokens)
        sample_rows = [self._sample_row()]
        for token in draft:
            self.tokens.append(token)
            sample_rows.append(self._sample_row())
        del self.tokens[len(self.tokens) - len(draft) :]
        return sample_rows

    def decode_ahead(self) -> tuple[Span, SampleRow]:
        """Asks for the token after the one that is being sampled, which the span has yet to get."""
        adapter = self.request.adapter
        # The indices are copied, since the table can change while the step runs.
        span = Span([0], len(self.tokens), list(self.table.indices))
        span.adapter = adapter.weights if adapter else None
        self.tokens.append(0)
        sample_row = self._sample_row()
        self.tokens.pop()
        return span, sample_row

    def _sample_row(self) -> SampleRow:
        request, position = self.request, len(self.tokens)
        sample_row = SampleRow(
            self._slot(position - 1),
            position,
            request.seed,
            request.sampling,
            request.logprob_spec,
            self._scores,
            self.generated,
            allowed=request.allowed,
        )
        if request.sampling.penalizes:
            known = 0 if request.embeddings is None else self.prompt_length
            sample_row.history, sample_row.prompt_length = (
                self.tokens[known:],
                self.prompt_length - known,
            )
        if request.banned_sequences or self.generated < request.min_tokens:
            sample_row.banned = self._banned()
        if request.constraint:
            try:
                mask = request.constraint.allowed()
            except RequestError as error:
                self.fail(error)
            else:
                sample_row.allowed = mask if request.allowed is None else mask & request.allowed
                # A grammar that can only end does so, whatever `min_tokens` says.
                ends = sum(allows(mask, token) for token in request.stop_ids)
                if sample_row.banned and np.bitwise_count(mask).sum() == ends:
                    sample_row.banned = ()
        if self._kept:
            self._kept.ask(sample_row)
        if request.processors:
            sample_row.process = self._process
        return sample_row

    def _banned(self) -> list[int]:
        banned = list(self.request.stop_ids) if self.generated < self.request.min_tokens else []
        for *lead, last in self.request.banned_sequences:
            if len(lead) <= self.generated and self.tokens[len(self.tokens) - len(lead) :] == lead:
                banned.append(last)
        return banned

    def _process(self, logits: Floats) -> Floats:
        result = logits
        try:
            for processor in self.request.processors:
                output = self.tokens[self.prompt_length :]
                prompt = list(self.request.prompt) if self.request.embeddings is None else []
                result = processor(prompt, output, result)
            return np.ascontiguousarray(result, np.float32).reshape(logits.shape)
        except Exception as error:  # It is the caller's code, and must fail alone.
            self.fail(RequestError("logits_processors", f"a processor failed: {error!r}"))
            return np.zeros(logits.shape, np.float32)

    def accept(self, sampled: list[int], draft: list[int]) -> int:
        """Takes sampled tokens while the draft equals them, and returns how much of it did."""
        accepted = 0
        self._append(sampled[0])
        while (
            accepted < len(draft)
            and draft[accepted] == sampled[accepted]
            and not self.finish_reason
        ):
            accepted += 1
            self._append(sampled[accepted])
        return accepted

    def _append(self, token: int) -> None:
        request = self.request
        if self.finish_reason:
            return
        if token < 0:
            nothing = RequestError(None, "the request's constraints leave no token to sample")
            self.fail(nothing if token == NOTHING_ALLOWED else EngineError(None, _NOT_FINITE))
            return
        if self._kept:
            self._kept.add(token)
            if self._kept.count > request.most_kept:
                self.fail(
                    RequestError(None, "the kept sets are over the limit (--max-reply-values)")
                )
                return
        self.tokens.append(token)
        if token in request.stop_ids or (request.constraint and request.constraint.advance(token)):
            if request.transcript:
                request.transcript.add_stop_token(token)
            self._stop_reason = token
        elif request.transcript:
            self._stop_reason = request.transcript.add(token, self.generated > request.min_tokens)
        if self._stop_reason is not None:
            self.finish_reason = "stop"
        elif self.generated == request.max_tokens:
            self.finish_reason = "length"

    def fail(self, error: RequestError) -> None:
        self.finish_reason, self._error = "error", error

    def finish_step(self) -> None:
        if self._states is not None:
            self._states.commit()

    def check_finite(self) -> None:
        """Fails the sequence if what it is about to deliver is not a number."""
        request, final, sound = self.request, self.finish_reason is not None, True
        due = self._delivered is None and (final or request.stream)
        if due and self._prompt_scores is not None:
            scored = self._prompt_scores.values[: self._scored - request.first_scored]
            sound = not np.isnan(scored).any()
        if final and self._states is not None:
            sound &= bool(np.isfinite(self._states.result(self._states_read)).all())
        if not sound:
            self.fail(EngineError(None, _NOT_FINITE))

    def deliver(self) -> None:
        """Hands over what is new, if the request wants it yet."""
        request, final = self.request, self.finish_reason is not None
        if not (final or request.stream):
            return
        first, start, end = self._delivered is None, self._delivered or 0, self.generated
        update = Update(request.index)
        if request.transcript:
            update.text, update.offsets = request.transcript.take(final)
            end = start + len(update.offsets)
        if not (final or update.text or end > start):
            return
        self._delivered = end
        update.token_ids = self.tokens[self.prompt_length + start : self.prompt_length + end]
        update.seed = request.seed
        if kept := self._kept:
            update.kept, update.kept_logprobs = kept.ids[start:end], kept.logprobs[start:end]
        begun = self._versions[:1] + [entry for entry in self._versions[1:] if entry[1] < end]
        ends = [*(entry[1] for entry in begun[1:]), end]
        update.versions = [(*entry[:2], last) for entry, last in zip(begun, ends, strict=True)]
        update.fingerprint, update.timeline = begun[-1][2], self.timeline
        if self._scores is not None:
            update.scores = self._scores[start:end]
        if first and self._prompt_scores is not None:
            if request.prompt_id_rows is not None:
                self._prompt_scores.chosen[request.prompt_id_rows < 0] = -np.inf
            update.prompt_scores = self._prompt_scores[: self._scored - request.first_scored]
        if final and self._states is not None:
            update.states = self._states.result(self._states_read)
        if final and self._routes is not None:
            count = max(0, len(self.tokens) - 1 - (request.first_routed or 0))
            update.routes = self._routes[: min(count, self._routes_read)]
        update.cached_tokens, update.preemptions = self.cached_tokens, self.preemptions
        update.finish_reason, update.stop_reason = self.finish_reason, self._stop_reason
        update.error = self._error
        if final:  # The request lives on until its whole job ends, and these can be large.
            request.constraint = request.transcript = None
        request.deliver(update)
