"""How each product's depth is cut into slices, which a fixed tree adds up.

The cut follows from the whole matrix, and never from a rank's share or from the batch. A rank owns
whole slices, so its result is a node of the same tree, and any `--tp` gives the same bits.
"""

from dataclasses import dataclass, field

from logprobe.program.slots import MatrixSlot

MOST_SLICES = 8  # A layer's experts are added up in as many groups.
TILE_COLUMNS = 64
_SHORTEST_SLICE = 64
_FILLING_PROGRAMS = 128  # About one for each multiprocessor of a large card.


@dataclass(frozen=True)
class Cut:
    slices: int = 1  # Of the columns that this rank has.
    wide: bool = False  # Whether the whole matrix has outputs enough for wider tiles.
    divided: bool = False  # Whether other ranks have the other columns.


@dataclass(frozen=True)
class SlotShare(MatrixSlot):
    """A rank's share of a matrix."""

    cut: Cut = field(default_factory=Cut)


def cut_of(slot: MatrixSlot) -> Cut:
    """Cuts a matrix whose columns ranks can divide, or that has too few tiles to fill a card."""
    if isinstance(slot, SlotShare):
        return slot.cut
    slices, tiles = 1, -(-slot.rows // TILE_COLUMNS)
    while (
        not slot.gated  # It has many tiles, and twice the sums to keep in registers.
        and (slot.column_split or tiles * slices < _FILLING_PROGRAMS)
        and slices < MOST_SLICES
        and slot.columns % (2 * slices) == 0
        and slot.columns // (2 * slices) >= _SHORTEST_SLICE
    ):
        slices *= 2
    return Cut(slices, wide=slices == 1 and not slot.gated and slot.rows >= 16384)
