"""A warm-up that proves a loaded model on its hardware, before the engine has its cache.

It builds the steps itself, so that it decides what is in each batch, and no request's figures move.
"""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from logprobe.backends.protocol import Backend, LaunchingRunner, Runner
from logprobe.errors import DeviceError, ModelError
from logprobe.program.arrays import Floats
from logprobe.program.scores import LogprobSpec, Scores
from logprobe.program.step import SampleRow, SamplerSettings, ScoreRows, Span, StateRows, Step
from logprobe.service.loading.model import LoadedModel

Run = Callable[[Step], object]
Outcome = Literal["passed", "failed", "skipped"]
# The longest has two of attention's segments, and is too long for a graph.
_LENGTHS, _NEW_TOKENS = (600, 37, 5), 3
_SPEC = LogprobSpec(top=2)
# bfloat16 has 8 bits, and attention rounds its weights as well as its result.
_KERNEL_BOUNDS = {"float32": 2.0**-10, "bfloat16": 2.0**-5}
_MEDIAN_BOUNDS = {"float32": 1e-3, "bfloat16": 0.1}


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Outcome
    detail: str


@dataclass(frozen=True)
class SelfTest:
    checks: Sequence[Check]
    seconds: float

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if check.outcome == "failed"]


@dataclass(frozen=True)
class _Text:
    """A sequence of random tokens, with cache blocks of its own."""

    ids: list[int]
    blocks: list[int]
    slots: list[int]  # Of each position, and of those that may be sampled after them.


def _compared(found: Floats, expected: Floats) -> tuple[Outcome, str]:
    if not (np.isfinite(found).all() and np.isfinite(expected).all()):
        return "failed", "the model computed NaN or infinity"
    if differing := int((found != expected).sum()):
        most = np.abs(found - expected).max()
        return "failed", f"{differing} of {found.size} values differ, by up to {most:.2g}"
    return "passed", f"{found.size} values are equal"


