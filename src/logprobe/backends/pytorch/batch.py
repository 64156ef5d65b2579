"""A step's spans as arrays of indices, which go to the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from logprobe.backends.pytorch.weights import Adapter
from logprobe.program.arrays import Ints
from logprobe.program.step import Span, Tap

BLOCK_TOKENS = 32
# A tile is some consecutive tokens of one span. It has its first row, its number of tokens, its
# first position, the end of its keys, the place of its span's blocks in `tables`, and last the
# length of its span if it is the span's first tile, or else 0.
TILE_FIELDS = 6
_ROW_FIELDS = 7
SEGMENT_KEYS = 512  # Attention sums so many keys at a time, from fixed positions, and merges those.
# A step with no more tiles than this would leave a card idle, so its segments are spread out.
_FEW_TILES = 16
_MOST_PARTS = 4096  # Rows times segments. Each keeps a result for every head until the merge.


@dataclass
class Batch:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    segments: Tensor
    offsets: Tensor  # Within the row's span.
    snapshots: Tensor  # The one that the row's span starts from, or -1.
    saves: Tensor  # The snapshot that gets the state after the row, or -1.
    tiles: Tensor
    tables: Tensor
    spread: int = 1  # If not 1, a tile has a program for each segment, and has no more than this.
    embedded: list[tuple[int, Tensor]] = field(default_factory=list)  # Each with its first row.
    adapted: list[tuple[Adapter, Tensor]] = field(default_factory=list)  # Each with its rows.
    taps: Sequence[Tap] = ()


def _aligned(count: int) -> int:
    """Rounds a size up, so that every array starts at an aligned address.

    Triton compiles a kernel again for a pointer that is aligned differently.
    """
    return -(-count // 4) * 4


@dataclass(frozen=True)
class Layout:
    rows: int
    tiles: int
    spread: int = 1

    @property
    def tables_start(self) -> int:
        return _ROW_FIELDS * _aligned(self.rows) + _aligned(self.tiles * TILE_FIELDS)

    def view(self, packed: Tensor) -> Batch:
        stride = _aligned(self.rows)
        *fields, tiles = (packed[i * stride :] for i in range(_ROW_FIELDS + 1))
        tokens, positions, slots, segments, offsets, snapshots, saves = (
            each[: self.rows] for each in fields
        )
        return Batch(
            *(tokens, positions, slots, segments, offsets, snapshots, saves),
            tiles[: self.tiles * TILE_FIELDS].view(self.tiles, TILE_FIELDS),
            packed[self.tables_start :],
            self.spread,
        )


def layout_for(rows: int, tiles: int, keys: int) -> Layout:
    """Lays out a step whose longest sequence has `keys` tokens. Few sizes make few graphs."""
    spread = 1
    while spread * SEGMENT_KEYS < keys:
        spread *= 16
    return Layout(
        rows, tiles, spread if tiles <= _FEW_TILES and rows * spread <= _MOST_PARTS else 1
    )


def idle(layout: Layout, sink: int, tables: int = 0) -> Ints:
    """Packs a step of nothing but padding, with room for so many blocks."""
    packed = np.zeros(layout.tables_start + tables, np.int32)
    rows = packed[: _ROW_FIELDS * _aligned(layout.rows)].reshape(_ROW_FIELDS, -1)
    rows[2], rows[5:] = sink, -1
    return packed


def pack(
    spans: Sequence[Span], tile_tokens: int, causal: bool, sink: int, padded: bool = False
) -> tuple[Layout, Ints]:
    """Packs a step's spans. If `padded`, rows and tiles are filled up to a power of two."""
    tokens: list[int] = []
    tables: list[int] = []
    tiles, facts, saves = [], [], dict[int, int]()
    for span in spans:
        row, count, table = len(tokens), len(span.tokens), len(tables)
        for first in range(0, count, tile_tokens):
            size, position = min(tile_tokens, count - first), span.position + first
            end = position + size if causal else span.position + count
            tiles.append((row + first, size, position, end, table, 0 if first else count))
        snapshot = -1 if span.snapshot is None else span.snapshot
        facts.append(
            (count, row, span.position, table, span.second_segment, span.replayed, snapshot)
        )
        saves |= {row + after - 1: target for after, target in span.saves}
        tokens += span.tokens
        tables += span.blocks[: -(-(span.position + count) // BLOCK_TOKENS)]

    height, count = (1 << (n - 1).bit_length() if padded else n for n in (len(tokens), len(tiles)))
    layout = layout_for(height, count, max(span.position + len(span.tokens) for span in spans))
    packed = idle(layout, sink, len(tables))
    packed[layout.tables_start :] = tables
    by_span = np.array(facts)
    _, firsts, shifts, starts, borders, replayed, snapshots = np.repeat(
        by_span, by_span[:, 0], axis=0
    ).T
    offsets = np.arange(len(tokens)) - firsts
    positions = shifts + offsets
    blocks = packed[layout.tables_start + starts + positions // BLOCK_TOKENS]
    slots = np.where(offsets < replayed, sink, blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS)

    size = _ROW_FIELDS * _aligned(layout.rows)
    rows = packed[:size].reshape(_ROW_FIELDS, -1)
    rows[:6, : len(tokens)] = tokens, positions, slots, positions >= borders, offsets, snapshots
    rows[6, list(saves)] = list(saves.values())
    packed[size : size + len(tiles) * TILE_FIELDS] = np.ravel(tiles)
    return layout, packed
