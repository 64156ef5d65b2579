"""The operations that add things up. All else is elementwise, and so the same in any batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from logprobe.backends.pytorch.batch import Batch
from logprobe.backends.pytorch.weights import Matrix
from logprobe.program.operations import Activation, Attend, Convolve, DeltaRule, Norm


@dataclass(frozen=True)
class Epilogue:
    """What becomes of a product's sums, in this order."""

    addend: Tensor | None = None
    bias: Tensor | None = None  # For a stack, every member's in turn.
    activation: Activation = "none"
    limit: float = 0.0  # Of clamped_silu.
    divisor: float = 1.0
    cap: float = 0.0
    accumulate: bool = False


class Summary(NamedTuple):
    """The totals of each row's softmax. The log of the total is NaN for a row that has none."""

    peak: Tensor
    log_total: Tensor
    entropy: Tensor
    rank: Tensor  # Of the row's target, from 1. Ties go to the lower id.


def run_size(x: Tensor, weight: Tensor | None, op: Norm) -> int:
    """The number of values that a norm takes together."""
    return (x.shape[1] - op.start) // op.groups if weight is None else len(weight)


class Kernels(Protocol):
    name: str
    exact: bool  # Whether a row's result is the same in any batch, and no launch waits for data.

    def matmul(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        epilogue: Epilogue,
        bounds: Tensor | None = None,
    ) -> None:
        """Multiplies rows by a matrix.

        With `bounds`, rows from bounds[i] to bounds[i + 1] meet matrix i of a stack.
        """

    def add_up(self, parts: Tensor, scales: Tensor | None, out: Tensor, epilogue: Epilogue) -> None:
        """Finishes a product from its parts' sums, which are [parts, rows, outputs]."""

    def mix(
        self,
        results: Tensor,
        places: Tensor,
        experts: Tensor,
        shares: Tensor,
        own: range,
        count: int,
    ) -> Tensor:
        """Adds up each row's results, for those of its experts that are `own` among the `count`.

        `experts` has each row's in ascending order, `shares` their weights, and `places` their
        rows of `results`.
        """

    def norm(
        self, x: Tensor, out: Tensor, weight: Tensor | None, bias: Tensor | None, op: Norm
    ) -> None: ...

    def tile_tokens(self, group: int, dtype: torch.dtype) -> int:
        """How many tokens attend together, where `group` query heads share their keys."""

    def attend(
        self,
        projected: Tensor,
        angles: Tensor | None,
        cache: Tensor,
        sinks: Tensor | None,
        out: Tensor,
        batch: Batch,
        op: Attend,
        causal: bool,
    ) -> None:
        """Writes keys and values to the cache, and attends over it.

        `cache` is one layer's: [keys and values, slots, heads, size].
        """

    def convolve(
        self,
        x: Tensor,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        out: Tensor,
        batch: Batch,
        op: Convolve,
    ) -> None:
        """`states` is one layer's: [snapshots, 1, earlier tokens, columns]."""

    def delta_rule(
        self,
        x: Tensor,
        rates: Tensor,
        states: Tensor,
        decay: tuple[Tensor, Tensor],
        out: Tensor,
        batch: Batch,
        op: DeltaRule,
    ) -> None:
        """`states` is one layer's: [snapshots, heads, key size, value size].

        `decay` is the operation's `log_decay` and `decay_bias`.
        """

    def summarize(self, logits: Tensor, targets: Tensor) -> Summary: ...

    def reaching(self, logits: Tensor, fractions: Sequence[float]) -> Tensor:
        """For each row, the first place at which the cumulative probability reaches a fraction."""
