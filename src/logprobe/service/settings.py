"""What an operator can choose."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from logprobe.backends.hardware import Hardware

LogprobsMode = Literal[
    "raw_logprobs", "tempered_logprobs", "processed_logprobs", "raw_logits", "processed_logits"
]
Quantization = Literal["int8", "q8_0", "w8a8"]


@dataclass(frozen=True)
class ModelSettings:
    source: str  # A hub name, a folder or a GGUF file.
    names: tuple[str, ...] = ()
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: Quantization | None = None
    revision: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    max_model_len: int | None = None
    runner: Literal["auto", "generate", "pooling"] = "auto"
    generation_config: str = "auto"  # Or "vllm" for none, or a folder.
    generation_overrides: Mapping[str, Any] = field(default_factory=dict)

    @property
    def served_names(self) -> tuple[str, ...]:
        return self.names or (self.source,)

    @property
    def name(self) -> str:
        return self.served_names[0]

    @property
    def int8(self) -> bool:
        return self.quantization == "int8"


@dataclass(frozen=True)
class Limits:
    """The limits on requests. Each has the flag of its name."""

    max_body_bytes: int = 256 << 20
    max_parsed_bytes: int = 640 << 20
    max_json_depth: int = 128
    max_prompts: int = 16384
    max_prompt_characters: int = 8 << 20
    max_request_tokens: int = 10_000_000
    max_n: int = 16384  # Also of all choices together.
    max_beam_width: int = 256
    max_stops: int = 256
    max_stop_length: int = 1024
    max_logprobs: int | None = None
    max_reply_values: int = 10_000_000
    max_grammar_bytes: int = 1 << 20
    max_grammar_fuel: int = 1_000_000
    max_template_seconds: float = 10
    max_queued_requests: int = 16384
    max_queued_sequences: int = 1 << 18
    max_queued_bytes: int = 1 << 30
    max_waiting_time: float = 3600
    max_client_idle_time: float = 300
    max_step_time: float = 600


@dataclass(frozen=True)
class Settings:
    hardware: Hardware = field(default_factory=Hardware)
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    num_speculative_tokens: int = 5
    kv_cache_tokens: int | None = None
    idle_cache_tokens: int | None = None  # What the cache keeps for later; None for all it can.
    logprobs_mode: LogprobsMode | None = None
    logits_processor_pattern: str | None = None
    trust_request_chat_template: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    self_test: bool | None = None  # By default, only on a GPU.
    log_prompts: bool = False
    limits: Limits = field(default_factory=Limits)
