"""Each operation of a program as differentiable PyTorch. Only their gradients are ever used."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from logprobe.backends.pytorch.kernels import run_size
from logprobe.backends.pytorch.plain import activated, rotated, unit_length
from logprobe.program import operations as ops
from logprobe.program.memory import KeyValues, RecurrentState
from logprobe.program.operations import Operation, Program
from logprobe.training.policy import mixers
from logprobe.training.policy.slots import Key, Slots

Values = Mapping[int, Tensor]


@dataclass(frozen=True)
class Batch:
    """Whole sequences, one after another. A value has a row for each of their tokens."""

    tokens: Tensor
    positions: Tensor
    lengths: Sequence[int]
    padding: Mapping[Key, int | None]  # By the name of a table, the id whose row is not trained.

    def by_sequence(self, mix: Callable[..., Tensor], *values: Tensor) -> Tensor:
        """Calls `mix` on [sequences, tokens, ...] for each run of sequences of one length."""
        shapes = [(len(list(run)), length) for length, run in groupby(self.lengths)]
        pieces = (value.split([count * length for count, length in shapes]) for value in values)
        mixed = [
            mix(*(piece.unflatten(0, shape) for piece in own)).flatten(0, 1).flatten(1)
            for shape, *own in zip(shapes, *pieces, strict=True)
        ]
        return torch.cat(mixed) if mixed[1:] else mixed[0]


def storing(program: Program, op: ops.Attend) -> ops.Attend:
    """The operation whose keys and values this one attends over, which may be itself."""
    return next(o for o in program.body if isinstance(o, ops.Attend) and o.memory == op.memory)


class _Affine(torch.autograd.Function):
    """x @ (weight + up @ down).T + bias, which is not computed again if it is `known`."""

    @staticmethod
    def forward(
        ctx: Any,
        known: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor,
    ) -> Tensor:
        thin = None if down is None else x @ down.T
        ctx.save_for_backward(x, weight, down, up, thin)
        if known is not None:
            return known.detach()
        sums = functional.linear(x, weight, bias)
        return sums if thin is None else sums.addmm_(thin, up.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (x, weight, down, up, thin) = gradients, ctx.saved_tensors
        _, for_x, for_weight, for_bias, for_down, for_up = ctx.needs_input_grad
        narrow = None if down is None else gradient @ up
        of_x = gradient @ weight if for_x else None
        if of_x is not None and narrow is not None:
            of_x.addmm_(narrow, down)
        return (
            None,
            of_x,
            gradient.T @ x if for_weight else None,
            gradient.sum(0) if for_bias else None,
            narrow.T @ x if for_down and narrow is not None else None,
            gradient.T @ thin if for_up else None,
        )


@dataclass(frozen=True)
class Formulas:
    program: Program
    batch: Batch
    slots: Slots
    dtype: torch.dtype  # Of the products.
    # What the kernels have computed: by its result, the sums of a linear operation; and values.
    sums: Values
    known: Values

    def apply(self, op: Operation, values: Values) -> Tensor:
        match op:
            case ops.Lookup():
                indices = self.batch.tokens if op.index == "token" else self.batch.positions
                padding = self.batch.padding.get(self.program.matrices[op.table].sources[0].name)
                found = functional.embedding(
                    indices + op.offset, self.slots.matrix(op.table), padding
                )
                result = found.float() * op.scale
            case ops.Linear():
                bias, known = self.slots.optional_vector(op.bias), self.sums.get(op.out)
                sums = self._affine(values[op.source], op.matrix, bias, known)
                result = activated(sums, op.activation, self.program.matrices[op.matrix].gated)
            case ops.Add():
                result = values[op.source]
            case ops.Norm():
                return self._norm(op, values[op.source].float())
            case ops.Multiply():
                x = values[op.onto]
                return x * values[op.source][:, op.start : op.start + x.shape[1]]
            case ops.Scale():
                weight = self.slots.optional_vector(op.weight)
                return values[op.onto] * (op.factor if weight is None else op.factor * weight)
            case ops.Attend():
                return self._attend(op, values)
            case ops.Convolve():
                return self._convolve(op, values[op.source].float())
            case ops.DeltaRule():
                return self._delta_rule(op, values[op.source].float(), values[op.rates].float())
            case ops.Experts():
                return self._experts(op, values[op.source], values[op.router].float())
            case ops.Angles():
                raise AssertionError(f"{op} has no gradient")
        return result if op.onto is None else values[op.onto].float() + result

    def _affine(
        self, x: Tensor, slot: int, bias: Tensor | None, known: Tensor | None = None
    ) -> Tensor:
        operands = x, self.slots.matrix(slot), bias, *self.slots.pair(slot)
        function: Any = _Affine
        sums: Tensor = function.apply(
            known, *(t if t is None else t.to(self.dtype) for t in operands)
        )
        return sums

    def _norm(self, op: ops.Norm, x: Tensor) -> Tensor:
        weight, bias = map(self.slots.optional_vector, (op.weight, op.bias))
        size = run_size(x, weight, op)
        widths = [op.start, op.groups * size, x.shape[1] - op.start - op.groups * size]
        whole = widths[1] == x.shape[1]
        parts = [x, x, x] if whole else list(x.split(widths, 1))
        runs = parts[1].unflatten(1, (op.groups, size))
        if op.centered:
            runs = functional.layer_norm(runs, (size,), weight, None, op.epsilon)
        else:
            runs = functional.rms_norm(runs, (size,), weight, op.epsilon)
        parts[1] = (runs if bias is None else runs + bias).flatten(1)
        return parts[1] if whole else torch.cat(parts, 1)

    def _attend(self, op: ops.Attend, values: Values) -> Tensor:
        shape, first = self.program.memory[op.memory], storing(self.program, op)
        assert isinstance(shape, KeyValues)
        heads = values[first.source].unflatten(1, (-1, shape.size))
        queries, keys, contents = heads.split([first.heads, shape.heads, shape.heads], 1)
        if not op.stores:
            queries = values[op.source].unflatten(1, (-1, shape.size))
        if op.growth:
            periods = self.batch.positions[:, None, None] // op.growth_period
            queries = queries * (1 + op.growth * torch.log1p(periods))
        queries, keys = (
            x if angles is None else rotated(x, values[angles])
            for x, angles in ((queries, op.angles), (keys, first.angles))
        )
        sinks = self.slots.optional_vector(op.sinks)
        return self.batch.by_sequence(
            lambda queries, keys, contents: mixers.attend(queries, keys, contents, op, sinks),
            *(each.to(self.dtype) for each in (queries, keys, contents)),
        )

    def _convolve(self, op: ops.Convolve, x: Tensor) -> Tensor:
        taps = self.slots.vector(op.weight).view(-1, x.shape[1])
        sums = self.batch.by_sequence(lambda own: mixers.convolve(own, taps), x)
        bias = self.slots.optional_vector(op.bias)
        return activated(sums if bias is None else sums + bias, op.activation)

    def _delta_rule(self, op: ops.DeltaRule, x: Tensor, rates: Tensor) -> Tensor:
        shape = self.program.memory[op.memory]
        assert isinstance(shape, RecurrentState)
        heads, key_size, value_size = shape.shape
        both, contents = x.split([2 * op.key_heads * key_size, heads * value_size], 1)
        both = unit_length(both.unflatten(1, (2, op.key_heads, key_size)))
        queries, keys = both.repeat_interleave(heads // op.key_heads, 2).unbind(1)
        writes, steps = rates.chunk(2, 1)
        steps = functional.softplus(steps + self.slots.vector(op.decay_bias))
        return self.batch.by_sequence(
            mixers.delta_rule,
            *(queries * key_size**-0.5, keys, contents.unflatten(1, (heads, value_size))),
            *(writes.sigmoid(), -self.slots.vector(op.log_decay).exp() * steps),
        )

    def _experts(self, op: ops.Experts, x: Tensor, router: Tensor) -> Tensor:
        # The kernels' own logits choose, so every token goes where it went in the forward pass.
        ranked = self.known[op.router].sort(dim=1, descending=True, stable=True).indices
        chosen = ranked[:, : op.chosen]
        if op.renormalize:
            shares = router.gather(1, chosen).softmax(1)
        else:
            shares = router.softmax(1).gather(1, chosen)
        if op.scales is not None:
            shares = shares * self.slots.vector(op.scales)[chosen]

        count, order = len(op.up), chosen.flatten().argsort(stable=True)
        up_biases, down_biases = (
            [None] * count if slot is None else self.slots.vector(slot).chunk(count)
            for slot in (op.up_bias, op.down_bias)
        )
        sizes = chosen.flatten().bincount(minlength=count).tolist()
        results = []
        for expert, own in enumerate(x.index_select(0, order // op.chosen).split(sizes)):
            if len(own):
                sums = self._affine(own, op.up[expert], up_biases[expert])
                inner = activated(sums, op.activation, True, op.limit)
                results.append(self._affine(inner, op.down[expert], down_biases[expert]))
        unsorted = torch.cat(results).index_select(0, order.argsort())
        return (unsorted.view(*chosen.shape, -1) * shares[:, :, None]).sum(1)
