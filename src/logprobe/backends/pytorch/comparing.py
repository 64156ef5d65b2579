"""Runs every kernel twice on the same inputs, as ours and as plain PyTorch, to compare the two."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from logprobe.backends.pytorch.batch import Batch
from logprobe.backends.pytorch.kernels import Epilogue, Kernels, Summary
from logprobe.backends.pytorch.plain import PlainKernels
from logprobe.backends.pytorch.weights import Matrix
from logprobe.program.operations import Attend, Convolve, DeltaRule, Norm


class ComparingKernels:
    """`errors` gets each kernel's largest error, as a share of the largest value in its row.

    A step goes on from our results, so one kernel's error is never blamed on the next.
    """

    def __init__(self, ours: Kernels) -> None:
        self._ours, self._plain = ours, PlainKernels()
        self.name, self.exact, self.tile_tokens = ours.name, ours.exact, ours.tile_tokens
        self.errors: dict[str, float] = {}

    def _note(self, kernel: str, errors: Tensor) -> None:
        worst = errors.nan_to_num(torch.inf, torch.inf).max().item() if errors.numel() else 0.0
        self.errors[kernel] = max(self.errors.get(kernel, 0.0), worst)

    def _compare(self, kernel: str, found: Tensor, expected: Tensor) -> None:
        found, expected = found.float(), expected.float()
        self._note(kernel, (found - expected).abs() / expected.abs().amax(1, True).clamp(min=1e-20))

    def _both(
        self,
        kernel: str,
        out: Tensor,
        run: Callable[[Kernels, Tensor], None],
        rows: slice = slice(None),
    ) -> None:
        expected = out.clone()
        run(self._ours, out)
        run(self._plain, expected)
        self._compare(kernel, out[rows], expected[rows])

    def matmul(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        epilogue: Epilogue,
        bounds: Tensor | None = None,
    ) -> None:
        rows = slice(None) if bounds is None else slice(int(bounds[0]), int(bounds[-1]))
        self._both("products", out, lambda k, to: k.matmul(x, matrix, to, epilogue, bounds), rows)

    def add_up(self, parts: Tensor, scales: Tensor | None, out: Tensor, epilogue: Epilogue) -> None:
        self._both("sums of ranks", out, lambda k, to: k.add_up(parts, scales, to, epilogue))

    def mix(
        self,
        results: Tensor,
        places: Tensor,
        experts: Tensor,
        shares: Tensor,
        own: range,
        count: int,
    ) -> Tensor:
        found, expected = (
            kernels.mix(results, places, experts, shares, own, count)
            for kernels in (self._ours, self._plain)
        )
        self._compare("sums of experts", found, expected)
        return found

    def norm(
        self, x: Tensor, out: Tensor, weight: Tensor | None, bias: Tensor | None, op: Norm
    ) -> None:
        self._both("norms", out, lambda k, to: k.norm(to if x is out else x, to, weight, bias, op))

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
        def run(kernels: Kernels, to: Tensor) -> None:
            kernels.attend(projected, angles, cache, sinks, to, batch, op, causal)

        self._both("attention", out, run)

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
        self._both(
            "convolutions", out, lambda k, to: k.convolve(x, states, weight, bias, to, batch, op)
        )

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
        self._both(
            "the delta rule",
            out,
            lambda k, to: k.delta_rule(x, rates, states, decay, to, batch, op),
        )

    def summarize(self, logits: Tensor, targets: Tensor) -> Summary:
        found, expected = (
            self._ours.summarize(logits, targets),
            self._plain.summarize(logits, targets),
        )
        # A log's error is already a share of the total.
        self._note(
            "softmax", (found.peak - expected.peak + found.log_total - expected.log_total).abs()
        )
        return found

    def reaching(self, logits: Tensor, fractions: Sequence[float]) -> Tensor:
        found, shares = self._ours.reaching(logits, fractions), logits.cpu().double().softmax(1)
        at, wanted = found.cpu()[:, None], torch.tensor(fractions, dtype=torch.float64)[:, None]
        after = shares.cumsum(1).gather(1, at)
        self._note("sampling", torch.maximum(wanted - after, after - shares.gather(1, at) - wanted))
        return found
