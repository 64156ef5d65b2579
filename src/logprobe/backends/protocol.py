"""What the layers above ask of a back end."""

from collections.abc import Mapping
from typing import Protocol, Self, runtime_checkable

from logprobe.program.arrays import Floats
from logprobe.program.encodings import Codes, Encoding
from logprobe.program.operations import Dtype, Program
from logprobe.program.step import Step


class Weights(Protocol):
    """A program's weight slots, filled piece by piece, from several threads if need be."""

    def write_matrix(self, slot: int, row: int, values: Floats, /) -> None: ...

    def write_codes(self, slot: int, row: int, codes: Codes, encoding: Encoding, /) -> None:
        """Fills rows of a section that has this encoding. A back end may decode them."""

    def write_vector(self, slot: int, start: int, values: Floats, /) -> None: ...

    def take(self, other: Self, /) -> None:
        """Takes the contents of weights of the same shapes, which are spent. Only between steps."""

    def copy_from(self, other: Self, /) -> None: ...


class Runner(Protocol):
    """A program with its weights and its cache memory."""

    def run(self, step: Step, /) -> list[int]:
        """Runs a step. It fills the step's arrays, and returns a token for each `SampleRow`."""

    def head(self) -> object:
        """Its vocabulary head, for a `Reference` in the step of another runner of this kind."""

    def release(self, block: int, /) -> None:
        """Gives a block's memory back until it is next written, if it can."""

    @property
    def block_bytes(self) -> int:
        """The size of what `read_block` gives."""

    def read_block(self, block: int, /) -> bytes: ...

    def write_block(self, block: int, content: bytes, /) -> None:
        """Fills a block with what a runner of the same program, dtype and arithmetic read."""

    # The same four for snapshots of recurrent state.

    def release_snapshot(self, snapshot: int, /) -> None: ...

    @property
    def snapshot_bytes(self) -> int: ...

    def read_snapshot(self, snapshot: int, /) -> bytes: ...

    def write_snapshot(self, snapshot: int, content: bytes, /) -> None: ...


@runtime_checkable
class LaunchingRunner(Protocol):
    """What the self-test asks of a runner that launches kernels on a device."""

    def capture_graphs(self, longest: int, /) -> str | None:
        """Captures the steps that decode sequences of up to so many tokens, or says why not."""

    def run_plainly(self, step: Step, /) -> list[int]:
        """Runs a step with no graph."""

    def drop_graphs(self, reason: str, /) -> None: ...

    def compare_kernels(self, step: Step, /) -> None:
        """Runs a step, and beside each kernel plain PyTorch on the same inputs."""

    def kernel_errors(self) -> Mapping[str, float]:
        """Each kernel's largest error in those steps, as a share of its row's largest value."""


class Backend(Protocol):
    """A kind of hardware: it allocates weights and starts runners on them."""

    block_tokens: int
    step_tokens: int  # The default for the tokens of one step.
    threads: int
    leaves_a_cpu: bool  # Whether Python can run beside a step without slowing it.
    exact: bool  # Whether it keeps the promise.
    shares_cache: bool  # Whether cache memory that one model does not use is free for another.
    has_w8a8: bool  # Whether it can compute in that format.
    has_tensor_cores: bool  # Whether it runs our kernels on a GPU, where float32 does not use them.
    arithmetic: str  # Equal for back ends that give the same bits.

    def describe(self) -> str: ...

    def cache_budget(self, one_context: int, step_tokens: int) -> int:
        """The bytes for all caches, once the weights are loaded."""

    def block_bytes(self, program: Program, dtype: Dtype) -> int: ...

    def snapshot_bytes(self, program: Program) -> int:
        """The size of one sequence's recurrent state, which is 0 for a model that has none."""

    def allocate(
        self, program: Program, dtype: Dtype, int8: bool = False, staged: bool = False
    ) -> Weights:
        """Allocates empty weights. `staged` ones never run: others `take` their contents."""

    def adapter(
        self, program: Program, pairs: Mapping[int, tuple[Floats, Floats]], dtype: Dtype
    ) -> object:
        """Makes a span's `adapter`, which adds second @ first to each of these matrices."""

    def start(
        self, program: Program, weights: Weights, blocks: int, snapshots: int = 0
    ) -> Runner: ...

    def failure(self) -> str | None:
        """Why it can run no more steps, if so. Any thread can ask, also during a step."""

    def close(self) -> None: ...
