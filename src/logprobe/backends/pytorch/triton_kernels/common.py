"""What the kernels share."""

import os
from typing import Any

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **settings: Any) -> None:
    # Two variants of a kernel must not differ in which multiplies they fuse with an add.
    kernel[grid](*arguments, enable_fp_fusion=False, **settings)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + left @ right. float32 is IEEE's, never TF32."""
    if _INTERPRETED:
        # Its own dot is wrong in bfloat16, and numpy's depends on a row's place in the tile.
        products = left.to(tl.float32)[:, :, None] * right.to(tl.float32)[None, :, :]
        return sums + tl.sum(products, 1)
    else:  # noqa: RET505 (Triton compiles on after a return.)
        return tl.dot(left, right, sums, input_precision="ieee")


@triton.jit
def climb(
    pair: tl.tensor, four: tl.tensor, eight: tl.tensor, number: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Moves sums up the tree ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7)), once leaf `number` is in.

    The whole is eight + (four + pair). Adding a zero changes nothing.
    """
    if number % 2 == 1:
        pair, four = tl.zeros_like(pair), four + pair
    if number % 4 == 3:
        four, eight = tl.zeros_like(four), eight + four
    return pair, four, eight


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-2 * tl.abs(x))
    size = (1 - decay) / (1 + decay)
    return tl.where(x < 0, -size, size)


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x = x / (1 + tl.exp(-x))
    elif KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "tanh":
        x = tanh(x)
    elif KIND == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif KIND == "clamped_silu":  # The caller clamps.
        x = x / (1 + tl.exp(-1.702 * x))
    return x
