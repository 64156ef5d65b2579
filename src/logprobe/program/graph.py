"""What a family's file writes its equations with. Running them once builds a program."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from logprobe.program import operations as ops
from logprobe.program.memory import KeyValues, Memory, RecurrentState
from logprobe.program.operations import Activation, Program
from logprobe.program.shapes import AttentionShape, DeltaShape, Expert, Module, vector
from logprobe.program.slots import MatrixSlot, Split, VectorSlot, WeightSource


@dataclass
class Value:
    """Stands for a value of the program. After an update in place, it stands for the new one."""

    number: int
    width: int
    split: Split | None


class Graph:
    """Records operations, weight slots and memory.

    A family says where ranks begin to divide a layer, with the `split` of a linear operation. The
    operations after it hand that on, until another linear one has the ranks add up their results.
    """

    def __init__(self, stored: Mapping[str, tuple[int, ...]]) -> None:
        self.stored = stored  # The shapes of the checkpoint's tensors.
        self.embeddings = 0  # The matrix of token embeddings, which every family looks up first.
        self._values: list[tuple[int, Split | None]] = []
        self._matrices: list[MatrixSlot] = []
        self._vectors: list[VectorSlot] = []
        self._memory: list[Memory] = []
        self._operations: list[ops.Operation] = []
        self._body_length = 0

    @property
    def embeddings_name(self) -> str:
        return self._matrices[self.embeddings].sources[0].name

    @property
    def last_memory(self) -> int:
        """The entry of memory that was added last, for a later layer to share."""
        return len(self._memory) - 1

    def prefix(self, *candidates: str) -> str:
        """Picks the prefix that the checkpoint's names have. A bare backbone has none."""
        used = (c for c in candidates if any(name.startswith(c) for name in self.stored))
        return next(used, "")

    def matrix(self, slot: MatrixSlot) -> int:
        self._matrices.append(slot)
        return len(self._matrices) - 1

    def _vector(
        self, sources: Sequence[WeightSource], offset: float = 0.0, split: Split | None = None
    ) -> int:
        self._vectors.append(VectorSlot(tuple(sources), offset, split))
        return len(self._vectors) - 1

    def _remember(self, entry: Memory) -> int:
        self._memory.append(entry)
        return self.last_memory

    def _value(self, width: int, split: Split | None = None) -> Value:
        if split and split.size != width:
            raise ValueError(f"a width of {width} does not divide into {split.units} heads")
        self._values.append((width, split))
        return Value(len(self._values) - 1, width, split)

    def _update(self, x: Value) -> int:
        """Makes `x` stand for a new value, and returns the one that it stood for."""
        before, x.number = x.number, self._value(x.width, x.split).number
        return before

    def lookup(
        self,
        table: Module,
        width: int,
        index: Literal["token", "position", "segment"] = "token",
        *,
        offset: int = 0,
        scale: float = 1.0,
        add_to: Value | None = None,
    ) -> Value:
        out, onto = (add_to, self._update(add_to)) if add_to else (self._value(width), None)
        sources = tuple(table.sources(width))
        slot = self.matrix(MatrixSlot(sources, width, never_quantize=index != "token"))
        self._operations.append(ops.Lookup(out.number, slot, index, offset, scale, onto))
        return out

    def norm(
        self,
        x: Value,
        name: str | None,
        epsilon: float,
        *,
        centered: bool = False,
        bias: bool = False,
        offset: float = 0.0,
        part: tuple[int, int, int] | None = None,
        suffix: str = "weight",
    ) -> Value:
        """Adds an RMS norm or, if `centered`, a layer norm. With no name it has no weight.

        With `part` = (start, groups, size), normalizes those columns of `x` in place.
        """
        (start, groups, size), source = part or (0, 1, x.width), x.number
        assert x.split is None or not groups % x.split.units, "ranks would each have part of a run"
        assert name or start + groups * size == x.width
        out, onto = (x, self._update(x)) if part else (self._value(x.width, x.split), None)
        weight = self._vector([vector(f"{name}.{suffix}", size)], offset) if name else None
        biases = self._vector([vector(f"{name}.bias", size)]) if bias else None
        self._operations.append(
            ops.Norm(source, out.number, weight, biases, epsilon, centered, start, groups, onto)
        )
        return out

    def linear(
        self,
        x: Value,
        *modules: Module,
        bias: bool = False,
        activation: Activation = "none",
        gated: bool = False,
        never_quantize: bool = False,
        add_to: Value | None = None,
        split: Split | Literal["channels"] | None = None,
    ) -> Value:
        """The modules' outputs side by side, or if `gated` activation(first half) * second half."""
        assert x.split is None or (split, activation, gated) == (None, "none", False)
        sources = tuple(source for module in modules for source in module.sources(x.width))
        width, source = sum(source.count for source in sources) // (1 + gated), x.number
        split = Split.of_channels(width) if split == "channels" else split
        rows = split.with_runs(*split.runs * (1 + gated)) if split else None
        never_quantize |= self._body_length > 0
        matrix = self.matrix(MatrixSlot(sources, x.width, gated, never_quantize, rows, x.split))
        offsets = [source for module in modules for source in module.sources(None)]
        biases = self._vector(offsets, split=rows) if bias else None
        out, onto = (add_to, self._update(add_to)) if add_to else (self._value(width, split), None)
        self._operations.append(ops.Linear(source, out.number, matrix, biases, activation, onto))
        return out

    def add(self, x: Value, *, to: Value) -> Value:
        assert x.split == to.split
        onto = self._update(to)
        self._operations.append(ops.Add(x.number, to.number, onto))
        return to

    def multiply(self, x: Value, by: Value, start: int = 0) -> Value:
        """Multiplies `x` in place by the columns of `by` from `start` on, or by its only one."""
        assert x.split == by.split
        onto = self._update(x)
        self._operations.append(ops.Multiply(by.number, x.number, onto, start))
        return x

    def scale(self, x: Value, factor: float = 1.0, tensor: str | None = None) -> Value:
        """Multiplies `x` in place by a constant, and by a tensor that holds a single number."""
        onto, weight = self._update(x), self._vector([vector(tensor, 1)]) if tensor else None
        self._operations.append(ops.Scale(x.number, onto, factor, weight))
        return x

    def angles(self, frequencies: Sequence[float], scale: float) -> Value:
        out = self._value(2 * len(frequencies))
        self._operations.append(ops.Angles(out.number, tuple(frequencies), scale))
        return out

    def attend(
        self,
        projected: Value,
        heads: AttentionShape,
        angles: Value | None = None,
        *,
        scale: float | None = None,
        window: int = 0,
        soft_cap: float = 0.0,
        sinks: str | None = None,
        shared: int | None = None,
        growth: tuple[float, int] = (0.0, 1),
    ) -> Value:
        """Adds attention. Over a `shared` entry of memory, `projected` is queries alone."""
        split = projected.split and heads.split
        out = self._value(heads.queries * heads.size, split and heads.query_split)
        entry = KeyValues(heads.keys, heads.size, split)
        assert shared is None or self._memory[shared] == entry
        by_head = split and split.with_runs(heads.queries // heads.keys)
        self._operations.append(
            ops.Attend(
                projected.number,
                out.number,
                angles.number if angles else None,
                self._remember(entry) if shared is None else shared,
                heads.queries,
                window,
                1 / math.sqrt(heads.size) if scale is None else scale,
                soft_cap,
                self._vector([vector(sinks, heads.queries)], split=by_head) if sinks else None,
                shared is None,
                *growth,
            )
        )
        return out

    def convolve(
        self, x: Value, name: str, taps: int, *, bias: bool = False, activation: Activation = "none"
    ) -> Value:
        """Adds a causal convolution of each column over `taps` tokens."""
        out, split = self._value(x.width, x.split), x.split
        source = WeightSource(f"{name}.weight", (x.width, 1, taps), 0, taps * x.width, True)
        weight = self._vector([source], split=split and split.with_runs(*split.runs * taps))
        biases = self._vector([vector(f"{name}.bias", x.width)], split=split) if bias else None
        memory = self._remember(RecurrentState(1, taps - 1, x.width, split))
        self._operations.append(
            ops.Convolve(x.number, out.number, memory, weight, biases, activation)
        )
        return out

    def delta_rule(
        self, x: Value, rates: Value, heads: DeltaShape, log_decay: str, decay_bias: str
    ) -> Value:
        split = x.split and heads.split
        by_head = split and split.with_runs(heads.values // heads.keys)
        out = self._value(heads.values * heads.value_size, split and split.with_runs(split.runs[2]))
        entry = RecurrentState(heads.values, heads.key_size, heads.value_size, by_head)
        vectors = [
            self._vector([vector(name, heads.values)], split=by_head)
            for name in (log_decay, decay_bias)
        ]
        self._operations.append(
            ops.DeltaRule(
                x.number, out.number, rates.number, self._remember(entry), heads.keys, *vectors
            )
        )
        return out

    def experts(
        self,
        x: Value,
        router: Value,
        experts: Sequence[Expert],
        activation: Activation,
        chosen: int,
        renormalize: bool,
        *,
        scales: str | None = None,
        limit: float = 0.0,
    ) -> Value:
        inner = sum(source.count for source in experts[0].up) // 2
        up, down = [], []
        for expert in experts:
            up.append(self.matrix(MatrixSlot(tuple(expert.up), x.width, True)))
            down.append(self.matrix(MatrixSlot(tuple(expert.down), inner)))
        out = self._value(x.width)
        op = ops.Experts(
            x.number, out.number, router.number, (*up,), (*down,), activation, chosen, renormalize
        )
        if experts[0].up_bias:
            split = Split(len(experts), (2 * inner,))  # A rank takes whole experts.
            up_bias = self._vector([s for e in experts for s in e.up_bias], split=split)
            split = split.with_runs(x.width)
            down_bias = self._vector([s for e in experts for s in e.down_bias], split=split)
            op = replace(op, up_bias=up_bias, down_bias=down_bias)
        factors = self._vector([vector(scales, len(experts))]) if scales else None
        self._operations.append(replace(op, scales=factors, limit=limit))
        return out

    def end_body(self) -> None:
        """Ends the backbone. Operations from here on are the head's."""
        self._body_length = len(self._operations)

    def finish(
        self,
        hidden: Value,
        output: Value,
        vocabulary: int | None,
        logit_cap: float,
        causal: bool,
        logit_divisor: float = 1.0,
    ) -> Program:
        widths, splits = zip(*self._values, strict=True)
        return Program(
            widths=widths,
            splits=splits,
            matrices=tuple(self._matrices),
            vectors=tuple(self._vectors),
            memory=tuple(self._memory),
            body=tuple(self._operations[: self._body_length]),
            hidden=hidden.number,
            head=tuple(self._operations[self._body_length :]),
            output=output.number,
            vocabulary=vocabulary,
            logit_cap=logit_cap,
            causal=causal,
            logit_divisor=logit_divisor,
        )
