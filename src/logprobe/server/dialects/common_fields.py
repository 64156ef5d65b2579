"""Fields that several dialects have: those that name a model or a request, and some unread ones.

The unread ones are parts of the routes' tables. See `Unread`.
"""

from typing import Annotated, Any

from pydantic import Field

from logprobe.errors import RequestError
from logprobe.models.heads import Task
from logprobe.server.http.context import Call
from logprobe.server.http.schemas import Body, Many, Unread
from logprobe.service.loading.model import ServedModel

# Settings for images, audio and video. Those inputs are refused, so the settings change nothing.
MEDIA_SETTINGS = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_payload", "return_mm_kwargs", "mm_hashes"),
    *("images_config", "video_config", "max_dynamic_patch", "min_dynamic_patch"),
    "use_audio_in_video",
)
# Where a cluster is to compute a request. A server that is sent one computes all of it.
ROUTING = (
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "routed_dp_rank", "data_parallel_rank"),
    *("disagg_prefill_dp_rank", "disaggregate_info", "ec_transfer_params", "session_id"),
)
# OpenAI's fields for accounts and for its own prompt cache.
BOOKKEEPING = (
    *("user", "safety_identifier", "service_tier", "metadata"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
# SGLang's other shapes of a reply's logprobs and masks. The encodings only go with those.
FLAT_REPLIES = ("return_flat_raw_output_top_logprobs", "return_flat_raw_sampling_mask")
FLAT_ENCODINGS = ("return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask_b64")
NGRAM_STOPS = ("repetition_ngram_size", "repetition_ngram_threshold")
NO_THINKING_BUDGET = {"thinking_token_budget": (-1,)}
# SGLang's fields that hold a grammar, each with its kind.
SGLANG_GRAMMARS: dict[str, Any] = {
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "structural_tag": "structural_tag",
}
_Name = Annotated[str, Field(coerce_numbers_to_str=True)]


def refuse_thinking_budget(parameters: Any) -> Any:
    """SGLang's `custom_params` are for plug-ins, except for this one, which it reads itself."""
    if isinstance(parameters, dict) and parameters.get("thinking_budget") not in (None, -1):
        raise RequestError("custom_params", "thinking_budget is not supported")
    return parameters


class ModelField(Body):
    """For a route where no upstream has `lora_path`. To ignore it would give the base's numbers."""

    unread = Unread(refused=("lora_path",), reasons={"lora_path": "name the adapter as the model"})
    model: str | None = None


class AdapterFields(Body):
    model: str | None = None
    lora_path: str | None = None

    def served(self, call: Call, *tasks: Task) -> ServedModel:
        """The model that the request names, with its adapter."""
        if not self.lora_path:
            return call.service.model(self.model, *tasks)
        if self.lora_path not in call.service.adapters:
            loaded = ", ".join(call.service.adapters) or "none"
            raise RequestError("lora_path", f"no adapter is named so; this server has {loaded}")
        adapted = call.service.model(self.lora_path, *tasks)
        named = adapted if self.model in (None, "", "default") else call.service.model(self.model)
        if named.name not in (adapted.name, adapted.parent):
            raise RequestError("lora_path", f"it names no adapter of {named.name}")
        return adapted


class SglangFields(AdapterFields):
    """How SGLang names a request and its part of the cache."""

    rid: _Name | Many[_Name] | None = None
    priority: int = 0
    cache_salt: str | None = None
    extra_key: str | None = None

    def salt(self) -> str | None:
        return repr((self.cache_salt, self.extra_key)) if self.extra_key else self.cache_salt
