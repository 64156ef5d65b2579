"""From a model's settings to a `LoadedModel`."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from logprobe.backends.protocol import Backend
from logprobe.errors import ModelError
from logprobe.formats.folder import ADAPTER_CONFIG, has_tokenizer, is_adapter, read_json
from logprobe.formats.gguf.names import is_gguf
from logprobe.formats.hub import commit_of, locate
from logprobe.models.adapters import CLASSIFIERS, StoredAdapter
from logprobe.models.definition import Definition, Origin, check_config, define
from logprobe.models.heads import Head
from logprobe.models.loading import load_weights
from logprobe.program.operations import Dtype
from logprobe.service.loading.adapters import load_adapter
from logprobe.service.loading.model import LoadedModel
from logprobe.service.options import SAMPLER_RANGES
from logprobe.service.settings import Limits, ModelSettings
from logprobe.text.grammar import Grammars
from logprobe.text.template import find_templates
from logprobe.text.tokenizer import Tokenizer
from logprobe.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)
_TOKEN_BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")


def load_model(settings: ModelSettings, backend: Backend, limits: Limits) -> LoadedModel:
    """Finds and checks a model's files, and loads its weights onto a back end."""
    start, int8 = time.perf_counter(), settings.int8
    if (quantization := settings.quantization) and settings.dtype == "float32":
        raise ModelError(
            f"--quantization {quantization} computes in bfloat16, and --dtype is float32"
        )
    if quantization == "w8a8" and not backend.has_w8a8:
        raise ModelError("--quantization w8a8 needs --backend cpu: PyTorch has no kernels for it")
    folder, origin = _locate(settings)
    definition = define(origin)
    _check_quantization(settings, definition)
    program, dtype = definition.program, _choose_dtype(settings, definition)
    if backend.has_tensor_cores and dtype == "float32" != settings.dtype:
        log.warning(
            "%s is computed in float32, which uses no tensor cores and is several times slower: "
            "--dtype bfloat16 uses them",
            settings.name,
        )
    context = _choose_context(settings, definition)
    block_bytes = backend.block_bytes(program, dtype)
    weights = backend.allocate(program, dtype, int8)
    adapted = None
    if folder != origin.folder:
        stored = StoredAdapter.in_folder(folder)
        adapted = load_adapter(stored, definition, backend, dtype, int8, base_updated=False)
    head = adapted.head if adapted else definition.head
    defaults = _sampling_defaults(settings, definition, head)

    # A bare vocabulary beside an adapter says less than its base's files do.
    base_text = is_gguf(origin.folder) or has_tokenizer(origin.folder)
    own_text = has_tokenizer(folder, bare=not base_text)
    text_folder = folder if own_text else origin.folder
    with ThreadPoolExecutor(1) as pool:
        text = pool.submit(_load_text, settings, text_folder, head, definition.vocab_size, limits)
        digests = load_weights(program, definition.tensors, weights, backend.threads)
        tokenizer, vocabulary, templates = text.result()
    eos_ids = _eos_ids(tokenizer, definition)
    model = LoadedModel(
        settings=settings,
        commit=commit_of(folder),
        definition=definition,
        dtype=dtype,
        context=context,
        weights=weights,
        digests=digests,
        block_bytes=block_bytes,
        snapshot_bytes=backend.snapshot_bytes(program),
        head=head,
        adapter=adapted.adapter if adapted else None,
        borrowed=adapted.borrowed if adapted else (),
        tokenizer=tokenizer,
        vocabulary=vocabulary,
        templates=templates,
        grammars=Grammars(tokenizer.backend, definition.vocab_size, eos_ids),
        eos_ids=eos_ids,
        defaults=defaults,
    )
    log.info(
        "%s: %s in %s, context of %d tokens, loaded in %.1f s",
        *(settings.name, definition.architecture, model.number_format, context),
        time.perf_counter() - start,
    )
    return model


