"""Batch-invariant kernels.

A result's order of roundings depends on the model's shapes and the token's position, and on nothing
else. Sizes that move with the batch are never specialised on, and the compiler may fuse nothing.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from logprobe.backends.pytorch.batch import Batch
from logprobe.backends.pytorch.kernels import Epilogue, Summary
from logprobe.backends.pytorch.triton_kernels import (
    attention,
    matmul,
    mixing,
    norm,
    recurrence,
    vocabulary,
)
from logprobe.backends.pytorch.weights import Matrix
from logprobe.program.operations import Attend, Convolve, DeltaRule, Norm


class TritonKernels:
    exact = True

    def __init__(self, device: torch.device) -> None:
        self.name = f"Triton {triton.__version__}" + (
            "'s interpreter" if device.type == "cpu" else ""
        )
        self.shared_bytes = 99 << 10  # The least of any card that can run these.
        if device.type == "cuda":
            facts = triton.runtime.driver.active.utils.get_device_properties(device.index)
            self.shared_bytes = facts["max_shared_mem"]

    def matmul(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        epilogue: Epilogue,
        bounds: Tensor | None = None,
    ) -> None:
        matmul.multiply(x, matrix, out, epilogue, bounds, self.shared_bytes)

    def add_up(self, parts: Tensor, scales: Tensor | None, out: Tensor, epilogue: Epilogue) -> None:
        matmul.add_up(parts, scales, out, epilogue)

    def mix(
        self,
        results: Tensor,
        places: Tensor,
        experts: Tensor,
        shares: Tensor,
        own: range,
        count: int,
    ) -> Tensor:
        return mixing.mix(results, places, experts, shares, own, count)

    def norm(
        self, x: Tensor, out: Tensor, weight: Tensor | None, bias: Tensor | None, op: Norm
    ) -> None:
        norm.normalize(x, out, weight, bias, op)

    def tile_tokens(self, group: int, dtype: torch.dtype) -> int:
        return attention.tile_rows(group, dtype) // group

    def attend(
        self,
        projected: Tensor,
        angles: Tensor | None,
        cache: Tensor,
        sinks: Tensor | None,
        out: Tensor,
        batch: Batch,
        op: Attend,
        causal: bool,
    ) -> None:
        queries = attention.store(projected, angles, cache, batch, op)
        attention.attend(queries, cache, sinks, out, batch, op, causal)

    def convolve(
        self,
        x: Tensor,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        out: Tensor,
        batch: Batch,
        op: Convolve,
    ) -> None:
        recurrence.convolve(x, states, weight, bias, out, batch, op)

    def delta_rule(
        self,
        x: Tensor,
        rates: Tensor,
        states: Tensor,
        decay: tuple[Tensor, Tensor],
        out: Tensor,
        batch: Batch,
        op: DeltaRule,
    ) -> None:
        recurrence.delta_rule(x, rates, states, decay, out, batch, op)

    def summarize(self, logits: Tensor, targets: Tensor) -> Summary:
        return vocabulary.summarize(logits, targets)

    def reaching(self, logits: Tensor, fractions: Sequence[float]) -> Tensor:
        return vocabulary.reaching(logits, fractions)
