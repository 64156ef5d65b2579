"""The bodies of SGLang's /generate. In a batch, most fields take one value or one a prompt."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, NonNegativeInt, StrictBool, StrictInt

from logprobe.errors import RequestError
from logprobe.server.dialects.common_fields import (
    FLAT_ENCODINGS,
    FLAT_REPLIES,
    MEDIA_SETTINGS,
    ROUTING,
    SGLANG_GRAMMARS,
    SglangFields,
    refuse_thinking_budget,
)
from logprobe.server.http.schemas import Body, IdLists, Ids, Json, Many, Texts, Unread, each
from logprobe.service.settings import LogprobsMode
from logprobe.text.grammar import Grammar

HiddenStates = StrictBool | Literal["last"]
MaskLogprobs = Literal["selected", "support"]


class SamplingParams(Body):
    unread = Unread(
        harmless=(
            *("spaces_between_special_tokens", "stream_interval"),
            *("stop_str_max_len", "stop_regex_max_len", "is_normalized"),
        ),
        refused=(
            *("stop_regex", "watermark"),
            *("stop_strs", "stop_regex_strs", "ebnf_full_assistant"),
        ),
        neutral={"beam_width": (1,)},
    )
    nullable = frozenset({"max_new_tokens"})
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop: str | Texts = []
    stop_token_ids: Ids = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    sampling_seed: int | None = None
    logit_bias: dict[int, float] = {}
    custom_params: Annotated[Json, AfterValidator(refuse_thinking_budget)] = {}
    json_schema: str = ""
    regex: str = ""
    ebnf: str = ""
    structural_tag: str = ""

    @property
    def lists_kept(self) -> bool:
        return bool(self.custom_params.get("return_top_p_token_ids"))

    def options(self) -> Json:
        grammars = [
            Grammar(kind, s, name)
            for name, kind in SGLANG_GRAMMARS.items()
            if (s := getattr(self, name))
        ]
        if len(grammars) > 1:
            raise RequestError(grammars[1].field, f"it cannot be combined with {grammars[0].field}")
        return self.sampling_options() | {
            "n": self.n,
            "max_tokens": self.max_new_tokens,
            "default_max_tokens": None if "max_new_tokens" in self.model_fields_set else 128,
            "min_tokens": self.min_new_tokens,
            "stops_see_special_tokens": True,
            "stop_token_ids": () if self.ignore_eos else self.stop_token_ids,
            "include_stop_str_in_output": self.no_stop_trim,
            "seed": self.sampling_seed,
            "grammar": grammars[0] if grammars else None,
        }


class InputFields(SglangFields):
    unread = Unread(
        harmless=(
            *MEDIA_SETTINGS,
            *ROUTING,
            *("log_metrics", "no_logs", "custom_labels", "background", "conversation_id"),
            *("routing_key", "modalities", "bootstrap_pair_key", "return_bytes"),
            *("http_worker_ipc", "external_trace_header", "received_time"),
        ),
        refused=(
            *("image_data", "video_data", "audio_data", "session_params", "custom_logit_processor"),
            *("return_routed_experts", "return_flat_raw_top_logprobs", "dimensions", "lora_id"),
            *("positional_embed_overrides", "decision_layout"),
            *("multi_item_delimiter_indices", "token_indices_to_pool"),
        ),
    )
    text: str | Texts | None = None
    input_ids: Ids | IdLists | None = None
    return_prompt_token_ids: StrictBool = False

    def given(self) -> tuple[str, Any]:
        """The name and value of the field that has the input."""
        if self.input_ids is None and self.text is None:
            raise RequestError("text", "give text or input_ids")
        return ("text", self.text) if self.input_ids is None else ("input_ids", self.input_ids)

    def is_batch(self) -> bool:
        value = self.given()[1]
        return isinstance(value, list) and bool(value) and not isinstance(value[0], int)

    def names(self, count: int) -> Sequence[str]:
        if isinstance(self.rid, list):
            return each("rid", self.rid, count)
        if not self.rid:
            return [uuid.uuid4().hex for _ in range(count)]
        return (
            [f"{self.rid}_{number}" for number in range(count)] if self.is_batch() else [self.rid]
        )


class EncodeBody(InputFields):
    unread = Unread(
        harmless=("sampling_params",),
        refused=(
            *("input_embeds", "embed_overrides", "is_cross_encoder_request"),
            *("return_sampling_mask", "return_pooled_hidden_states", "embedding_max_tokens"),
        ),
        neutral={
            "embed_override_token_id": (),
            "encoding_format": ("float",),
            "embedding_truncate": ("NONE",),
            "embedding_add_special_tokens": (True,),
        },
    )


class GenerateBody(InputFields):
    unread = Unread(
        harmless=(
            *FLAT_ENCODINGS,
            *("mm_routing_labels", "mm_content_hashes", "need_wait_for_mm_inputs", "encoder_urls"),
            *("num_items_assigned", "encoder_handoff", "decode_tp_size", "kv_hints"),
            *("image_max_dynamic_patch", "video_max_dynamic_patch"),
        ),
        refused=(
            *FLAT_REPLIES,
            *("watermark", "return_indexer_topk", "require_reasoning", "bidir_prefix_len"),
        ),
        neutral={"max_thinking_tokens": ()},
    )
    input_embeds: Many[Many[float]] | Many[Many[Many[float]]] | None = None
    sampling_params: SamplingParams | Many[SamplingParams] | None = None
    stream: StrictBool = False
    return_logprob: StrictBool | Many[StrictBool] = False
    logprob_start_len: StrictInt | Ids = -1
    top_logprobs_num: StrictInt | Ids = 0
    token_ids_logprob: Ids | Many[Ids | None] = []
    token_ids_logprob_rows: Many[Many[NonNegativeInt]] | None = None
    return_routed_experts: bool | Many[bool] = False
    routed_experts_start_len: StrictInt | Ids = 0
    return_text_in_logprobs: StrictBool = False
    return_hidden_states: HiddenStates | Many[HiddenStates] = False
    return_entropy: StrictBool = False
    lora_path: str | Many[str | None] | None = None  # type: ignore[assignment]
    return_sampling_mask: bool | Many[bool] = False
    sampling_logprobs_mode: MaskLogprobs | Many[MaskLogprobs | None] | None = None
    logprobs_mode: LogprobsMode | None = None

    def given(self) -> tuple[str, Any]:
        if self.input_embeds is None:
            return super().given()
        if self.text is not None and self.input_ids is not None:
            raise RequestError("input_embeds", "give only one of text, input_ids and input_embeds")
        return "input_embeds", self.input_embeds

    def is_batch(self) -> bool:
        if (rows := self.input_embeds) is None:
            return super().is_batch()
        return bool(rows and rows[0] and isinstance(rows[0][0], list))
