"""The kernels as ordinary PyTorch operations, for where Triton cannot run.

They round what the Triton kernels round, but PyTorch's order of summation moves with the batch.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from logprobe.backends.pytorch.batch import BLOCK_TOKENS, Batch
from logprobe.backends.pytorch.kernels import Epilogue, Summary, run_size
from logprobe.backends.pytorch.weights import Matrix
from logprobe.program.operations import Activation, Attend, Convolve, DeltaRule, Norm

_PANEL_ELEMENTS = 1 << 20  # Widened a panel at a time, weights stay in the CPU's cache.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "clamped_silu": lambda x: x * torch.sigmoid(1.702 * x),  # The caller clamps.
}


def activated(
    sums: Tensor, activation: Activation, gated: bool = False, limit: float = 0.0
) -> Tensor:
    """Applies an activation. If `gated`, that of the first half is multiplied by the second."""
    if not gated:
        return _ACTIVATIONS[activation](sums)
    gate, up = sums.chunk(2, dim=1)
    if activation == "clamped_silu":
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    return _ACTIVATIONS[activation](gate) * up


def capped(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    cosines, sines = angles[:, None].chunk(2, dim=-1)
    pairs = cosines.shape[-1]
    first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], -1)


def _spans(batch: Batch, states: Tensor) -> Iterator[tuple[range, Tensor]]:
    """Yields the rows of each span, with the state that it starts from."""
    snapshots = batch.snapshots.tolist()
    for row, *_, count in batch.tiles.tolist():
        if count:
            state = states[snapshots[row]]
            yield range(row, row + count), torch.zeros_like(state) if snapshots[row] < 0 else state


def unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _write(
    sums: Tensor, scales: Tensor | None, gated: bool, out: Tensor, epilogue: Epilogue
) -> None:
    if scales is not None:
        sums *= scales
    for term in (epilogue.addend, epilogue.bias):
        if term is not None:
            sums += term
    result = activated(sums, epilogue.activation, gated, epilogue.limit)
    result = capped(result / epilogue.divisor, epilogue.cap)
    out.copy_(out + result if epilogue.accumulate else result)


class PlainKernels:
    name = "plain operations"
    exact = False

    def matmul(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        epilogue: Epilogue,
        bounds: Tensor | None = None,
    ) -> None:
        if bounds is not None:
            for expert, (start, end) in enumerate(itertools.pairwise(bounds.tolist())):
                if start < end:
                    addend, bias = epilogue.addend, epilogue.bias
                    own = replace(
                        epilogue,
                        addend=addend if addend is None else addend[start:end],
                        bias=bias if bias is None else bias.view(len(bounds) - 1, -1)[expert],
                    )
                    self.matmul(x[start:end], matrix[expert], out[start:end], own)
            return
        wide, panels = x.float(), torch.split(matrix.values, max(64, _PANEL_ELEMENTS // x.shape[1]))
        sums = torch.cat([functional.linear(wide, panel.float()) for panel in panels], dim=1)
        _write(sums, matrix.scales, matrix.gated, out, epilogue)

    def add_up(self, parts: Tensor, scales: Tensor | None, out: Tensor, epilogue: Epilogue) -> None:
        _write(parts.sum(0), scales, False, out, epilogue)

    def mix(
        self,
        results: Tensor,
        places: Tensor,
        experts: Tensor,
        shares: Tensor,
        own: range,
        count: int,
    ) -> Tensor:
        is_own = (experts >= own.start) & (experts < own.stop)
        return (torch.where(is_own[:, :, None], results[places], 0) * shares[:, :, None]).sum(1)

    def norm(
        self, x: Tensor, out: Tensor, weight: Tensor | None, bias: Tensor | None, op: Norm
    ) -> None:
        columns = slice(op.start, op.start + op.groups * run_size(x, weight, op))
        runs = x[:, columns].reshape(len(x), op.groups, -1)
        if op.centered:
            runs = runs - runs.mean(-1, keepdim=True)
        runs = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + op.epsilon)
        runs = runs if weight is None else runs * weight
        out[:, columns] = (runs if bias is None else runs + bias).flatten(1)

    def tile_tokens(self, group: int, dtype: torch.dtype) -> int:
        return 128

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
        (_, _, heads, size), slots = cache.shape, batch.slots.long()
        vectors = projected.view(len(out), -1, size)
        queries, keys, values = vectors.tensor_split([op.heads, op.heads + heads], 1)
        if angles is not None:
            queries, keys = rotated(queries, angles), rotated(keys, angles)
        if op.stores:
            # A masked key adds 0 times its value, which is only nothing if the value is finite.
            finite = (values.abs() < 1e38).all(-1, keepdim=True)
            cache[0, slots] = torch.where(finite, keys, torch.nan).to(cache.dtype)
            cache[1, slots] = torch.where(finite, values, 0).to(cache.dtype)
        queries = queries.to(cache.dtype).float().view(len(out), heads, -1, size)

        for row, count, position, end, table, _ in batch.tiles.tolist():
            seen = torch.arange(
                max(0, position - op.window + 1) if op.window else 0, end, device=out.device
            )
            blocks = batch.tables[table + seen // BLOCK_TOKENS]
            keys, values = cache[:, blocks * BLOCK_TOKENS + seen % BLOCK_TOKENS].float()
            scores = torch.einsum("thgd,khd->hgtk", queries[row : row + count], keys) * op.scale
            scores = capped(scores, op.soft_cap)
            age = batch.positions[row : row + count, None] - seen
            hidden = (age.abs() >= (op.window or end)) | ((age < 0) & causal)
            scores = scores.masked_fill(hidden, -torch.inf)
            if sinks is not None:
                scores = torch.cat(
                    [scores, sinks.view(heads, -1, 1, 1).expand(-1, -1, count, 1)], -1
                )
            mixed = torch.einsum("hgtk,khd->thgd", scores.softmax(-1)[..., : len(seen)], values)
            out[row : row + count] = mixed.flatten(1)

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
        taps, saves = weight.view(-1, x.shape[1]), batch.saves.tolist()
        for rows, state in _spans(batch, states):
            whole = torch.cat([state[0], x[rows.start : rows.stop]])
            sums = (whole.unfold(0, len(taps), 1) * taps.T).sum(-1)
            out[rows.start : rows.stop] = _ACTIVATIONS[op.activation](
                sums if bias is None else sums + bias
            )
            for count, row in enumerate(rows, start=1):
                if saves[row] >= 0:
                    states[saves[row], 0] = whole[count : count + len(taps) - 1]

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
        (_, heads, key_size, _), saves = states.shape, batch.saves.tolist()
        both = x[:, : 2 * op.key_heads * key_size].view(len(x), 2, op.key_heads, key_size)
        queries, keys = unit_length(both).repeat_interleave(heads // op.key_heads, 2).unbind(1)
        values = x[:, 2 * op.key_heads * key_size :].view(len(x), heads, -1)
        writes = torch.sigmoid(rates[:, :heads, None])
        decays = torch.exp(-decay[0].exp() * functional.softplus(rates[:, heads:] + decay[1]))
        for rows, first in _spans(batch, states):
            state = first
            for row in rows:
                state = state * decays[row, :, None, None]
                delta = (values[row] - (keys[row, :, None] @ state)[:, 0]) * writes[row]
                state += keys[row, :, :, None] * delta[:, None]
                out[row] = (queries[row, :, None] @ state).flatten() * key_size**-0.5
                if saves[row] >= 0:
                    states[saves[row]] = state

    def summarize(self, logits: Tensor, targets: Tensor) -> Summary:
        peak = logits.amax(1)
        below_peak = peak[:, None] - logits
        weights = torch.exp(-below_peak)
        total = weights.sum(1)
        spread = torch.where(weights > 0, weights * below_peak, 0).sum(1)
        own = logits.gather(1, targets[:, None])
        earlier = torch.arange(logits.shape[1], device=logits.device) < targets[:, None]
        rank = 1 + ((logits > own) | ((logits == own) & earlier)).sum(1)
        return Summary(peak, total.log(), total.log() + spread / total, rank)

    def reaching(self, logits: Tensor, fractions: Sequence[float]) -> Tensor:
        masses = logits.cpu().double().softmax(1).cumsum(1)  # MPS has no float64.
        wanted = torch.tensor(fractions, dtype=torch.float64)[:, None] * masses[:, -1:]
        return ((masses < wanted) | (masses == 0)).sum(1).to(logits.device)