class _Trial:
    def __init__(self, model: LoadedModel, runner: Runner, blocks: int, block_tokens: int) -> None:
        self._model, self._runner, self._program = model, runner, model.program
        self._generates = self._program.vocabulary is not None
        self.texts, chance, first = list[_Text](), random.Random(0), 0
        for place, wanted in enumerate(_LENGTHS):
            # In a small cache, it leaves a block for each of the shorter ones if it can.
            room = min(
                model.context, max(blocks - first - 2 + place, first < blocks) * block_tokens
            )
            if (length := min(wanted, room - _NEW_TOKENS)) > _NEW_TOKENS:
                own = range(first, first := first + -(-(length + _NEW_TOKENS) // block_tokens))
                ids = [chance.randrange(model.vocab_size) for _ in range(length)]
                slots = range(own.start * block_tokens, own.stop * block_tokens)
                self.texts.append(_Text(ids, [*own], [*slots]))
        self.blocks = range(first)

    def _span(self, text: _Text, ids: list[int], position: int, turn: int) -> Span:
        """One of a sequence's spans. A hybrid's state takes turns in two snapshots."""
        span = Span(ids, position, text.blocks)
        if self._model.snapshot_bytes:
            span.snapshot, span.saves = (turn - 1) % 2 if turn else None, [(len(ids), turn % 2)]
        return span

    def _read(self, step: Step, text: _Text, ids: list[int]) -> Callable[[], Floats]:
        """Makes a step read all hidden states and logprobs, which the returned function gives."""
        states = np.zeros((len(ids), self._program.hidden_size), np.float32)
        step.state_rows.append(StateRows(text.slots[: len(ids)], False, states))
        scores = Scores.empty(len(ids) - 1 if self._generates else 0, _SPEC)
        if self._generates:
            step.score_rows.append(ScoreRows(text.slots[: len(scores)], ids[1:], _SPEC, scores, 0))
        return lambda: np.concatenate([states.ravel(), scores.top_values.ravel(), scores.values])

    def together(self, run: Run, texts: Sequence[_Text]) -> Floats:
        step = Step(spans=[Span(text.ids, 0, text.blocks) for text in texts[::-1]])
        results = [self._read(step, text, text.ids) for text in texts]
        run(step)
        return np.concatenate([result() for result in results])

    def _alone(self, run: Run, text: _Text) -> Floats:
        """A decoder's last few tokens get a step of their own, which runs as decoding does."""
        cut = len(text.ids) - _NEW_TOKENS if self._program.causal else 0
        if cut:
            run(Step(spans=[self._span(text, text.ids[:cut], 0, 0)]))
        step = Step(spans=[self._span(text, text.ids[cut:], cut, bool(cut))])
        result = self._read(step, text, text.ids)
        run(step)
        return result()

    def _sampled(self, run: Callable[[Step], list[int]], text: _Text) -> tuple[list[int], Scores]:
        ids, scores, done = list(text.ids), Scores.empty(_NEW_TOKENS, _SPEC), 0
        for turn in range(_NEW_TOKENS):
            row = SampleRow(
                text.slots[len(ids) - 1], len(ids), 0, SamplerSettings(), _SPEC, scores, turn
            )
            step = Step(spans=[self._span(text, ids[done:], done, turn)], sample_rows=[row])
            done, (token,) = len(ids), run(step)
            if token < 0:
                raise ValueError("the model computed NaN or infinity")
            ids.append(token)
        return ids, scores

    def alone_equals_batched(self) -> tuple[Outcome, str]:
        alone = np.concatenate([self._alone(self._runner.run, text) for text in self.texts])
        return _compared(alone, self.together(self._runner.run, self.texts))

    def sampled_equals_rescored(self) -> tuple[Outcome, str]:
        if not self._generates:
            return "skipped", "the model does not generate"
        text = self.texts[0]
        ids, sampled = self._sampled(self._runner.run, text)
        scores, slots = (
            Scores.empty(_NEW_TOKENS, _SPEC),
            text.slots[len(text.ids) - 1 : len(ids) - 1],
        )
        rows = ScoreRows(slots, ids[-_NEW_TOKENS:], _SPEC, scores, 0)
        self._runner.run(Step(spans=[Span(ids, 0, text.blocks)], score_rows=[rows]))
        found, expected = (np.append(own.values, own.top_values) for own in (sampled, scores))
        return _compared(found, expected)

    def graph_equals_launches(self) -> tuple[Outcome, str]:
        if not isinstance(runner := self._runner, LaunchingRunner):
            return "skipped", "this back end has no graphs"
        if reason := runner.capture_graphs(self._model.context):
            return "skipped", f"there are no graphs: {reason}"
        # A step's first run only captures it. Other tokens then go through the same graph.
        text = self.texts[-1]
        self._alone(runner.run, _Text(text.ids[::-1], text.blocks, text.slots))
        outcome, detail = _compared(
            self._alone(runner.run, text), self._alone(runner.run_plainly, text)
        )
        if outcome == "failed":
            runner.drop_graphs("they do not give the values of plain launches")
        return outcome, detail

    def kernels_agree(self, reference: Callable[[], Runner] | None) -> tuple[Outcome, str]:
        if isinstance(runner := self._runner, LaunchingRunner):
            self.together(runner.compare_kernels, self.texts)
            if self._generates:
                row = SampleRow(self.texts[0].slots[0], 1, 0, SamplerSettings())
                runner.compare_kernels(Step(sample_rows=[row]))
            errors, bound = runner.kernel_errors(), _KERNEL_BOUNDS[self._model.dtype]
            beyond = {kernel: error for kernel, error in errors.items() if error > bound}
            listed = ", ".join(f"{name} {error:.1e}" for name, error in (beyond or errors).items())
            return "failed" if beyond else "passed", f"{listed}; the bound is {bound:.1e}"
        try:
            plain = reference() if reference else None
        except ModelError as error:
            return "skipped", str(error)
        if plain is None:
            return "skipped", "only `logprobe check` loads the model into PyTorch as well"
        # These kernels cannot be run one by one, so it compares what the whole model gives.
        short, bound = self.texts[-2:], _MEDIAN_BOUNDS[self._model.dtype]
        found, expected = (self.together(each.run, short) for each in (runner, plain))
        median = float(np.median(np.abs(found - expected)) / np.median(np.abs(expected)))
        detail = f"the median error of all outputs is {median:.1e}; the bound is {bound:.1e}"
        return "passed" if median <= bound else "failed", detail


def run_self_test(
    model: LoadedModel,
    backend: Backend,
    runner: Runner,
    blocks: int,
    reference: Callable[[int], Runner] | None = None,
) -> SelfTest:
    """Runs the checks. `reference` starts the model in plain PyTorch."""
    start, trial = time.perf_counter(), _Trial(model, runner, blocks, backend.block_tokens)
    plain = (lambda: reference(len(trial.blocks))) if reference else None
    # The graphs are captured first, so that the other checks run as requests will.
    plan: dict[str, Callable[[], tuple[Outcome, str]]] = {
        "a graph equals plain launches": trial.graph_equals_launches,
        "alone equals batched": trial.alone_equals_batched,
        "sampled equals rescored": trial.sampled_equals_rescored,
        "the kernels agree with plain PyTorch": lambda: trial.kernels_agree(plain),
    }
    checks = []
    for name, check in plan.items():
        try:
            found = check() if trial.texts else ("skipped", "the context is too short")
        except DeviceError as error:
            raise ModelError(f"{model.name}: the device failed in `{name}`: {error}") from error
        except Exception as error:  # A kernel that does not compile is what this is there to find.
            found = "failed", f"{type(error).__name__}: {error}"
        checks.append(Check(name, *found))
    for block in trial.blocks:
        runner.release(block)
    return SelfTest(checks, time.perf_counter() - start)
