"""Serves an application on a socket until the process is told to stop."""

import gc
import ipaddress
import logging
import socket
import sys

import uvicorn
from starlette.types import ASGIApp

log = logging.getLogger(__name__)


def bind(host: str, port: int) -> socket.socket:
    """Taken before the models load, so that a busy port fails at once."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.socket(family, kind)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(address)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def configure(app: ASGIApp, access_log: bool = False) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(
            app,
            log_config=None,
            log_level="info" if access_log else "warning",
            access_log=access_log,
            lifespan="off",
            ws="none",
            # Clients pause for long between batches, and one that reuses a closed socket fails.
            timeout_keep_alive=600,
        )
    )


def run(app: ASGIApp, listener: socket.socket, access_log: bool) -> None:
    # The engine takes the interpreter's lock once a step, and must not wait 5 ms for it.
    sys.setswitchinterval(0.0005)
    # Replies are many small containers and no cycles, so collecting often only costs time.
    gc.freeze()
    gc.set_threshold(200_000, 20, 100)
    listener.listen(2048)
    host, port = listener.getsockname()[:2]
    log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    configure(app, access_log).run([listener])
