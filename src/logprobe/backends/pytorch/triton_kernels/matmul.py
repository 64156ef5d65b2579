"""Products. The depth is summed slice by slice, in tiles that the dtype and the matrix fix.

With many rows, one program sums all the slices of its tile. With few, the slices are spread over
programs, and a second kernel adds their sums up by the same tree. Both run one compiled kernel.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from logprobe.backends.pytorch.kernels import Epilogue
from logprobe.backends.pytorch.slices import TILE_COLUMNS
from logprobe.backends.pytorch.triton_kernels.common import activate, climb, dot, launch, tanh
from logprobe.backends.pytorch.weights import Matrix

_BAND = tl.constexpr(8)  # Row tiles that take turns at one tile of weights while it is cached.
_ENOUGH_PROGRAMS = 256


class Tile(NamedTuple):
    rows: int
    columns: int  # Of each half, if the matrix is gated.
    depth: int
    warps: int


def tile_for(matrix: Matrix, dtype: torch.dtype) -> Tile:
    """Chooses the tile for a matrix. Its sums, and those of the tree, must fit the registers."""
    if dtype == torch.float32:
        return Tile(32, TILE_COLUMNS, 32, 4)
    if matrix.values.ndim == 3:  # An expert sees few rows.
        return Tile(64, TILE_COLUMNS, 64, 4)
    return Tile(128, TILE_COLUMNS * (1 + matrix.cut.wide), 64, 8)


@triton.jit
def _widened(weights: tl.tensor) -> tl.tensor:
    if weights.dtype == tl.int8:  # The interpreter cannot go straight to bfloat16.
        weights = weights.to(tl.float32).to(tl.bfloat16)
    return weights


@triton.jit
def _completed(
    sums: tl.tensor, scales: tl.tensor, addend: tl.tensor, bias: tl.tensor, row: tl.tensor,
    channel: tl.tensor, before: tl.tensor, live_row: tl.tensor, live: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if scales is not None:
        sums *= tl.load(scales + before + channel, live, 0.0)[None, :]
    if addend is not None:
        at = row[:, None] * CHANNELS + channel[None, :]
        sums += tl.load(addend + at, live_row[:, None] & live[None, :], 0.0)
    if bias is not None:
        sums += tl.load(bias + before + channel, live, 0.0)[None, :]
    return sums


@triton.jit
def _write(
    sums: tl.tensor, up_sums: tl.tensor, scales: tl.tensor, addend: tl.tensor, bias: tl.tensor,
    out: tl.tensor, row: tl.tensor, column: tl.tensor, before: tl.tensor, live_row: tl.tensor,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    DIVISOR: tl.constexpr, CAP: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    """Applies the epilogue to a tile's whole sums."""
    CHANNELS: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    live = column < OUTPUTS
    sums = _completed(sums, scales, addend, bias, row, column, before, live_row, live, CHANNELS)
    if ACTIVATION == "clamped_silu":
        sums = tl.where(sums > LIMIT, LIMIT, sums)
    result = activate(sums, ACTIVATION)
    if GATED:
        up = column + OUTPUTS
        factor = _completed(
            up_sums, scales, addend, bias, row, up, before, live_row, live, CHANNELS
        )
        if ACTIVATION == "clamped_silu":
            factor = tl.where(factor > LIMIT, LIMIT, tl.where(factor < -LIMIT, -LIMIT, factor)) + 1
        result *= factor
    if DIVISOR != 1:
        result /= DIVISOR
    if CAP != 0:
        result = CAP * tanh(result / CAP)
    at, written = out + row[:, None] * OUTPUTS + column[None, :], live_row[:, None] & live[None, :]
    if ACCUMULATE:
        result += tl.load(at, written, 0.0)
    tl.store(at, result.to(out.dtype.element_ty), written)


