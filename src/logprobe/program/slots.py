"""A program's weight slots: where a checkpoint keeps their values, and how ranks divide them."""

from dataclasses import dataclass

from logprobe.program.encodings import Section


@dataclass(frozen=True)
class WeightSource:
    """`count` rows of a stored tensor, once it is [outputs, inputs]; or values of a vector."""

    name: str
    shape: tuple[int, ...]  # As stored.
    start: int
    count: int
    transposed: bool = False
    step: int = 1  # From one row to the next.
    member: int | None = None  # The tensor is a stack, and this is an index along its first axis.

    @property
    def is_consecutive(self) -> bool:
        """Whether its rows are simply a range of the tensor's."""
        return not self.transposed and self.step == 1 and self.member is None


@dataclass(frozen=True)
class Split:
    """How tensor parallelism divides a dimension, which is made of `units` heads or channels.

    The dimension is a row of runs, such as queries, keys and values. Each run has so many entries
    for every unit, and a rank takes the same units of them all.
    """

    units: int
    runs: tuple[int, ...]
    granule: int = 1  # Ranks take multiples of this many units, if they cannot be even.

    @property
    def size(self) -> int:
        return self.units * sum(self.runs)

    def with_runs(self, *runs: int) -> "Split":
        return Split(self.units, runs, self.granule)

    @classmethod
    def of_channels(cls, count: int) -> "Split":
        return cls(count, (1,), granule=16)  # Kernels like 16.


@dataclass(frozen=True)
class MatrixSlot:
    """Sources stacked by rows. A gated matrix has all gate rows first, then all up rows."""

    sources: tuple[WeightSource, ...]
    columns: int
    gated: bool = False
    never_quantize: bool = False  # Small and decisive, so never quantised.
    row_split: Split | None = None
    column_split: Split | None = None  # Then the ranks' results have to be added up.
    sections: tuple[Section, ...] = ()  # If its format is not the model's own.

    @property
    def rows(self) -> int:
        return sum(source.count for source in self.sources)


@dataclass(frozen=True)
class VectorSlot:
    sources: tuple[WeightSource, ...]
    offset: float = 0.0  # Added on loading.
    split: Split | None = None

    @property
    def size(self) -> int:
        return sum(source.count for source in self.sources)
