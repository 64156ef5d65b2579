"""A model in memory, and the same model once an engine serves it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from logprobe.backends.protocol import Backend, Weights
from logprobe.engine import Adapter
from logprobe.models.definition import Definition
from logprobe.models.heads import Head
from logprobe.models.loading import Digests, load_weights
from logprobe.program.operations import Dtype, Program
from logprobe.service.loading import fingerprint
from logprobe.service.settings import ModelSettings
from logprobe.text.grammar import Grammars
from logprobe.text.tokenizer import Tokenizer
from logprobe.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from logprobe.service.loading.self_test import SelfTest

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LoadedModel:
    """A model's program and weights, with its tokenizer, templates and defaults."""

    settings: ModelSettings
    commit: str | None
    definition: Definition
    dtype: Dtype
    context: int
    weights: Weights
    digests: Digests  # Of the weights as they were loaded.
    block_bytes: int
    snapshot_bytes: int  # Of its recurrent state; 0 if it has none.

    head: Head  # The checkpoint's, or the one that its adapter brings.
    adapter: Adapter | None
    borrowed: Sequence[str]  # The base's tensors that the adapter's head has a copy of.

    tokenizer: Tokenizer
    vocabulary: Vocabulary
    templates: Mapping[str, str]
    grammars: Grammars
    eos_ids: tuple[int, ...]
    defaults: Mapping[str, Any]  # For sampling.
    _warnings: set[str] = field(default_factory=set)

    @property
    def names(self) -> tuple[str, ...]:
        return self.settings.served_names

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def program(self) -> Program:
        return self.definition.program

    @property
    def vocab_size(self) -> int:
        return self.definition.vocab_size

    @property
    def number_format(self) -> str:
        """For people to read, such as `int8`, or `Q4_K+Q6_K with bfloat16`."""
        if types := self.definition.quantized_types:
            return f"{'+'.join(types)} with {self.dtype}"
        return self.settings.quantization or self.dtype

    @property
    def output_size(self) -> int:
        """The width of its head's output, which may be that of an adapter's."""
        own = self.adapter.head if self.adapter else None
        return (own.program if own else self.program).output_size

    @property
    def has_one_output(self) -> bool:
        return self.output_size == 1 and self.head.pooling not in ("each", "steps")

    def warn_once(self, message: str) -> None:
        """Logs a warning about what callers send, the first time that it applies to this model."""
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)

    def fingerprint_of(self, digests: Digests, backend: Backend) -> str:
        number_format = self.settings.quantization or self.dtype
        normalization = self.definition.head.normalization or ()
        return fingerprint.of_model(
            self.program, digests, number_format, backend.arithmetic, *normalization
        )

    def former_fingerprint(self, backend: Backend) -> str | None:
        """The fingerprint that progress files of format 1 have for this model, if it differs."""
        if (program := fingerprint.with_experts_joined(self.program)) == self.program:
            return None
        digests = load_weights(program, self.definition.tensors, None, backend.threads)
        own = self.adapter.fingerprint if self.adapter else ""
        return self.fingerprint_of(digests, backend) + own


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ServedModel(LoadedModel):
    """A loaded model that has its place in an engine. An adapter is a view of its base."""

    model_id: int  # Its index in the engine.
    capacity: int  # The most tokens that the KV cache can hold for it.
    self_test: "SelfTest | None" = None
    parent: str | None = None  # For an adapter, the name of its base.

    @property
    def longest(self) -> int:
        """The most tokens of one sequence: its context, unless the cache holds fewer."""
        return min(self.context, self.capacity)
