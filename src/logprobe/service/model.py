"""A loaded model, with its text tools and defaults."""

import copy
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from logprobe.backends.program import Dtype
from logprobe.backends.protocol import Backend
from logprobe.engine.request import Adapter
from logprobe.errors import ModelError
from logprobe.models.adapters import read_adapter
from logprobe.models.definition import define
from logprobe.models.files.checkpoint import Digests, load_weights
from logprobe.models.files.hub import ADAPTER_CONFIG, TOKENIZER_FILES, locate, read_json
from logprobe.service import fingerprint
from logprobe.service.settings import Limits, ModelSettings
from logprobe.text.grammar import Grammars
from logprobe.text.template import find_templates
from logprobe.text.tokenizer import Tokenizer
from logprobe.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)
_LOADS = itertools.count(1)
_DEFAULT_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "max_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


class ServedModel:
    lane: int  # Its number in the engine.
    adapter: Adapter | None = None
    parent: str | None = None  # The name of the model that a loaded adapter changes.
    capacity: int  # The most tokens that the cache can hold for it.

    def __init__(self, settings: ModelSettings, backend: Backend, limits: Limits) -> None:
        self.settings, self._limits = settings, limits
        self.names = settings.names or (settings.source,)
        folder = own_folder = locate(settings.source, settings.revision)
        if not (folder / "config.json").is_file() and (folder / ADAPTER_CONFIG).is_file():
            if not (base := read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")):
                raise ModelError(f"{folder / ADAPTER_CONFIG} names no base_model_name_or_path")
            folder = locate(str(base))
        self.definition = definition = define(folder, settings.max_model_len)
        self.program, self.head = definition.program, definition.head
        self.size = definition.vocabulary_size
        self.int8 = int8 = settings.quantization == "int8"
        if int8 and settings.dtype == "float32":
            raise ModelError("--quantization int8 computes in bfloat16, and --dtype is float32")
        automatic: Dtype = "bfloat16" if int8 else definition.stored_dtype
        self.dtype: Dtype = automatic if settings.dtype == "auto" else settings.dtype
        self.context = settings.max_model_len or definition.context
        if self.context > definition.context:
            raise ModelError(
                f"--max-model-len is {self.context}, "
                f"and {self.name} holds {definition.context} tokens"
            )
        self.defaults = self._sampling_defaults()
        self.block_bytes = backend.block_bytes(self.program, self.dtype)
        self.weights = backend.allocate(self.program, self.dtype, int8)
        if own_folder != folder:
            self.adapter = self._read_adapter(own_folder, backend)
        has_tokenizer = any((own_folder / name).is_file() for name in TOKENIZER_FILES)
        with ThreadPoolExecutor(1) as pool:
            text = pool.submit(self._load_text, own_folder if has_tokenizer else folder)
            self.digests = load_weights(
                self.program, definition.tensors, self.weights, backend.threads
            )
            text.result()

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def has_one_output(self) -> bool:
        return self.program.output_size == 1 and self.head.pooling not in ("each", "steps")

    def fingerprint_of(self, digests: Digests, backend: Backend) -> str:
        number_format = self.settings.quantization or self.dtype
        return fingerprint.of_model(self.program, digests, number_format, backend.arithmetic)

    def with_adapter(self, name: str, source: str, backend: Backend) -> "ServedModel":
        """A view of this model under another name, which shares all but the adapter."""
        view = copy.copy(self)
        adapter = self._read_adapter(locate(source), backend)
        view.adapter = replace(adapter, suffix=f"+{name}.{adapter.serial}")
        view.names, view.parent = (name,), self.name
        view.settings = replace(self.settings, source=source)
        return view

    def _read_adapter(self, folder: Path, backend: Backend) -> Adapter:
        pairs = read_adapter(folder, self.program)
        return Adapter(
            next(_LOADS),
            backend.adapter(self.program, pairs, self.dtype),
            fingerprint.of_adapter(pairs),
        )

    def _load_text(self, folder: Path) -> None:
        if self.settings.tokenizer:
            folder = locate(self.settings.tokenizer, weights=False)
        self.tokenizer = tokenizer = Tokenizer(folder, self._limits.max_prompt_characters)
        self.vocabulary = Vocabulary(tokenizer.backend, self.size)
        self.templates = find_templates(folder, tokenizer.config, self.settings.chat_template)
        own = tokenizer.id_of(tokenizer.special_tokens.get("eos_token"))
        first = () if own is None or own >= self.size else (own,)
        self.eos_ids = tuple(dict.fromkeys(first + self.definition.eos_ids))
        self.grammars = Grammars(tokenizer.backend, self.size, self.eos_ids)

    def _sampling_defaults(self) -> dict[str, Any]:
        source = self.settings.generation_config
        if source in ("auto", "vllm"):
            stored = dict(self.definition.generation) if source == "auto" else {}
        elif not (stored := read_json(Path(source) / "generation_config.json")):
            raise ModelError(f"--generation-config: {source} has no generation_config.json")
        stored |= self.settings.generation_overrides
        defaults = {key: stored[key] for key in _DEFAULT_KEYS if stored.get(key) is not None}
        for key, value in defaults.items():
            if type(value) not in ((int,) if key in ("top_k", "max_new_tokens") else (int, float)):
                raise ModelError(f"the generation config's {key} cannot be {value!r}")
        if defaults and self.head.task == "generate":
            log.info(
                "%s: sampling defaults %s (--generation-config vllm turns them off)",
                self.name,
                defaults,
            )
        return defaults
