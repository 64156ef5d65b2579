"""The CPU back end, over the C++ module."""

import os
from collections.abc import Mapping
from typing import Literal
from weakref import WeakValueDictionary

from logprobe.backends.cpu import _native
from logprobe.backends.protocol import Weights
from logprobe.backends.resources import (
    available_cores,
    available_cpus,
    available_memory,
    host_cache_budget,
)
from logprobe.errors import ModelError
from logprobe.program.arrays import Floats
from logprobe.program.operations import Dtype, Program
from logprobe.program.registers import with_registers

# Back ends that each want all the cores take turns on one pool. Two pools would fight over them.
_WHOLE_MACHINES = WeakValueDictionary[tuple[int, str, int], _native.Machine]()


def instruction_sets() -> list[str]:
    """Lists the instruction sets that this CPU can run, fastest first."""
    return _native.instruction_sets()


class CpuBackend:
    block_tokens = _native.BLOCK_TOKENS
    step_tokens = 576
    exact = shares_cache = has_w8a8 = True
    has_tensor_cores = False
    arithmetic = "cpu 1"  # Raised whenever a kernel's bits change.

    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        supported = instruction_sets()
        self.isa = isa or os.environ.get("LOGPROBE_ISA") or supported[0]
        if self.isa not in supported:
            raise ModelError(f"LOGPROBE_ISA is {self.isa!r}; this CPU runs {', '.join(supported)}")
        self.threads = threads or available_cores()
        self.leaves_a_cpu = self.threads < available_cpus()
        key = os.getpid(), self.isa, self.threads
        shared = None if threads else _WHOLE_MACHINES.get(key)
        self._machine = shared or _native.Machine(self.isa, self.threads)
        if not threads:
            _WHOLE_MACHINES[key] = self._machine

    def describe(self) -> str:
        return f"CPU, {self.isa}, {self.threads} thread{'s' if self.threads > 1 else ''}"

    def ceilings(self, dtype: Dtype | Literal["int16", "w8a8"]) -> tuple[float, float]:
        """Measures the arithmetic operations, and the bytes read from memory, in a second."""
        return self._machine.operations_per_second(dtype), self._machine.bytes_per_second()

    def cache_budget(self, one_context: int, step_tokens: int) -> int:
        return host_cache_budget(one_context)

    def block_bytes(self, program: Program, dtype: Dtype) -> int:
        return _native.block_bytes(program, dtype)

    def snapshot_bytes(self, program: Program) -> int:
        return _native.snapshot_bytes(program)

    def allocate(
        self, program: Program, dtype: Dtype, int8: bool = False, staged: bool = False
    ) -> _native.Weights:
        matrices = [
            (m.rows, m.columns, m.gated, int8 and not m.never_quantize, m.sections)
            for m in program.matrices
        ]
        free = available_memory()
        try:
            weights = _native.Weights(dtype, matrices, [slot.size for slot in program.vectors])
        except MemoryError:
            raise ModelError(
                f"the weights do not fit the {free / 1e9:.1f} GB that are free"
            ) from None
        if weights.bytes > free:
            raise ModelError(
                f"the weights take {weights.bytes / 1e9:.1f} GB, "
                f"and {free / 1e9:.1f} GB of memory is free"
            )
        return weights

    def adapter(
        self, program: Program, pairs: Mapping[int, tuple[Floats, Floats]], dtype: Dtype
    ) -> _native.Adapter:
        halves = [half for pair in pairs.values() for half in pair]
        weights = _native.Weights(
            dtype, [(len(h), h.shape[1], False, False, ()) for h in halves], []
        )
        for slot, half in enumerate(halves):
            weights.write_matrix(slot, 0, half)
        return _native.Adapter(weights, list(pairs))

    def start(
        self, program: Program, weights: Weights, blocks: int, snapshots: int = 0
    ) -> _native.Model:
        assert isinstance(weights, _native.Weights)
        return _native.Model(self._machine, with_registers(program), weights, blocks, snapshots)

    def failure(self) -> str | None:
        return None

    def close(self) -> None:
        pass
