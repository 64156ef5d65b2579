"""What a route's handler is given."""

from collections.abc import Mapping
from dataclasses import dataclass

from logprobe.service.service import Service
from logprobe.text.reply import ToolFormat


@dataclass(frozen=True)
class ServerSettings:
    return_tokens_as_token_ids: bool = False
    force_include_usage: bool = False
    request_id_headers: bool = False
    tokenizer_info: bool = False
    tool_format: ToolFormat | None = None  # None: whichever the chat template teaches.
    reasoning: bool = False
    response_role: str = "assistant"


@dataclass(frozen=True)
class Call:
    service: Service
    settings: ServerSettings
    headers: Mapping[str, str]
    query: Mapping[str, str]
