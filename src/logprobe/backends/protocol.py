"""What the layers above ask of a back end."""

from collections.abc import Mapping
from typing import Protocol, Self

from logprobe.backends.program import Dtype, Program
from logprobe.backends.step import Floats, Step


class Weights(Protocol):
    """A program's weight slots, filled piece by piece, from several threads if need be."""

    def write_matrix(self, slot: int, row: int, values: Floats, /) -> None: ...

    def write_vector(self, slot: int, start: int, values: Floats, /) -> None: ...

    def swap(self, other: Self, /) -> None:
        """Exchanges contents with weights of the same shapes. Only between steps."""

    def copy_from(self, other: Self, /) -> None: ...


class Runner(Protocol):
    """A program with its weights and its cache memory."""

    def run(self, step: Step, /) -> list[int]:
        """Fills the step's arrays, and returns a token for each draw."""

    def release(self, block: int, /) -> None:
        """Gives a block's memory back until it is next written."""


class Backend(Protocol):
    block_tokens: int
    threads: int
    arithmetic: str  # Equal for back ends that give the same bits.

    def describe(self) -> str: ...

    def free_memory(self) -> int: ...

    def block_bytes(self, program: Program, dtype: Dtype) -> int: ...

    def allocate(self, program: Program, dtype: Dtype, int8: bool = False) -> Weights: ...

    def adapter(self, pairs: Mapping[int, tuple[Floats, Floats]], dtype: Dtype) -> object:
        """For a span's `adapter`: adds second @ first to each of these matrices."""

    def start(self, program: Program, weights: Weights, blocks: int) -> Runner: ...
