"""Runs a program's operations over one batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from logprobe.backends.pytorch.batch import Batch
from logprobe.backends.pytorch.cache import Cache
from logprobe.backends.pytorch.kernels import Epilogue, Kernels
from logprobe.backends.pytorch.weights import Matrix, TorchWeights, upload
from logprobe.program import operations as ops
from logprobe.program.arrays import Floats
from logprobe.program.operations import Operation, Program
from logprobe.program.registers import with_registers

Registers = dict[int, Tensor]
Gather = Callable[[Tensor], Tensor]  # Stacks every rank's tensor, in rank order.


class Layers:
    def __init__(
        self,
        program: Program,
        weights: TorchWeights,
        cache: Cache,
        kernels: Kernels,
        gather: Gather | None,
    ) -> None:
        self._program, self._weights, self._cache = with_registers(program), weights, cache
        self._kernels, self._gather = kernels, gather
        rounded = program.only_multiplied
        self._rounded = [op.out in rounded for op in program.body]
        layers = [op for op in program.body if isinstance(op, ops.Experts)]
        routes = cache.routes.split([op.chosen for op in layers], dim=1)
        self._routes = {op.up: own for op, own in zip(layers, routes, strict=True)}
        self._frequencies = {
            op.frequencies: torch.tensor(op.frequencies, dtype=torch.float32, device=cache.device)
            for op in program.body
            if isinstance(op, ops.Angles)
        }

    def run_body(self, batch: Batch) -> None:
        """Runs the layers over a batch.

        Its results go to the cache. It never waits for the device, so it can be captured.
        """
        registers: Registers = {}
        taps = {(tap.operation, tap.sums): tap.out for tap in batch.taps}
        for number, op in enumerate(self._program.body):
            if (number, True) in taps:
                assert isinstance(op, ops.Linear)
                taps[number, True].copy_(self._sums(op, registers, batch))
            dtype = self._weights.dtype if self._rounded[number] else torch.float32
            registers[op.out] = self._apply(op, registers, batch, dtype)
            if (number, False) in taps:
                taps[number, False].copy_(registers[op.out])
        self._cache.hidden.index_copy_(0, batch.slots.long(), registers[self._program.hidden])

    def run_head(self, hidden: Tensor) -> Tensor:
        registers = {self._program.hidden: hidden}
        for op in self._program.head:
            if isinstance(op, ops.Norm):
                registers[op.out] = self._norm(op, registers, torch.float32)
            else:
                assert isinstance(op, ops.Linear)
                registers[op.out] = self._linear(op, registers, None, torch.float32)
        return registers[self._program.output]

    def logits(self, slots: Sequence[int]) -> Tensor:
        return self._project(self._cache.hidden_at(slots))

    def logits_from(self, hidden: Floats) -> Tensor:
        device = self._cache.device  # It may not be the device of the step that asks.
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            return self._project(upload(hidden, device))

    def _project(self, hidden: Tensor) -> Tensor:
        assert self._program.vocabulary is not None
        matrix = self._weights.matrices[self._program.vocabulary]
        epilogue = Epilogue(divisor=self._program.logit_divisor, cap=self._program.logit_cap)
        return self._multiply(hidden, matrix, epilogue)

    def _multiply(
        self,
        x: Tensor,
        matrix: Matrix,
        epilogue: Epilogue = Epilogue(),  # noqa: B008 (It is frozen.)
        dtype: torch.dtype = torch.float32,
        bounds: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        out = x.new_empty((len(x), matrix.outputs), dtype=dtype) if out is None else out
        if matrix.cut.divided:  # The epilogue waits for all the sums, as it does on one device.
            own = replace(matrix, scales=None, cut=replace(matrix.cut, divided=False))
            return self._add_ranks(self._multiply(x, own), matrix.scales, out, epilogue)
        self._kernels.matmul(x.to(self._weights.dtype), matrix, out, epilogue, bounds)
        return out

    def _add_ranks(
        self, own: Tensor, scales: Tensor | None, out: Tensor, epilogue: Epilogue
    ) -> Tensor:
        assert self._gather
        self._kernels.add_up(self._gather(own), scales, out, epilogue)
        return out

    def _vector(self, slot: int | None) -> Tensor | None:
        return None if slot is None else self._weights.vectors[slot]

    def _apply(
        self, op: Operation, registers: Registers, batch: Batch, dtype: torch.dtype
    ) -> Tensor:
        match op:
            case ops.Lookup():
                found = self._lookup(op, batch)
                return found if op.onto is None else registers[op.onto].add_(found)
            case ops.Norm():
                return self._norm(op, registers, dtype)
            case ops.Linear():
                return self._linear(op, registers, self._adapt(op, registers, batch), dtype)
            case ops.Add():
                return registers[op.onto].add_(registers[op.source])
            case ops.Multiply():
                x = registers[op.onto]
                return x.mul_(registers[op.source][:, op.start : op.start + x.shape[1]])
            case ops.Scale():
                weight = self._vector(op.weight)
                return registers[op.onto].mul_(op.factor if weight is None else op.factor * weight)
            case ops.Angles():
                # The angle is rounded to float32, as it was when the model was trained.
                angles = batch.positions[:, None].float() * self._frequencies[op.frequencies]
                return torch.cat([angles.cos(), angles.sin()], dim=1) * op.scale
            case ops.Attend():
                return self._attend(op, registers, batch, dtype)
            case ops.Convolve():
                x, states = registers[op.source], self._cache.memory[op.memory]
                out, weight = torch.empty_like(x, dtype=dtype), self._weights.vectors[op.weight]
                self._kernels.convolve(x, states, weight, self._vector(op.bias), out, batch, op)
                return out
            case ops.DeltaRule():
                x, states = registers[op.source], self._cache.memory[op.memory]
                out = x.new_empty((len(x), self._program.widths[op.out]), dtype=dtype)
                decay = self._weights.vectors[op.log_decay], self._weights.vectors[op.decay_bias]
                self._kernels.delta_rule(x, registers[op.rates], states, decay, out, batch, op)
                return out
            case ops.Experts():
                return self._experts(op, registers[op.source], registers[op.router], batch)

    def _norm(self, op: ops.Norm, registers: Registers, dtype: torch.dtype) -> Tensor:
        x = registers[op.source]
        out = torch.empty_like(x, dtype=dtype) if op.onto is None else x
        self._kernels.norm(x, out, self._vector(op.weight), self._vector(op.bias), op)
        return out

    def _attend(
        self, op: ops.Attend, registers: Registers, batch: Batch, dtype: torch.dtype
    ) -> Tensor:
        x, cache, width = (
            registers[op.source],
            self._cache.memory[op.memory],
            self._program.widths[op.out],
        )
        if op.growth:
            periods = (batch.positions[:, None] // op.growth_period).float()
            x[:, :width] *= 1 + op.growth * torch.log(1 + periods)
        out, sinks = x.new_empty((len(x), width), dtype=dtype), self._vector(op.sinks)
        rotation = None if op.angles is None else registers[op.angles]
        self._kernels.attend(x, rotation, cache, sinks, out, batch, op, self._program.causal)
        return out

    def _lookup(self, op: ops.Lookup, batch: Batch) -> Tensor:
        table = self._weights.matrices[op.table]
        rows = {"token": batch.tokens, "position": batch.positions, "segment": batch.segments}[
            op.index
        ]
        rows = rows + op.offset if op.offset else rows
        found = table.values.index_select(0, rows).float()
        if table.scales is not None:
            found *= table.scales.index_select(0, rows)[:, None]
        if op.scale != 1:
            found *= op.scale
        for first, given in batch.embedded if op.index == "token" else ():
            found[first : first + len(given)] = given
        return found

    def _adapt(self, op: ops.Linear, registers: Registers, batch: Batch) -> Tensor | None:
        """What each row's adapter adds to a matrix's sums."""
        addend, x = None, registers[op.source]
        for adapter, rows in batch.adapted:
            if op.matrix in adapter:
                down, up = adapter[op.matrix]
                down = replace(down, cut=replace(self._weights.matrices[op.matrix].cut, wide=False))
                if addend is None:
                    addend = x.new_zeros((len(x), up.outputs), dtype=torch.float32)
                addend[rows] = self._multiply(self._multiply(x[rows], down), up)
        return addend

    def _adapt_experts(
        self, slots: Sequence[int], x: Tensor, rows: Tensor, bounds: Tensor, batch: Batch
    ) -> Tensor | None:
        """The same for inputs that are sorted by expert. `rows` has each one's row of the batch."""
        addend = None
        for adapter, own in batch.adapted:
            if not (changed := [expert for expert, slot in enumerate(slots) if slot in adapter]):
                continue
            places = torch.isin(rows, own).nonzero()[:, 0]
            limits = torch.searchsorted(places, bounds.long()).tolist()
            for expert in changed:
                if len(at := places[limits[expert] : limits[expert + 1]]):
                    down, up = adapter[slots[expert]]
                    if addend is None:
                        addend = x.new_zeros((len(x), up.outputs), dtype=torch.float32)
                    addend[at] = self._multiply(self._multiply(x[at], down), up)
        return addend

    def _sums(self, op: ops.Linear, registers: Registers, batch: Batch) -> Tensor:
        """What goes into an activation. The kernel never writes that, so it runs once more."""
        matrix = replace(self._weights.matrices[op.matrix], gated=False)
        epilogue = Epilogue(self._adapt(op, registers, batch), self._vector(op.bias))
        return self._multiply(registers[op.source], matrix, epilogue)

    def _linear(
        self, op: ops.Linear, registers: Registers, addend: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        x, matrix = registers[op.source], self._weights.matrices[op.matrix]
        epilogue = Epilogue(
            addend, self._vector(op.bias), op.activation, accumulate=op.onto is not None
        )
        onto = None if op.onto is None else registers[op.onto]
        return self._multiply(x, matrix, epilogue, dtype, out=onto)

    def _experts(self, op: ops.Experts, x: Tensor, router: Tensor, batch: Batch) -> Tensor:
        best = router.sort(dim=1, descending=True, stable=True).indices[:, : op.chosen]
        self._routes[op.up].index_copy_(0, batch.slots.long(), best.int())
        experts = best.sort(dim=1).values.contiguous()
        logits = router.gather(1, experts)
        whole = self._kernels.summarize(
            logits if op.renormalize else router, torch.zeros_like(best[:, 0])
        )
        shares = torch.exp(logits - whole.peak[:, None] - whole.log_total[:, None])
        if op.scales is not None:
            shares *= self._weights.vectors[op.scales][experts]

        # Sorted by expert, each expert's rows lie together.
        owners, order = experts.flatten().sort(stable=True)
        own = self._weights.experts[op.up]
        borders = torch.arange(own.start, own.stop + 1, device=x.device)
        bounds = torch.searchsorted(owners, borders, out_int32=True)
        up, down = self._weights.stacks[op.up], self._weights.stacks[op.down]
        rows = order // op.chosen
        addend = self._adapt_experts(
            op.up[own.start : own.stop], inputs := x[rows], rows, bounds, batch
        )
        activate = Epilogue(addend, self._vector(op.up_bias), op.activation, op.limit)
        inner = self._multiply(inputs, up, activate, self._weights.dtype, bounds)
        addend = self._adapt_experts(op.down[own.start : own.stop], inner, rows, bounds, batch)
        results = self._multiply(
            inner, down, Epilogue(addend, self._vector(op.down_bias)), bounds=bounds
        )
        places = torch.empty_like(order).index_copy_(
            0, order, torch.arange(len(order), device=x.device)
        )
        total = self._kernels.mix(
            results, places.view_as(experts), experts, shares, own, len(op.up)
        )
        if len(own) == len(op.up):
            return total
        return self._add_ranks(total, None, torch.empty_like(total), Epilogue())
