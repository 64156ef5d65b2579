"""What a route's handler is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from starlette.datastructures import QueryParams

from logprobe.server.admission import Admission
from logprobe.server.metrics import Metrics
from logprobe.service.control import Control
from logprobe.service.handoff import Handoff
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
    loopback: bool = True  # Whether it listens there alone.
    api_keys: Sequence[str] = ()
    admin_key: str | None = None
    open_admin: bool = False
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    kv_peers: Sequence[str] = ()
    kv_lifetime: float = 120


@dataclass(frozen=True)
class Shared:
    """What lasts as long as the server."""

    service: Service
    control: Control
    settings: ServerSettings
    metrics: Metrics
    admission: Admission
    handoff: Handoff

    @classmethod
    def around(cls, service: Service, settings: ServerSettings) -> "Shared":
        metrics = service.engine.scheduler.observer = Metrics(service)
        admission, handoff = (
            Admission(service.settings.limits),
            Handoff(service, settings.kv_lifetime),
        )
        return cls(service, Control(service), settings, metrics, admission, handoff)


@dataclass(frozen=True)
class Call(Shared):
    headers: Mapping[str, str]
    query: QueryParams
    address: tuple[str, int]  # The server's own end of the connection.
