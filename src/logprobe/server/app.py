"""The ASGI application: every dialect's routes, and their documentation."""

from functools import cache, partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from logprobe.errors import RequestError
from logprobe.server import admin
from logprobe.server.dialects import ask, bulk, decisions, fastdeploy, lmdeploy, openai, sglang
from logprobe.server.dialects.openai.errors import OPENAI
from logprobe.server.dialects.shared_paths import with_shared_paths
from logprobe.server.document import document
from logprobe.server.http.access import AccessControl
from logprobe.server.http.context import ServerState
from logprobe.server.http.lingering import LingeringClose
from logprobe.server.http.pages import PAGES
from logprobe.server.http.tracing import Tracing
from logprobe.server.http.writing import json_response

ROUTES = with_shared_paths(
    {
        path: route
        for dialect in (openai, sglang, lmdeploy, fastdeploy, decisions, bulk, ask, admin)
        for router in dialect.ROUTERS
        for route in router.routes
        for path in route.paths
    }
)


_document = cache(partial(document, ROUTES))
STATIC_PATHS = frozenset({*PAGES, "/openapi.json"})
_NOT_SERVED = {
    "/v1/responses/": "responses are not stored",
    "/v1/messages": "Anthropic's protocol is not served: use /v1/chat/completions",
}


def create_app(state: ServerState, traces: Any = None) -> ASGIApp:
    """Builds the application. `traces` is an OpenTelemetry tracer provider."""
    routed = Starlette(exception_handlers={HTTPException: _no_route})
    routed.state.server = state
    for path, route in ROUTES.items():
        routed.add_route(path, route.serve, list(route.methods))
    for path, page in PAGES.items():
        routed.add_route(path, page)
    routed.add_route("/openapi.json", lambda request: json_response(_document()))

    app: ASGIApp = AccessControl(
        Tracing(routed, traces) if traces else routed, state.settings, STATIC_PATHS, _error_response
    )
    if origins := state.settings.allowed_origins:
        app = CORSMiddleware(app, origins, ["*"], ["*"], expose_headers=["Retry-After"])
    return LingeringClose(app)


def _error_response(path: str, error: RequestError) -> Response:
    return (ROUTES[path].errors if path in ROUTES else OPENAI).respond(error)


async def _no_route(request: Request, exception: Exception) -> Response:
    assert isinstance(exception, HTTPException)
    path = request.url.path
    why = next((why for start, why in _NOT_SERVED.items() if path.startswith(start)), "see /docs")
    error = RequestError(None, f"{exception.detail}: {request.method} {path}; {why}")
    error.status = exception.status_code
    response = OPENAI.respond(error)
    response.headers.update(exception.headers or {})
    return response
