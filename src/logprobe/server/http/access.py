"""Who may use the server. What is not listed as open is closed."""

import hmac
import ipaddress
from collections.abc import Callable, Collection, Iterable, Mapping
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from logprobe.errors import ForbiddenError, RequestError, UnauthorizedError
from logprobe.server.settings import ServerSettings

HEALTH_PATHS = ("/health", "/health_generate", "/ready", "/ping")


def _bears(headers: Mapping[str, str], keys: Iterable[str | None]) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    sent = given.strip().encode("latin-1")
    matches = [hmac.compare_digest(sent, key.encode()) for key in keys if key]
    return scheme.lower() == "bearer" and any(matches)


def check_admin(settings: ServerSettings, headers: Mapping[str, str]) -> None:
    if settings.admin_key is not None:
        if not _bears(headers, [settings.admin_key]):
            raise ForbiddenError(None, "this route changes the server, and needs its --admin-key")
    elif not (settings.loopback or settings.open_admin):
        raise ForbiddenError(
            None,
            "beyond loopback, a route that changes the server needs --admin-key or --open-admin",
        )


def _part(url: str, name: str) -> str:
    try:
        return str(getattr(urlsplit(url), name) or "").lower()
    except ValueError:
        return ""


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".removesuffix(".").endswith(".localhost")
    return address.is_loopback or address.is_unspecified


class AccessControl:
    """Checks the host, the origin and the key, before any route or any body is looked at."""

    def __init__(
        self,
        app: ASGIApp,
        settings: ServerSettings,
        static_paths: Collection[str],
        error_response: Callable[[str, RequestError], Response],
    ) -> None:
        self._app, self._settings = app, settings
        self._static_paths, self._error_response = static_paths, error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path, app = Headers(scope=scope), scope["path"], self._app
        try:
            self._check_host(headers)
            if path not in self._static_paths:
                self._check_origin(headers)
                self._check_key(headers, path)
        except RequestError as error:
            app = self._error_response(path, error)
        await app(scope, receive, send)

    def _check_host(self, headers: Headers) -> None:
        """Refuses a Host header that is not local.

        A foreign page can point its own name at 127.0.0.1, and so become our origin.
        """
        allowed = self._settings.allowed_hosts
        if not (self._settings.loopback and "host" in headers) or "*" in allowed:
            return
        if not (_is_local(host := _part(f"//{headers['host']}", "hostname")) or host in allowed):
            raise ForbiddenError(None, "the Host header is not local, nor in --allowed-hosts")

    def _check_origin(self, headers: Headers) -> None:
        """Refuses a request from a web page of another origin.

        Any page that the operator opens can send a request to this server.
        """
        allowed, origin = self._settings.allowed_origins, headers.get("origin")
        if origin is None:  # An image or a link sends none.
            foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        else:
            # A proxy may have changed the Host header, but then the browser vouches for the page.
            own = headers.get("sec-fetch-site") == "same-origin" or (
                _part(origin, "netloc") == headers.get("host", "?").lower()
            )
            foreign = not (own or origin in allowed or "*" in allowed)
        if foreign:
            raise ForbiddenError(None, "a page from another origin needs --allowed-origins")

    def _check_key(self, headers: Headers, path: str) -> None:
        keys = self._settings.api_keys
        if (
            keys
            and path not in HEALTH_PATHS
            and not _bears(headers, [*keys, self._settings.admin_key])
        ):
            raise UnauthorizedError(None, "this server needs its --api-key as a bearer token")
