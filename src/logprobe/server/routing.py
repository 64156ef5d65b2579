"""Routes as data: a path, a body type, an example, and a plain function.

Parsing, tokenizing and the function itself run off the event loop.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from logprobe.errors import RequestError, TooLargeError
from logprobe.server.access import check_admin
from logprobe.server.context import Call
from logprobe.server.replies import THREADS, Dialect, JobResponse, Pending, json_response
from logprobe.server.wire import Body, Json
from logprobe.text.nesting import deeper_than

# A drain or a broadcast can hold its thread for minutes, and must not take those of inference.
_ADMIN_THREADS = ThreadPoolExecutor(64, "admin")
Handler = TypeVar("Handler", bound=Callable[..., Any])


@dataclass(frozen=True)
class Route:
    paths: Sequence[str]
    methods: Sequence[str]
    group: str
    dialect: Dialect
    handler: Callable[..., Any]
    body: type[Body] | None = None
    example: Json | None = None
    admin: bool = False  # It changes the server.
    upload: bool = False  # Its handler is a coroutine, and reads the body as it arrives.
    # For a path that dialects share: picks the route that a body is meant for.
    choose: Callable[[Any], "Route"] | None = None

    async def serve(self, request: Request) -> Response:
        call = Call(
            **vars(request.app.state.shared),
            headers=request.headers,
            query=request.query_params,
            address=request.scope["server"],
        )
        if self.methods == ["GET"]:  # These only read, and must answer while all threads are busy.
            return self._answer(call, b"")
        try:
            if self.admin:
                check_admin(call.settings, call.headers)
            else:
                call.admission.check()
            if self.upload:
                return json_response(await self.handler(call, request.stream()))
            content = await _read(request, call.service.settings.limits.max_body_bytes)
            # However busy the server is, it can be paused or told to abort.
            leave = None if self.admin else call.admission.enter(len(content))
        except ClientDisconnect:
            return self.dialect.refuse(
                RequestError(None, "the client left before sending the whole body")
            )
        except Exception as error:
            return self.dialect.refuse(error)
        response = await asyncio.get_running_loop().run_in_executor(
            _ADMIN_THREADS if self.admin else THREADS, self._answer, call, content
        )
        if leave and isinstance(response, JobResponse):
            response.job.at_end(leave)
        elif leave:
            leave()
        return response

    def _answer(self, call: Call, content: bytes) -> Response:
        route = self
        try:
            data = (
                _decode(content, call.service.settings.limits.max_json_depth) if self.body else None
            )
            route = self.choose(data) if self.choose else self
            result = (
                route.handler(call, route.body.parse(data)) if route.body else route.handler(call)
            )
            if isinstance(result, Pending):
                return JobResponse(result, route.dialect)
            return json_response(result)
        except Exception as error:
            return route.dialect.refuse(error)


async def _read(request: Request, limit: int) -> bytes:
    refusal = TooLargeError(None, f"the body is over the limit of {limit} bytes (--max-body-bytes)")
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    chunks, size = [], 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise refusal
        chunks.append(chunk)
    return b"".join(chunks)


def _decode(content: bytes, deepest: int) -> Json:
    too_deep = RequestError(None, f"the JSON is nested over {deepest} deep (--max-json-depth)")
    try:
        data = orjson.loads(content.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise too_deep from None
        raise RequestError(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise RequestError(None, "the body must be a JSON object")
    if deeper_than(data, deepest):
        raise too_deep
    return data


@dataclass
class Router:
    group: str
    dialect: Dialect
    admin: bool = False  # Whether its routes, but for those that only read, change the server.
    routes: list[Route] = field(default_factory=list)

    def get(self, *paths: str) -> Callable[[Handler], Handler]:
        return self.post(*paths, methods=["GET"])

    def upload(self, *paths: str) -> Callable[[Handler], Handler]:
        return self.post(*paths, upload=True)

    def post(
        self, *paths: str, methods: Sequence[str] = ("POST",), **details: Any
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            details.setdefault("admin", self.admin and methods != ["GET"])
            self.routes.append(Route(paths, methods, self.group, self.dialect, handler, **details))
            return handler

        return register
