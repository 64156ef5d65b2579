"""A program's weights on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from logprobe.backends.pytorch.slices import Cut, cut_of
from logprobe.program.arrays import Floats
from logprobe.program.encodings import Codes, Encoding
from logprobe.program.operations import Experts, Program

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """CUDA takes its own copy of unpinned memory, so the host need not wait for the device."""
    source = torch.from_numpy(np.require(values, requirements=("C", "W")))
    return source.to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Matrix:
    values: Tensor  # [outputs, inputs], with a first axis more for a stack of experts.
    scales: Tensor | None = None  # For int8: one for each output.
    gated: bool = False
    cut: Cut = field(default_factory=Cut)

    @property
    def outputs(self) -> int:
        return self.values.shape[-2] // (1 + self.gated)

    def __getitem__(self, index: int) -> "Matrix":
        scales = None if self.scales is None else self.scales[index]
        return replace(self, values=self.values[index], scales=scales)


# For each matrix that it changes: the way down to its rank, and the way up.
Adapter = dict[int, tuple[Matrix, Matrix]]


def make_adapter(
    pairs: Mapping[int, tuple[Floats, Floats]], dtype: torch.dtype, device: torch.device
) -> Adapter:
    return {
        slot: (Matrix(upload(down, device).to(dtype)), Matrix(upload(up, device).to(dtype)))
        for slot, (down, up) in pairs.items()
    }


def _own_experts(program: Program, slots: Sequence[int]) -> range:
    """The experts that this rank has. Those of other ranks have no rows."""
    own = [expert for expert, slot in enumerate(slots) if program.matrices[slot].rows]
    return range(own[0], own[-1] + 1)


def row_peaks(values: Floats) -> Floats:
    return np.asarray(np.abs(values).max(axis=1))


class TorchWeights:
    def __init__(
        self, program: Program, dtype: torch.dtype, int8: bool, device: torch.device
    ) -> None:
        self.dtype, self._device = dtype, device
        self._tensors: list[Tensor] = []

        def new(kind: torch.dtype, *shape: int) -> Tensor:
            self._tensors.append(torch.empty(shape, dtype=kind, device=device))
            return self._tensors[-1]

        def matrix(number: int, *stacked: int) -> Matrix:
            slot = program.matrices[number]
            small = int8 and not slot.never_quantize
            values = new(torch.int8 if small else dtype, *stacked, slot.rows, slot.columns)
            scales = new(torch.float32, *stacked, slot.rows) if small else None
            return Matrix(values, scales, slot.gated, Cut() if stacked else cut_of(slot))

        # A layer's experts lie together, so that one launch serves them all.
        groups = [g for op in program.body if isinstance(op, Experts) for g in (op.up, op.down)]
        self.experts = {group: _own_experts(program, group) for group in groups}
        self.stacks = {
            group: matrix(group[own[0]], len(own)) for group, own in self.experts.items()
        }
        members = {
            group[expert]: stack[place]
            for group, stack in self.stacks.items()
            for place, expert in enumerate(self.experts[group])
        }
        self.matrices = [members.get(n) or matrix(n) for n in range(len(program.matrices))]
        self.vectors = [new(torch.float32, slot.size) for slot in program.vectors]

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def write_matrix(
        self, slot: int, row: int, values: Floats, peaks: Floats | None = None, /
    ) -> None:
        """Fills rows. A rank with only some of their columns is given the whole rows' `peaks`."""
        matrix, rows = self.matrices[slot], slice(row, row + len(values))
        given = upload(values, self._device)
        if matrix.scales is not None:
            scales = (row_peaks(values) if peaks is None else peaks) / np.float32(127)
            matrix.scales[rows] = upload(scales, self._device)
            given = (given / matrix.scales[rows, None]).nan_to_num(0).round()
        matrix.values[rows] = given.to(matrix.values.dtype)

    def write_codes(self, slot: int, row: int, codes: Codes, encoding: Encoding, /) -> None:
        self.write_matrix(slot, row, codes.decode(encoding))

    def write_vector(self, slot: int, start: int, values: Floats, /) -> None:
        self.vectors[slot][start : start + len(values)] = upload(values, self._device)

    def copy_from(self, other: Self, /) -> None:
        for own, theirs in zip(self._tensors, other._tensors, strict=True):
            own.copy_(theirs)

    def take(self, other: Self, /) -> None:
        self.copy_from(other)  # Captured graphs hold these addresses.
