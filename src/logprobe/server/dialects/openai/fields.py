"""The body fields that the generating routes share."""

import uuid
from collections.abc import Sequence
from typing import Any, Self
from urllib.parse import quote

from pydantic import ConfigDict, Field, model_validator

from logprobe.errors import RequestError
from logprobe.server.dialects.common_fields import (
    BOOKKEEPING,
    MEDIA_SETTINGS,
    NGRAM_STOPS,
    NO_THINKING_BUDGET,
    ROUTING,
    SGLANG_GRAMMARS,
    SglangFields,
    refuse_thinking_budget,
)
from logprobe.server.dialects.openai.structure import (
    ResponseFormat,
    StructuredOutputs,
    only_grammar,
)
from logprobe.server.dialects.reply_parts import first_routed_for_sglang
from logprobe.server.http.context import Call
from logprobe.server.http.schemas import (
    LONGEST_NAME,
    Body,
    Ids,
    Json,
    Many,
    Texts,
    Unread,
    as_list,
    each,
)
from logprobe.service.loading.model import ServedModel
from logprobe.service.options import Options
from logprobe.service.prompts import Prompt, truncation_limit
from logprobe.service.settings import LogprobsMode
from logprobe.text.grammar import Grammar
from logprobe.text.tokenizer import Side

