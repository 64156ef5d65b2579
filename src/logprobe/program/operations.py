"""A model as data: a static list of operations over values, weight slots and memory.

A value is one float32 row for each token of a step, and exactly one operation assigns it.
Operations name values, matrices, vectors and entries of memory by number.

A field that is added to an operation must come last and have a default that changes nothing, or it
would change the fingerprint of every model that uses the operation.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

from logprobe.program.memory import Memory
from logprobe.program.slots import MatrixSlot, Split, VectorSlot

Dtype = Literal["float32", "bfloat16"]
Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid", "clamped_silu"]


class _Declared:
    """What each operation says about its inputs.

    An input that is called `onto` is the one that the result starts from. No later operation reads
    it, so a back end can compute the result in its place.
    """

    reads: ClassVar[tuple[str, ...]]  # The fields that name its inputs.
    multiplies: ClassVar[tuple[str, ...]] = ()  # Those that it rounds to the model's dtype first.

    def inputs(self) -> dict[str, int]:
        return {name: value for name in self.reads if (value := getattr(self, name)) is not None}


@dataclass(frozen=True)
class Lookup(_Declared):
    """out = onto + scale * table[index + offset]"""

    reads = ("onto",)
    out: int
    table: int
    index: Literal["token", "position", "segment"]
    offset: int
    scale: float
    onto: int | None


@dataclass(frozen=True)
class Norm(_Declared):
    """Layer norm if centered, else RMS norm, of `groups` weight-sized runs from column `start`.

    With no weight, the runs reach to the end of the row. `onto` is the source, if the other columns
    are to be kept.
    """

    reads = ("source", "onto")
    source: int
    out: int
    weight: int | None
    bias: int | None
    epsilon: float
    centered: bool
    start: int
    groups: int
    onto: int | None = None


@dataclass(frozen=True)
class Linear(_Declared):
    """out = onto + activation(matrix @ source + bias), times the up half if gated."""

    reads, multiplies = ("source", "onto"), ("source",)
    source: int
    out: int
    matrix: int
    bias: int | None
    activation: Activation
    onto: int | None


@dataclass(frozen=True)
class Add(_Declared):
    """out = onto + source"""

    reads = ("source", "onto")
    source: int
    out: int
    onto: int


@dataclass(frozen=True)
class Multiply(_Declared):
    """out = onto * the source's columns from `start` on, or times its only column."""

    reads = ("source", "onto")
    source: int
    out: int
    onto: int
    start: int


@dataclass(frozen=True)
class Scale(_Declared):
    """out = onto * (factor * weight), where the weight is a single number."""

    reads = ("onto",)
    out: int
    onto: int
    factor: float
    weight: int | None


@dataclass(frozen=True)
class Angles(_Declared):
    """out = scale * the cosines, then the sines, of position * frequencies."""

    reads = ()
    out: int
    frequencies: tuple[float, ...]
    scale: float


@dataclass(frozen=True)
class Attend(_Declared):
    """Rotates the queries and keys of source = [queries, keys, values], caches, and attends.

    It may overwrite its source, which no later operation reads.
    """

    reads = ("source", "angles")
    source: int
    out: int
    angles: int | None
    memory: int
    heads: int
    window: int  # A token sees those that are fewer than this many positions away. 0 for all.
    scale: float
    soft_cap: float  # 0 for none.
    sinks: int | None = None  # For each head, a score that joins the softmax and has no value.
    stores: bool = True  # If not, the source is queries alone: an earlier layer filled the memory.
    # Queries are multiplied by 1 + growth * log(1 + position // growth_period).
    growth: float = 0.0
    growth_period: int = 1


@dataclass(frozen=True)
class Convolve(_Declared):
    """out = activation(bias + the sum of weight[i] * the source i tokens into its window).

    Each column is convolved on its own, over a window that ends at the token itself. The memory
    holds the rest of that window.
    """

    reads = ("source",)
    source: int
    out: int
    memory: int
    weight: int
    bias: int | None
    activation: Activation


@dataclass(frozen=True)
class DeltaRule(_Declared):
    """The gated delta rule over source = [queries, keys, values] and rates = [b, a].

    Queries and keys are scaled to unit length, and several value heads can share them. At each
    token, the state S of a value head, which is [key size, value size], goes through:

        S *= exp(-exp(log_decay) * softplus(a + decay_bias))
        S += outer(key, sigmoid(b) * (value - key @ S))
        out = query @ S / sqrt(key size)
    """

    reads = ("source", "rates")
    source: int
    out: int
    rates: int
    memory: int
    key_heads: int
    log_decay: int
    decay_bias: int


@dataclass(frozen=True)
class Experts(_Declared):
    """out = the sum, in expert order, of share * down(up(source)) over the chosen experts.

    `clamped_silu` makes g * sigmoid(1.702 * g) * (u + 1) of the gate g and the up half u, after
    cutting g to at most `limit`, and u to within `limit` of zero.
    """

    reads, multiplies = ("source", "router"), ("source",)
    source: int
    out: int
    router: int
    up: tuple[int, ...]
    down: tuple[int, ...]
    activation: Activation
    chosen: int
    renormalize: bool
    up_bias: int | None = None  # Each of these three has every expert's values, one after another.
    down_bias: int | None = None
    scales: int | None = None  # Of the shares.
    limit: float = 0.0


Operation = (
    Lookup
    | Norm
    | Linear
    | Add
    | Multiply
    | Scale
    | Angles
    | Attend
    | Convolve
    | DeltaRule
    | Experts
)


@dataclass(frozen=True)
class Program:
    """A whole model: its operations, values and weight slots, and what it keeps in memory."""

    widths: tuple[int, ...]  # Of the values.
    splits: tuple[Split | None, ...]  # For each value, how ranks divide it, if they do.
    matrices: tuple[MatrixSlot, ...]
    vectors: tuple[VectorSlot, ...]
    memory: tuple[Memory, ...]
    body: tuple[Operation, ...]
    hidden: int  # The body's result, which is cached.
    head: tuple[Operation, ...]  # From `hidden` to `output`.
    output: int
    vocabulary: int | None  # The matrix that gives logits.
    logit_cap: float
    causal: bool
    logit_divisor: float = 1.0

    @property
    def hidden_size(self) -> int:
        return self.widths[self.hidden]

    @property
    def vocab_size(self) -> int:
        return 0 if self.vocabulary is None else self.matrices[self.vocabulary].rows

    @property
    def output_size(self) -> int:
        return self.widths[self.output]

    @property
    def routes_per_token(self) -> int:
        """The experts that one token goes to, in all layers. The cache keeps their numbers."""
        return sum(op.chosen for op in self.body if isinstance(op, Experts))

    @property
    def only_multiplied(self) -> set[int]:
        """The body's values that only products read, which can be kept in the model's dtype."""
        exact = {self.hidden}
        for op in self.body:
            exact |= {value for name, value in op.inputs().items() if name not in op.multiplies}
        return {op.out for op in self.body if "onto" not in op.inputs()} - exact

    @property
    def takes_embeddings(self) -> bool:
        """Whether one row can stand in for a token, which it cannot if ids index several tables."""
        return sum(isinstance(op, Lookup) and op.index == "token" for op in self.body) == 1
