"""Adds up the results of each token's experts.

The experts form eight groups by their numbers. A group is summed in order, and the groups by the
tree of a product's slices. A rank has whole groups, so its result is a node of that tree.
"""

import triton
import triton.language as tl
from torch import Tensor

from logprobe.backends.pytorch.slices import MOST_SLICES
from logprobe.backends.pytorch.triton_kernels.common import launch

_GROUPS = tl.constexpr(MOST_SLICES)


@triton.jit(do_not_specialize=["rows", "first", "end"])
def _mix(
    results: tl.tensor, places: tl.tensor, experts: tl.tensor, shares: tl.tensor, out: tl.tensor,
    rows: tl.tensor, first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr, CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < WIDTH)
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    pair, four, eight, last = sums, sums, sums, row * 0
    for choice in range(CHOSEN):
        at = row * CHOSEN + choice
        expert = tl.load(experts + at, row < rows, 0)
        group = expert * _GROUPS // COUNT
        # A row's experts ascend. A sum that this one is not part of is complete, and moves up.
        new = group != last
        pair, sums = tl.where(new, pair + sums, pair), tl.where(new, 0.0, sums)
        new = group // 2 != last // 2
        four, pair = tl.where(new, four + pair, four), tl.where(new, 0.0, pair)
        new = group // 4 != last // 4
        eight, four = tl.where(new, eight + four, eight), tl.where(new, 0.0, four)
        own = live & (expert >= first) & (expert < end)
        result = tl.load(results + tl.load(places + at, row < rows, 0) * WIDTH + column, own, 0.0)
        sums, last = sums + result * tl.load(shares + at, row < rows, 0.0), group
    tl.store(out + row * WIDTH + column, eight + (four + (pair + sums)), live)


def mix(
    results: Tensor, places: Tensor, experts: Tensor, shares: Tensor, own: range, count: int
) -> Tensor:
    (rows, chosen), width = experts.shape, results.shape[1]
    out = results.new_empty((rows, width))
    launch(
        _mix,
        (triton.cdiv(rows, 16), triton.cdiv(width, 128)),
        *(results, places, experts, shares, out, rows, own.start, own.stop),
        COUNT=count,
        CHOSEN=chosen,
        WIDTH=width,
        ROWS=16,
        COLUMNS=128,
        num_warps=4,
    )
    return out
