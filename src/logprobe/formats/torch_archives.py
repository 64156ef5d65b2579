"""Finds the tensors in what `torch.save` wrote, in its zip format or the one before it."""

import io
import math
import os
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from logprobe.formats.pickles import Name, Reduction, Reference, read_pickle
from logprobe.formats.tensors import StoredTensor, TensorFileError, extent, sizes

_STORAGES = {
    f"torch.{name}Storage": (dtype, size)
    for name, dtype, size in [
        *[("Double", "F64", 8), ("Float", "F32", 4), ("Half", "F16", 2), ("BFloat16", "BF16", 2)],
        *[("Long", "I64", 8), ("Int", "I32", 4), ("Short", "I16", 2), ("Char", "I8", 1)],
        *[("Byte", "U8", 1), ("Bool", "BOOL", 1)],
    ]
}
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# What reading a damaged archive can raise.
_DAMAGE = (
    *(zipfile.BadZipFile, struct.error, ValueError, OverflowError),
    *(OSError, EOFError, RuntimeError),
)
Places = dict[str, tuple[int, int]]  # The offset and size in bytes of each storage.


def read_archive(stream: BinaryIO, file: Path | bytes) -> dict[str, StoredTensor]:
    """The tensors of a state dict by name, or a lone tensor under the empty name."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    zipped = stream.read(4) == b"PK\x03\x04"
    stream.seek(0)
    try:
        content, places = _read_zip(stream) if zipped else _read_legacy(stream)
    except _DAMAGE as error:
        raise TensorFileError(f"it is not a readable torch.save archive: {error}") from error
    if any(offset + length > size for offset, length in places.values()):
        raise TensorFileError("it is cut short")
    return {name: _tensor(call, places, file) for name, call in _reductions(content)}


def _reductions(content: object) -> Iterator[tuple[str, Reduction]]:
    for name, value in content.items() if isinstance(content, dict) else [("", content)]:
        match value:
            case Reduction(Name("torch._utils._rebuild_parameter"), (Reduction() as tensor, *_)):
                yield str(name), tensor
            case Reduction():
                yield str(name), value


def _storage(call: Reduction) -> tuple[str, str, int]:
    """The key, dtype and element size of a tensor's storage."""
    match call:
        case Reduction(
            Name("torch._utils._rebuild_tensor_v2"),
            (Reference(("storage", Name(kind), str(key), *_)), *_),
        ) if kind in _STORAGES:
            return key, *_STORAGES[kind]
    asked = call.function.dotted if isinstance(call.function, Name) else "something unnamed"
    raise TensorFileError(f"it holds a call of {asked}, which is not a plain dense tensor")


def _tensor(call: Reduction, places: Places, file: Path | bytes) -> StoredTensor:
    key, dtype, element = _storage(call)
    match call.arguments:
        case (_, int(first), shape, strides, *_) if key in places and first >= 0:
            shape, strides = sizes(shape), sizes(strides)
        case _:
            raise TensorFileError("a tensor has no storage")
    offset, length = places[key]
    if len(shape) != len(strides) or len(shape) > 8:
        raise TensorFileError("a tensor's strides do not match its shape")
    if max(first + extent(shape, strides), math.prod(shape)) * element > length:
        raise TensorFileError("a tensor is larger than its storage")
    dense = all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))
    strides = tuple(stride * (n > 1) for n, stride in zip(shape, strides, strict=True))
    return StoredTensor(file, offset + first * element, dtype, shape, None if dense else strides)


def _read_zip(stream: BinaryIO) -> tuple[object, Places]:
    content, places = None, {}
    with zipfile.ZipFile(stream) as archive:
        for entry in archive.infolist():
            name = entry.filename.partition("/")[2]
            if entry.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is compressed")
            if name == "data.pkl" and content is None:
                content = read_pickle(io.BytesIO(archive.read(entry)))
            elif name.startswith("data/"):
                stream.seek(entry.header_offset + 26)
                start = entry.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
                places[name.removeprefix("data/")] = (start, entry.file_size)
    return content, places


def _read_legacy(stream: BinaryIO) -> tuple[object, Places]:
    if read_pickle(stream) != _LEGACY_MAGIC:
        raise ValueError("it has no archive's signature")
    _version, _system, content, keys = (read_pickle(stream) for _ in range(4))
    elements = {key: size for key, _, size in (_storage(call) for _, call in _reductions(content))}
    places = {}
    for key in keys if isinstance(keys, list) else ():
        if not isinstance(key, str) or key not in elements:
            raise ValueError("a storage belongs to no tensor")
        length = struct.unpack("<I4x", stream.read(8))[0] * elements[key]
        places[key] = (stream.tell(), length)
        stream.seek(length, os.SEEK_CUR)
    return content, places
