"""The head that a checkpoint's architecture calls for, and the positions that it reads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from logprobe.errors import ModelError
from logprobe.models.families.base import Family
from logprobe.models.files.hub import read_json
from logprobe.models.graph import Module, Value

Pooling = Literal["last", "first", "mean", "each", "steps"]
_SENTENCE_POOLING: dict[str, Pooling] = {
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last",
}


@dataclass(frozen=True)
class Head:
    task: Literal["generate", "score", "embed"]
    pooling: Pooling = "last"
    labels: tuple[str, ...] = ()
    activation: Literal["none", "sigmoid", "softmax"] = "none"  # From outputs to probabilities.
    padding_id: int | None = None  # Passed over in the search for the last token.
    closing_id: int | None = None  # Ends every conversation that is scored.


def build_head(
    family: Family, hidden: Value, architecture: str, folder: Path
) -> tuple[Head, Value, int | None]:
    """The head, its output, and for a language model the matrix that gives its logits."""
    graph, config = family.graph, family.config
    if family.causal and architecture.endswith(
        ("CausalLM", "LMHeadModel", "ConditionalGeneration")
    ):
        if config.get("tie_word_embeddings"):
            return Head("generate"), hidden, graph.embeddings
        name = graph.prefix(f"{family.lm_head}.").rstrip(".") or "lm_head"
        sources = Module(name, config.size("vocab_size")).sources(hidden.width)
        return Head("generate"), hidden, graph.matrix(sources, hidden.width)

    names = config.get("id2label", {})
    count = len(names) or config.size("num_labels", 2)
    pooling: Pooling = "last"
    padding_id = closing_id = None
    if architecture.endswith("ForSequenceClassification"):
        output = family.sequence_head(hidden, count)
        pooling, padding_id = "last" if family.causal else "first", config.get("pad_token_id")
    elif architecture.endswith("ForTokenClassification"):
        bias = f"{family.token_head}.bias" in graph.tensor_names
        output, pooling = graph.linear(hidden, Module(family.token_head, count), bias=bias), "each"
    elif architecture in ("Qwen2ForRewardModel", "Qwen2ForProcessRewardModel"):
        pooling, count = ("steps", 2) if "Process" in architecture else ("last", 1)
        x = graph.linear(hidden, Module("score.0", hidden.width), bias=True, activation="relu")
        output = graph.linear(x, Module("score.2", count), bias=True)
    elif architecture == "InternLM2ForRewardModel":
        output = graph.linear(hidden, Module("v_head", 1))
        closing_id = config.size("reward_token_id")
    elif (
        architecture.endswith("Model") and "For" not in architecture and "Head" not in architecture
    ):
        return Head("embed", _sentence_pooling(folder, family.causal)), hidden, None
    else:
        raise ModelError(f"config.json: the architecture {architecture} is not implemented")

    labels = tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(output.width))
    problem = config.get("problem_type")
    separate = output.width == 1 or problem == "multi_label_classification"
    activation: Literal["none", "sigmoid", "softmax"] = (
        "none"
        if problem == "regression" or architecture.endswith("ForRewardModel")
        else "sigmoid"
        if separate
        else "softmax"
    )
    return Head("score", pooling, labels, activation, padding_id, closing_id), output, None


def _sentence_pooling(folder: Path, causal: bool) -> Pooling:
    """The pooling that a sentence-transformers folder asks for."""
    modules = folder / "modules.json"
    for module in json.loads(modules.read_bytes()) if modules.is_file() else ():
        if not module["type"].endswith(("Transformer", "Pooling", "Normalize")):
            raise ModelError(f"modules.json: the module {module['type']} is not implemented")
    settings = read_json(folder / "1_Pooling" / "config.json")
    modes = [k[13:] for k, chosen in settings.items() if k.startswith("pooling_mode_") and chosen]
    mode = settings.get("pooling_mode") or "+".join(modes) or ("lasttoken" if causal else "cls")
    if not isinstance(mode, str) or mode not in _SENTENCE_POOLING:
        raise ModelError(f"1_Pooling/config.json: the pooling mode {mode} is not implemented")
    return _SENTENCE_POOLING[mode]