# The fields that hold a grammar themselves: vLLM's earlier ones, SGLang's and FastDeploy's.
_GRAMMARS: dict[str, Any] = {
    **{f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")},
    **SGLANG_GRAMMARS,
}


class StreamOptions(Body):
    unread = Unread(harmless=("include_obfuscation", "include_internal_content"))
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ProcessorCall(Body):
    model_config = ConfigDict(extra="forbid")
    qualname: str
    args: list[Any] = []
    kwargs: Json = {}


class SamplerFields(Body):
    """What decides the tokens of one output."""

    unread = Unread(
        harmless=("spaces_between_special_tokens", "stream_interval"),
        refused=("repetition_detection", "watermarking"),
        neutral=NO_THINKING_BUDGET,
    )
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    allowed_token_ids: Ids | None = None
    bad_words: Texts = []
    stop: str | Texts = []
    stop_token_ids: Ids = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs_mode: LogprobsMode | None = None
    structured_outputs: StructuredOutputs | None = None

    def grammars(self) -> list[Grammar]:
        return self.structured_outputs.grammars() if self.structured_outputs else []

    def options(self, **own: Any) -> Options:
        """Builds the service's options. `own` has those that the route decides."""
        shared = self.sampling_options() | self.pick("logprobs_mode")
        shared["seed"] = None if self.seed == -1 else self.seed
        shared["grammar"] = only_grammar(self.grammars())
        return Options(**shared | own)


class ProcessorFields(SamplerFields):
    logits_processors: Many[str | ProcessorCall] = []

    def options(self, **own: Any) -> Options:
        processors = [p if isinstance(p, str) else p.model_dump() for p in self.logits_processors]
        return super().options(logits_processors=processors, **own)


class SamplingFields(SamplerFields):
    """vLLM's sampling parameters."""

    n: int = 1
    max_tokens: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: Ids = []
    routed_experts_prompt_start: int | None = None

    def first_routed(self, call: Call, model: ServedModel) -> int | None:
        """Where vLLM's `routed_experts` begin, if the server or the request asks for them."""
        start = self.routed_experts_prompt_start
        asked = start is not None or call.settings.return_routed_experts
        return (start or 0) if asked and model.program.routes_per_token else None

    def options(self, **own: Any) -> Options:
        if self.logprob_token_ids and own.get("logprobs") is None:
            raise RequestError("logprob_token_ids", "it needs logprobs")
        return super().options(**self.pick("n", "prompt_logprobs", "logprob_token_ids") | own)


class CallFields(SglangFields):
    request_id: str | None = None

    def identify(self, call: Call, prefix: str) -> tuple[str, dict[str, str]]:
        """The reply's id, and the headers that go with it."""
        own = call.headers.get("x-request-id") or self.request_id or uuid.uuid4().hex
        if len(own) > LONGEST_NAME:
            raise RequestError("X-Request-Id", f"it has over {LONGEST_NAME} characters")
        sent = (
            {"x-request-id": quote(own, safe="/:=+@")} if call.settings.request_id_headers else {}
        )
        return next(iter(as_list(self.rid or [])), prefix + own), sent

    def names(self, reply_id: str, count: int) -> Sequence[str]:
        """What an abort knows each prompt by."""
        if self.rid and isinstance(self.rid, list):
            return each("rid", self.rid, count)
        return [f"{reply_id}-{number}" for number in range(count)]

    def rank(self, call: Call) -> int:
        try:
            return int(call.headers.get("x-vllm-priority", self.priority))
        except ValueError:
            return self.priority


class StreamFields(CallFields):
    stream: bool = False
    stream_options: StreamOptions | None = None
    kv_transfer_params: Json = {}

    def usage_options(self, call: Call) -> StreamOptions:
        if self.stream_options and self.stream_options.model_fields_set and not self.stream:
            raise RequestError("stream_options", "it needs stream: true")
        if call.settings.force_include_usage:
            return StreamOptions(include_usage=True, continuous_usage_stats=True)
        return self.stream_options or StreamOptions()


class TextFields(SamplingFields, ProcessorFields, StreamFields):
    """The fields of both completions and chat completions."""

    unread = Unread(
        harmless=(
            *MEDIA_SETTINGS,
            *ROUTING,
            *BOOKKEEPING,
            *("store", "return_weight_versions", "return_token_offsets", "custom_labels"),
            # For a server's plug-ins, of which there are none here.
            *("vllm_xargs", "custom_params"),
            # Statistics, traces, and how a stream is cut.
            *("return_cached_tokens_details", "return_spec_tokens_details", "collect_metrics"),
            *("trace_context", "max_streaming_response_tokens", "include_logprobs_decode_token"),
        ),
        refused=(
            *NGRAM_STOPS,
            *("stop_regex", "session_params", "custom_logit_processor", "watermark"),
            *("return_hidden_states", "include_draft_logprobs", "top_p_normalized_logprobs"),
            *("bad_words_token_ids", "logits_processors_args"),
        ),
    )
    max_completion_tokens: int | None = None
    echo: bool = False
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    truncate_prompt_tokens: int | None = None
    truncation_side: Side = "left"
    return_token_ids: bool = False
    return_entropy: bool = False
    return_routed_experts: bool = False  # This and the next are SGLang's.
    routed_experts_start_len: int = 0
    return_tokens_as_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = Field(None, min_length=1)
    guided_grammar: str | None = None
    json_schema: str = ""
    regex: str = ""
    ebnf: str = ""
    structural_tag: str = ""
    no_stop_trim: bool = False
    temp_scaled_logprobs: bool = False  # FastDeploy's.

    @model_validator(mode="after")
    def _check_custom_params(self) -> Self:
        refuse_thinking_budget((self.model_extra or {}).get("custom_params"))
        return self

    @property
    def new_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def grammars(self) -> list[Grammar]:
        given = [
            Grammar(kind, source, name)
            for name, kind in _GRAMMARS.items()
            if (source := getattr(self, name)) != type(self).model_fields[name].default
        ]
        formatted = self.response_format.grammars() if self.response_format else []
        return super().grammars() + given + formatted

    def routes_for_sglang(self, model: ServedModel) -> bool:
        return self.return_routed_experts and bool(model.program.routes_per_token)

    def text_options(self, call: Call, model: ServedModel, first: Prompt, **own: Any) -> Options:
        """Builds the options of a request whose first prompt is `first`."""
        if self.temp_scaled_logprobs:
            if self.logprobs_mode or own["prompt_logprobs"] is not None:
                problem = "it cannot be combined with logprobs_mode or with the prompt's logprobs"
                raise RequestError("temp_scaled_logprobs", problem)
            own["logprobs_mode"] = "tempered_logprobs"
        if self.routes_for_sglang(model):
            own["first_routed"] = first_routed_for_sglang(self.routed_experts_start_len, first)
        elif not self.use_beam_search or self.routed_experts_prompt_start is not None:
            own["first_routed"] = self.first_routed(call, model)
        return self.options(
            **self.pick("best_of", "use_beam_search", "length_penalty", "stream"),
            max_tokens=self.new_tokens,
            include_stop_str_in_output=self.include_stop_str_in_output or self.no_stop_trim,
            cache_salt=self.salt(),
            priority=self.rank(call),
            model_defaults=True,
            entropy=self.return_entropy,
            **own,
        )

    def truncation(self, model: ServedModel, default: int) -> tuple[int | None, Side]:
        """The most tokens that a prompt keeps beside the new ones, and where it is cut."""
        reserved = default if self.new_tokens is None else self.new_tokens
        return truncation_limit(model, self.truncate_prompt_tokens, reserved), self.truncation_side

    def tokens_as_ids(self, call: Call) -> bool:
        own = self.return_tokens_as_token_ids
        return call.settings.return_tokens_as_token_ids if own is None else own
