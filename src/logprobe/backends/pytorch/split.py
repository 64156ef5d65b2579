"""One rank's share of a program.

The program says which dimensions ranks can divide. A rank takes some heads or channels of each, and
the ranks add up the results of every product whose inputs were divided. Of a layer's experts, a
rank takes whole ones.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from logprobe.backends.pytorch.slices import MOST_SLICES, SlotShare, cut_of
from logprobe.backends.pytorch.weights import row_peaks
from logprobe.program import operations as ops
from logprobe.program.arrays import Floats
from logprobe.program.memory import KeyValues, Memory
from logprobe.program.operations import Operation, Program
from logprobe.program.slots import MatrixSlot, Split, VectorSlot, WeightSource


def _runs_of(runs: Sequence[range], first: int, values: Floats) -> Iterator[tuple[int, Floats]]:
    """The parts of rows from `first` on that lie in the runs, each with its place in them."""
    before = 0
    for run in runs:
        start, end = max(run.start, first), min(run.stop, first + len(values))
        if start < end:
            yield before + start - run.start, values[start - first : end - first]
        before += len(run)


def _sized(count: int) -> tuple[WeightSource]:
    return (WeightSource("", (), 0, count),)


class Share:
    def __init__(self, whole: Program, rank: int, ranks: int) -> None:
        self._whole, self._rank, self._ranks = whole, rank, ranks
        tables = {op.table for op in whole.body if isinstance(op, ops.Lookup)}
        # The head runs on the first rank alone.
        self._absent = {whole.vocabulary} - tables if rank else set()
        mixtures = [op for op in whole.body if isinstance(op, ops.Experts)]
        for op in mixtures:
            own = self._units(Split(len(op.up), (1,)))
            for slots in (op.up, op.down):
                self._absent |= {*slots[: own.start], *slots[own.stop :]}
        divided = (slot for slot in whole.matrices if self._divides(slot.column_split))
        # Whether every rank's sums are a node of the tree that one device has.
        self.keeps_bits = all(map(self._has_whole_slices, divided)) and all(
            len(op.up) < ranks or MOST_SLICES % ranks == 0 for op in mixtures
        )
        self.program = replace(
            whole,
            widths=tuple(map(self._own, whole.widths, whole.splits)),
            splits=(None,) * len(whole.widths),
            matrices=tuple(map(self._matrix, range(len(whole.matrices)))),
            vectors=tuple(map(self._vector, whole.vectors)),
            memory=tuple(map(self._memory, whole.memory)),
            body=tuple(map(self._operation, whole.body)),
        )

    def matrix_parts(
        self, slot: int, row: int, values: Floats
    ) -> Iterator[tuple[int, Floats, Floats]]:
        """Yields this rank's pieces of some rows, each with its place and its whole rows' peaks."""
        matrix = self._whole.matrices[slot]
        rows = [] if slot in self._absent else self._runs(matrix.rows, matrix.row_split)
        for place, part in _runs_of(rows, row, values):
            yield place, self._columns(matrix, part), row_peaks(part)

    def vector_parts(self, slot: int, start: int, values: Floats) -> Iterator[tuple[int, Floats]]:
        vector = self._whole.vectors[slot]
        return _runs_of(self._runs(vector.size, vector.split), start, values)

    def adapter(
        self, pairs: Mapping[int, tuple[Floats, Floats]]
    ) -> dict[int, tuple[Floats, Floats]]:
        def cut(matrix: MatrixSlot, down: Floats, up: Floats) -> tuple[Floats, Floats]:
            parts = _runs_of(self._runs(matrix.rows, matrix.row_split), 0, up)
            return self._columns(matrix, down), np.concatenate([part for _, part in parts])

        own = sorted(pairs.keys() - self._absent)
        return {slot: cut(self._whole.matrices[slot], *pairs[slot]) for slot in own}

    def _divides(self, split: Split | None) -> bool:
        """With fewer heads or channels than ranks, every rank computes all of them."""
        return split is not None and split.units >= self._ranks

    def _units(self, split: Split) -> range:
        """Finds this rank's units. The first rank never has fewer, so its cache sets the size."""
        if not self._divides(split):
            return range(split.units)
        uneven = split.units % self._ranks and split.units >= split.granule * self._ranks
        granule = split.granule if uneven else 1
        granules = -(-split.units // granule)
        start, stop = (
            -(-granules * rank // self._ranks) * granule for rank in (self._rank, self._rank + 1)
        )
        return range(start, min(stop, split.units))

    def _own(self, count: int, split: Split | None) -> int:
        """This rank's part of a count that goes with the number of units."""
        return count * len(self._units(split)) // split.units if split else count

    def _runs(self, size: int, split: Split | None) -> list[range]:
        if split is None:
            return [range(size)]
        units, starts = self._units(split), accumulate(split.runs, initial=0)
        return [
            range(start * split.units + units.start * run, start * split.units + units.stop * run)
            for start, run in zip(starts, split.runs, strict=False)
        ]

    def _columns(self, matrix: MatrixSlot, values: Floats) -> Floats:
        (run,) = self._runs(matrix.columns, matrix.column_split)
        return values[:, run.start : run.stop]

    def _matrix(self, slot: int) -> MatrixSlot:
        matrix = self._whole.matrices[slot]
        rows = 0 if slot in self._absent else self._own(matrix.rows, matrix.row_split)
        columns = self._own(matrix.columns, matrix.column_split)
        cut = cut_of(matrix)
        if self._divides(matrix.column_split):
            slices = cut.slices // self._ranks if self._has_whole_slices(matrix) else 1
            cut = replace(cut, slices=slices, divided=True)
        return SlotShare(_sized(rows), columns, matrix.gated, matrix.never_quantize, cut=cut)

    def _has_whole_slices(self, matrix: MatrixSlot) -> bool:
        assert matrix.column_split
        return not (matrix.column_split.units % self._ranks or cut_of(matrix).slices % self._ranks)

    def _vector(self, vector: VectorSlot) -> VectorSlot:
        return VectorSlot(_sized(self._own(vector.size, vector.split)), vector.offset)

    def _memory(self, entry: Memory) -> Memory:
        if isinstance(entry, KeyValues):
            return KeyValues(self._own(entry.heads, entry.split), entry.size)
        if entry.count == 1:
            return replace(entry, columns=self._own(entry.columns, entry.split), split=None)
        return replace(entry, count=self._own(entry.count, entry.split), split=None)

    def _operation(self, op: Operation) -> Operation:
        split = self._whole.splits[op.out]
        match op:
            case ops.Norm():
                return replace(
                    op, start=self._own(op.start, split), groups=self._own(op.groups, split)
                )
            case ops.Attend():
                return replace(op, heads=self._own(op.heads, split))
            case ops.DeltaRule():
                return replace(op, key_heads=self._own(op.key_heads, split))
        return op