@triton.jit(do_not_specialize=["rows", "own_slices"])
def _multiply(
    x: tl.tensor, weights: tl.tensor, scales: tl.tensor, addend: tl.tensor, bias: tl.tensor,
    bounds: tl.tensor, parts: tl.tensor, out: tl.tensor, rows: tl.tensor, own_slices: tl.tensor,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    DIVISOR: tl.constexpr, CAP: tl.constexpr, ACCUMULATE: tl.constexpr, INPUTS: tl.constexpr,
    SLICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The second index of a program is its expert, or its share of the slices."""
    COLUMN_TILES: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    SLICE: tl.constexpr = INPUTS // SLICES
    tile, second = tl.program_id(0), tl.program_id(1).to(tl.int64)
    if bounds is None:
        band, place = tile // (_BAND * COLUMN_TILES) * _BAND, tile % (_BAND * COLUMN_TILES)
        height = tl.minimum(tl.cdiv(rows, ROWS) - band, _BAND)
        first, left = (band + place % height) * ROWS, place // height * COLUMNS
        end, before = tl.minimum(first + ROWS, rows), second * 0
    else:  # One program takes all of an expert's rows: how many there are, only the device knows.
        first, end, left = tl.load(bounds + second), tl.load(bounds + second + 1), tile * COLUMNS
        before = second * (2 * OUTPUTS if GATED else OUTPUTS)
    column, step = left + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    live = column < OUTPUTS

    for top in range(first, end, ROWS):
        row = (top + tl.arange(0, ROWS)).to(tl.int64)
        live_row = row < end
        inputs = x + row[:, None] * INPUTS + step[None, :]
        gates = weights + (before + column[None, :]) * INPUTS + step[:, None]
        zeros = tl.full((ROWS, COLUMNS), 0, tl.float32)
        if SLICES == 1:
            sums, up_sums = _slice(
                inputs, gates, live_row, live, zeros, SLICE, DEPTH, GATED * OUTPUTS * INPUTS
            )
            _write(
                sums, up_sums, scales, addend, bias, out, row, column, before, live_row,
                OUTPUTS, GATED, ACTIVATION, LIMIT, DIVISOR, CAP, ACCUMULATE,
            )  # fmt: skip
        else:
            pair, four, eight = zeros, zeros, zeros
            for number in range(own_slices):
                start = (second * own_slices + number) * SLICE
                sums, _ = _slice(
                    inputs + start, gates + start, live_row, live, zeros, SLICE, DEPTH, 0
                )
                pair, four, eight = climb(pair + sums, four, eight, number)
            sums = eight + (four + pair)
            if own_slices == SLICES:
                _write(
                    sums, zeros, scales, addend, bias, out, row, column, before, live_row,
                    OUTPUTS, GATED, ACTIVATION, LIMIT, DIVISOR, CAP, ACCUMULATE,
                )  # fmt: skip
            else:
                at = (second * rows + row[:, None]) * OUTPUTS + column[None, :]
                tl.store(parts + at, sums, live_row[:, None] & live[None, :])


@triton.jit
def _slice(
    inputs: tl.tensor, gates: tl.tensor, live_row: tl.tensor, live: tl.tensor, zeros: tl.tensor,
    SLICE: tl.constexpr, DEPTH: tl.constexpr, TO_UPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Sums one slice. A gated matrix has its second half `TO_UPS` elements further on."""
    sums, up_sums, step = zeros, zeros, tl.arange(0, DEPTH)
    # After a loop of one turn, Triton would fold the next addition into the dot.
    for start in range(0, SLICE if SLICE > DEPTH else 2 * DEPTH, DEPTH):
        inside = step < SLICE - start
        part = tl.load(inputs + start, live_row[:, None] & inside[None, :], 0.0)
        present = inside[:, None] & live[None, :]
        sums = dot(part, _widened(tl.load(gates + start, present, 0.0)), sums)
        if TO_UPS != 0:
            up_sums = dot(part, _widened(tl.load(gates + TO_UPS + start, present, 0.0)), up_sums)
    return sums, up_sums


@triton.jit(do_not_specialize=["rows", "count"])
def _add_up(
    parts: tl.tensor, scales: tl.tensor, addend: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, count: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, DIVISOR: tl.constexpr, CAP: tl.constexpr,
    ACCUMULATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = (row < rows)[:, None] & (column < OUTPUTS)[None, :]
    zeros = tl.full((ROWS, COLUMNS), 0, tl.float32)
    pair, four, eight = zeros, zeros, zeros
    for number in range(count):
        part = tl.load(
            parts + (number * rows + row[:, None]) * OUTPUTS + column[None, :], live, 0.0
        )
        pair, four, eight = climb(pair + part, four, eight, number)
    _write(
        eight + (four + pair), zeros, scales, addend, bias, out, row, column, 0, row < rows,
        OUTPUTS, GATED, ACTIVATION, LIMIT, DIVISOR, CAP, ACCUMULATE,
    )  # fmt: skip


def _constants(outputs: int, gated: bool, epilogue: Epilogue) -> dict[str, Any]:
    return {
        "OUTPUTS": outputs,
        "GATED": gated,
        "ACTIVATION": epilogue.activation,
        "LIMIT": epilogue.limit,
        "DIVISOR": epilogue.divisor,
        "CAP": epilogue.cap,
        "ACCUMULATE": epilogue.accumulate,
    }


def add_up(parts: Tensor, scales: Tensor | None, out: Tensor, epilogue: Epilogue) -> None:
    count, rows, outputs = parts.shape
    launch(
        _add_up,
        (triton.cdiv(rows, 16), triton.cdiv(outputs, 128)),
        *(parts, scales, epilogue.addend, epilogue.bias, out, rows, count),
        **_constants(outputs, False, epilogue),
        ROWS=16,
        COLUMNS=128,
        num_warps=4,
    )


def multiply(
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    epilogue: Epilogue,
    bounds: Tensor | None,
    shared_bytes: int,
) -> None:
    tile, slices, spread = tile_for(matrix, x.dtype), matrix.cut.slices, 1
    tiles = triton.cdiv(matrix.outputs, tile.columns)
    tiles *= triton.cdiv(len(x), tile.rows) if bounds is None else 1
    while spread < slices and tiles * spread < _ENOUGH_PROGRAMS:
        spread *= 2
    parts = None
    if slices > 1:  # It is given even if it goes unused, so that the kernel is the same one.
        parts = x.new_empty(
            (spread, len(x) if spread > 1 else 1, matrix.outputs), dtype=torch.float32
        )
    # Stages only fetch ahead, and change no sum.
    stage_bytes = (tile.rows + tile.columns * (1 + matrix.gated)) * tile.depth * x.itemsize
    launch(
        _multiply,
        (tiles, spread if bounds is None else len(bounds) - 1),
        *(x, matrix.values, matrix.scales, epilogue.addend, epilogue.bias, bounds, parts, out),
        *(len(x), slices // spread),
        **_constants(matrix.outputs, matrix.gated, epilogue),
        INPUTS=x.shape[1],
        SLICES=slices,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=min(4, shared_bytes // stage_bytes),
    )
    if parts is not None and spread > 1:
        add_up(parts, matrix.scales, out, epilogue)
