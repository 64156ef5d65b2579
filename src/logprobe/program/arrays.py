"""The types of the arrays that pass between the layers."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Bitmask = NDArray[np.uint32]


def bitmask_of(tokens: Iterable[int], size: int) -> Bitmask:
    """The mask that allows these of `size` tokens."""
    allowed = np.zeros(-(-size // 32) * 32, bool)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def allows(mask: Bitmask, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)
