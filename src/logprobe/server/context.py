"""What a route's handler is given."""

from collections.abc import Mapping
from dataclasses import dataclass

from starlette.datastructures import QueryParams

from logprobe.server.metrics import Metrics
from logprobe.service.control import Control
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
    admin_key: str | None = None
    open_admin: bool = True  # Whether the routes that change the server need no key.


@dataclass(frozen=True)
class Call:
    service: Service
    control: Control
    settings: ServerSettings
    metrics: Metrics
    headers: Mapping[str, str]
    query: QueryParams
