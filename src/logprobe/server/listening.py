"""The server's socket."""

import ipaddress
import socket

from logprobe.errors import ModelError


def bind(host: str, port: int) -> socket.socket:
    """Taken before the models load, so that a busy port fails at once."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise ModelError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
