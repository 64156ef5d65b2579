"""Tensors that stay in their file until rows of them are asked for.

Mapping a file and then packing it would count the weights twice in resident memory, so rows are
read a piece at a time.
"""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from logprobe.backends.step import Floats

FLOATS: dict[str, np.dtype[Any]] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(np.uint16),  # The upper half of a float32.
}
LARGEST_HEADER = 100_000_000


class TensorFileError(ValueError):
    """A file of tensors is damaged, or is not what it claims to be."""


@dataclass(frozen=True)
class Tensor:
    file: Path | bytes
    offset: int
    dtype: str  # As safetensors names it.
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # In elements; None if the rows lie one after another.

    @property
    def row_size(self) -> int:
        return self.shape[-1] if len(self.shape) > 1 else 1

    def rows(self, start: int, count: int) -> Floats:
        """Rows of the last axis (elements, of a vector), counted across the axes before it."""
        if self.strides is None:
            values = self._elements(start * self.row_size, count * self.row_size)
            return values.reshape(count, self.row_size)
        values = self._elements(0, extent(self.shape, self.strides))
        view = np.lib.stride_tricks.as_strided(values, self.shape, [4 * s for s in self.strides])
        return view.reshape(-1, self.row_size)[start : start + count]

    def _elements(self, start: int, count: int) -> Floats:
        dtype = FLOATS[self.dtype]
        offset = self.offset + start * dtype.itemsize
        if isinstance(self.file, bytes):
            values = np.frombuffer(self.file, dtype, count, offset)
        else:
            values = np.fromfile(self.file, dtype, count, offset=offset)
        if len(values) != count:
            raise TensorFileError("the file ends inside a tensor")
        if self.dtype == "BF16":
            widened = values.astype(np.uint32)
            widened <<= 16
            return widened.view(np.float32)
        return np.require(values, np.float32, "A")


def extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The number of elements from a strided tensor's first to its last."""
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return last + 1 if all(shape) else 0


def sizes(values: object) -> tuple[int, ...]:
    if not isinstance(values, list | tuple) or not all(type(v) is int and v >= 0 for v in values):
        raise TensorFileError("a shape or an offset is not a list of whole numbers")
    return tuple(values)


def read_safetensors(stream: BinaryIO, file: Path | bytes) -> dict[str, Tensor]:
    length = int.from_bytes(stream.read(8), "little")
    size = stream.seek(0, os.SEEK_END)
    if length > min(size - 8, LARGEST_HEADER):
        raise TensorFileError("it is not in the safetensors format, or is cut short")
    stream.seek(8)
    tensors, end = parse_header(stream.read(length), file)
    if end > size:
        raise TensorFileError(f"it ends inside the tensors, after {size} of {end} bytes")
    return tensors


def parse_header(text: bytes, file: Path | bytes) -> tuple[dict[str, Tensor], int]:
    """The tensors that a safetensors header announces, and the size that the file must have."""
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        entries = [
            (name, str(entry["dtype"]), sizes(entry["shape"]), sizes(entry["data_offsets"]))
            for name, entry in header.items()
        ]
        tensors, start, size = {}, 8 + len(text), 0
        for name, dtype, shape, (begin, end) in entries:
            if dtype in FLOATS and end - begin != math.prod(shape) * FLOATS[dtype].itemsize:
                raise ValueError(f"the bytes of {name} do not match its shape")
            tensors[name], size = Tensor(file, start + begin, dtype, shape), max(size, end)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise TensorFileError(f"the safetensors header is damaged: {error}") from error
    return tensors, start + size


def safetensors_header(
    entries: Mapping[str, tuple[str, tuple[int, ...], int]], metadata: Mapping[str, str]
) -> bytes:
    """What precedes tensors, each given as (dtype, shape, bytes), that follow in that order."""
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, (dtype, shape, size) in entries.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
