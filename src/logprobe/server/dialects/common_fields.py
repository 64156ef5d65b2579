"""Fields that several dialects have: SGLang's names for a request, and some that go unread.

The unread ones are parts of the routes' tables. See `Unread`.
"""

from logprobe.server.http.schemas import Body, Texts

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


class SglangFields(Body):
    """How SGLang names a request, its adapter and its part of the cache."""

    model: str | None = None
    lora_path: str | None = None
    rid: str | Texts | None = None
    priority: int = 0
    cache_salt: str | None = None
    extra_key: str | None = None

    def salt(self) -> str | None:
        return repr((self.cache_salt, self.extra_key)) if self.extra_key else self.cache_salt
