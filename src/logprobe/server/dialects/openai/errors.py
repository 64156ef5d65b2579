"""OpenAI's error shape, and vLLM's names for the service's fields."""

from logprobe.server.dialects.reply_parts import openai_error
from logprobe.server.http.replies import ErrorFormat

OPENAI = ErrorFormat(
    openai_error,
    {"prompt_id_rows": "prompt_logprob_token_ids", "first_routed": "routed_experts_prompt_start"},
)