def _locate(settings: ModelSettings) -> tuple[Path, Origin]:
    """Finds the folder that was named, and the model in it or, for an adapter, its base."""
    runner = settings.runner

    def origin(folder: Path) -> Origin:
        found = Origin.read(folder, settings.max_model_len, runner)
        if settings.quantization and settings.quantization != "int8":
            return replace(found, matrices=settings.quantization)
        return replace(found, matrices="decoded") if settings.dtype == "float32" else found

    def check(folder: Path) -> None:
        _check_context(settings, check_config(origin(folder)))

    folder = locate(settings.source, settings.revision, check=check)
    if not is_adapter(folder):
        return folder, origin(folder)
    config = read_json(folder / ADAPTER_CONFIG)
    if not (base := config.get("base_model_name_or_path")):
        raise ModelError(f"{folder / ADAPTER_CONFIG} names no base_model_name_or_path")
    if str(config.get("task_type")) in CLASSIFIERS:  # It has no use for the base's logits.
        runner = "pooling"
    found = None
    if revision := config.get("revision"):
        try:
            found = locate(str(base), str(revision), check=check)
        except ModelError as error:  # Some trainers write their own name there.
            log.warning(
                "%s: taking the base's main, and not %s: %s", settings.name, revision, error
            )
    found = found or locate(str(base), check=check)
    return folder, replace(origin(found), adapter_folder=folder)


def _check_quantization(settings: ModelSettings, definition: Definition) -> None:
    if settings.quantization and (types := ", ".join(definition.quantized_types)):
        raise ModelError(
            f"--quantization is {settings.quantization}, and {settings.name} is already in {types}"
        )
    if (scheme := definition.origin.scheme) and scheme.quantizes_activations:
        log.warning(
            "%s: only its weights' quantisation is used. Activations and the KV cache are not "
            "quantised, though its config asks for that",
            settings.name,
        )


def _check_context(settings: ModelSettings, context: int) -> None:
    if (wanted := settings.max_model_len or 0) > context:
        raise ModelError(f"--max-model-len is {wanted}, and {settings.name} holds {context} tokens")


def _choose_context(settings: ModelSettings, definition: Definition) -> int:
    _check_context(settings, definition.context)
    trained = definition.head.embedding.max_tokens if definition.head.embedding else None
    return settings.max_model_len or min(definition.context, trained or definition.context)


def _choose_dtype(settings: ModelSettings, definition: Definition) -> Dtype:
    wanted, quantized = settings.dtype, settings.quantization or definition.quantized_types
    if wanted == "float32" or wanted == "bfloat16":
        return wanted
    if wanted == "auto":
        return "bfloat16" if quantized else definition.stored_dtype
    dtype: Dtype = "bfloat16" if quantized else "float32"  # This holds any float16 exactly.
    log.warning("%s: there is no float16 arithmetic, so it is computed in %s", settings.name, dtype)
    return dtype


def _load_text(
    settings: ModelSettings, folder: Path, head: Head, vocab_size: int, limits: Limits
) -> tuple[Tokenizer, Vocabulary, dict[str, str]]:
    """Loads the tokenizer, its tables and the chat templates."""
    if settings.tokenizer:
        folder = locate(settings.tokenizer, weights=False)
    lower_case = bool(head.embedding and head.embedding.lower_case)
    tokenizer = Tokenizer(folder, limits.max_prompt_characters, lower_case)
    vocabulary = Vocabulary(tokenizer.backend, vocab_size)
    return tokenizer, vocabulary, find_templates(folder, tokenizer.config, settings.chat_template)


def _eos_ids(tokenizer: Tokenizer, definition: Definition) -> tuple[int, ...]:
    """Lists the tokens that end an output, with the tokenizer's own first."""
    own = tokenizer.id_of(tokenizer.special_tokens.get("eos_token"))
    first = () if own is None or own >= definition.vocab_size else (own,)
    return tuple(dict.fromkeys(first + definition.eos_ids))


def _sampling_defaults(
    settings: ModelSettings, definition: Definition, head: Head
) -> dict[str, Any]:
    source = settings.generation_config
    if source in ("auto", "vllm"):
        stored = dict(definition.generation) if source == "auto" else {}
    elif not (stored := read_json(Path(source) / "generation_config.json")):
        raise ModelError(f"--generation-config: {source} has no generation_config.json")
    stored |= settings.generation_overrides
    keys = (*SAMPLER_RANGES, "max_new_tokens")
    defaults = {key: stored[key] for key in keys if stored.get(key) is not None}
    for key, value in defaults.items():
        if type(value) not in ((int,) if key in ("top_k", "max_new_tokens") else (int, float)):
            raise ModelError(f"the generation config's {key} cannot be {value!r}")
    if head.task == "generate" and (unused := [key for key in _TOKEN_BANS if stored.get(key)]):
        log.warning(
            "%s: the generation config's %s is not applied; a request can set logit_bias",
            *(settings.name, " and ".join(unused)),
        )
    if defaults and head.task == "generate":
        log.info(
            "%s: sampling defaults %s (--generation-config vllm turns them off)",
            *(settings.name, defaults),
        )
    return defaults
