"""Who may use the routes that change the server."""

import hmac
from urllib.parse import urlsplit

from logprobe.errors import ForbiddenError
from logprobe.server.context import Call


def check_admin(call: Call) -> None:
    settings = call.settings
    if settings.admin_key is not None:
        given = call.headers.get("authorization", "").removeprefix("Bearer ")
        if not hmac.compare_digest(given.encode("latin-1"), settings.admin_key.encode()):
            raise ForbiddenError(None, "this route changes the server, and needs its --admin-key")
    elif not settings.open_admin:
        raise ForbiddenError(
            None,
            "beyond loopback, a route that changes the server needs --admin-key or --open-admin",
        )
    elif (origin := call.headers.get("origin")) and urlsplit(origin).netloc != call.headers.get(
        "host"
    ):
        # Any web page that the operator opens can send a request to loopback.
        raise ForbiddenError(None, "a page from another origin cannot change the server")
