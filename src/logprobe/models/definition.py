"""Everything that a folder says about a model, checked before any weight is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from logprobe.backends.program import Dtype, Program
from logprobe.errors import ModelError
from logprobe.models.config import Config
from logprobe.models.families import FAMILIES
from logprobe.models.files.checkpoint import check_tensors, open_checkpoint
from logprobe.models.files.hub import read_json
from logprobe.models.files.tensors import Tensor
from logprobe.models.graph import Graph
from logprobe.models.heads import Head, build_head


@dataclass(frozen=True)
class Definition:
    model_type: str
    architecture: str
    program: Program
    head: Head
    tensors: Mapping[str, Tensor]
    stored_dtype: Dtype  # bfloat16 if the checkpoint is, else float32.
    vocabulary_size: int
    context: int
    segments: int
    eos_ids: tuple[int, ...]
    generation: Mapping[str, Any]  # generation_config.json
    source: tuple[Path, dict[str, Any], int | None]  # The folder, its config, the context wanted.

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Definition":
        """The same model over other tensors, whose names may follow another of its layouts."""
        return _define(*self.source, tensors)


def define(folder: Path, wanted_context: int | None = None) -> Definition:
    if not (values := read_json(folder / "config.json")):
        raise ModelError(f"{folder} has no config.json")
    try:
        return _define(folder, values, wanted_context)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"{folder / 'config.json'} holds an unusable value: {error!r}") from error


def _define(
    folder: Path,
    values: dict[str, Any],
    wanted_context: int | None,
    tensors: Mapping[str, Tensor] | None = None,
) -> Definition:
    model_type, architectures = values.get("model_type"), values.get("architectures")
    architecture = architectures[0] if architectures else "ForCausalLM"
    if model_type not in FAMILIES:
        raise ModelError(
            f"config.json: model_type {model_type!r} ({architecture}) is not implemented, and a "
            f"model's own code is never run. The known types are {', '.join(FAMILIES)}"
        )
    if values.get("quantization_config"):
        raise ModelError("config.json: quantization_config: quantised weights are not supported")
    config = Config(values | values.get("text_config", {}))
    tensors = open_checkpoint(folder) if tensors is None else tensors
    graph = Graph(tensors.keys())
    family = FAMILIES[model_type](graph, config, wanted_context)
    hidden = family.backbone()
    graph.end_body()
    head, output, vocabulary = build_head(family, hidden, architecture, folder)
    program = graph.finish(hidden, output, vocabulary, family.logit_cap, family.causal)
    check_tensors(program, tensors)

    embeddings = program.matrices[graph.embeddings]
    generation = read_json(folder / "generation_config.json")
    declared = [generation.get("eos_token_id"), values.get("eos_token_id")]
    eos_ids = [i for ids in declared for i in (ids if isinstance(ids, list) else [ids])]
    return Definition(
        model_type=model_type,
        architecture=architecture,
        program=program,
        head=head,
        tensors=tensors,
        stored_dtype="bfloat16"
        if tensors[embeddings.sources[0].name].dtype == "BF16"
        else "float32",
        vocabulary_size=embeddings.rows,
        context=family.context,
        segments=family.segments,
        eos_ids=tuple(
            dict.fromkeys(i for i in eos_ids if i is not None and 0 <= i < embeddings.rows)
        ),
        generation=generation,
        source=(folder, values, wanted_context),
    )
