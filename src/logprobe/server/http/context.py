"""What a route's handler is given."""

from collections.abc import Mapping
from dataclasses import dataclass

from starlette.datastructures import QueryParams

from logprobe.server.http.admission import Admission
from logprobe.server.http.metrics import Metrics
from logprobe.server.settings import ServerSettings
from logprobe.service.control.control import Control
from logprobe.service.control.kv_transfer import KvTransfer
from logprobe.service.service import Service


@dataclass(frozen=True)
class ServerState:
    """What lasts as long as the server."""

    service: Service
    control: Control
    settings: ServerSettings
    metrics: Metrics
    admission: Admission
    kv_transfer: KvTransfer

    @classmethod
    def around(cls, service: Service, settings: ServerSettings) -> "ServerState":
        metrics = Metrics(service)
        service.engine.observe(metrics)
        return cls(
            service=service,
            control=Control(service),
            settings=settings,
            metrics=metrics,
            admission=Admission(service.settings.limits),
            kv_transfer=KvTransfer(service, settings.kv_lifetime),
        )


@dataclass(frozen=True)
class Call(ServerState):
    """One request's view of the server, which every route's handler is given."""

    headers: Mapping[str, str]
    query: QueryParams
    path: Mapping[str, str]  # The values in the path, for a route that has some.
    address: tuple[str, int]  # The server's own end of the connection.
