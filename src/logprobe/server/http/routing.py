"""Routes as data: a path, a body type, an example, and a plain function.

Parsing, tokenizing and the function itself run off the event loop.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logprobe.errors import RequestError
from logprobe.server.http.access import check_admin
from logprobe.server.http.admission import RESERVATION, Reservation
from logprobe.server.http.bodies import arriving, parse_body, read_body
from logprobe.server.http.context import Call
from logprobe.server.http.replies import ErrorFormat, JobResponse, PendingReply
from logprobe.server.http.schemas import Body, Json
from logprobe.server.http.writing import THREADS, json_response
from logprobe.service.job import Job

# A drain or a broadcast can hold its thread for minutes, and must not take those of inference.
_ADMIN_THREADS = ThreadPoolExecutor(64, "admin")
_VALUE_BYTES = 8  # A logprob with its token's id.
Handler = TypeVar("Handler", bound=Callable[..., Any])


@dataclass(frozen=True)
class Route:
    paths: Sequence[str]
    methods: Sequence[str]
    group: str
    errors: ErrorFormat
    handler: Callable[..., Any]
    body: type[Body] | None = None
    example: Json | None = None
    admin: bool = False  # It changes the server.
    upload: bool = False  # Its handler is a coroutine, and reads the body as it arrives.
    # For a path that dialects share: picks the route that a body is meant for.
    choose: Callable[[Any], "Route"] | None = None

    async def serve(self, request: Request) -> Response:
        call = Call(
            **vars(request.app.state.server),
            headers=request.headers,
            query=request.query_params,
            path=request.path_params,
            address=request.scope["server"],
        )
        if self.methods == ["GET"]:  # These only read, and must answer while all threads are busy.
            return self._answer(call, bytearray(), None)
        if self.admin:  # However busy the server is, it can be paused or told to abort.
            return await self._respond(request, call, None)
        try:
            reservation = call.admission.enter()
        except RequestError as error:
            return self.errors.respond(error)
        try:
            return _Reserved(await self._respond(request, call, reservation), reservation)
        except BaseException:
            reservation.leave()
            raise

    async def _respond(
        self, request: Request, call: Call, reservation: Reservation | None
    ) -> Response:
        limits = call.service.settings.limits
        try:
            if self.admin:
                check_admin(call.settings, call.headers)
            if self.upload:
                return json_response(await self.handler(call, arriving(request, limits)))
            content = await read_body(request, limits, reservation)
        except ClientDisconnect:
            return self.errors.respond(
                RequestError(None, "the client left before sending the whole body")
            )
        except Exception as error:
            return self.errors.respond(error)
        return await asyncio.get_running_loop().run_in_executor(
            _ADMIN_THREADS if self.admin else THREADS, self._answer, call, content, reservation
        )

    def _answer(self, call: Call, content: bytearray, reservation: Reservation | None) -> Response:
        route = self
        try:
            data = parse_body(content, call.service.settings.limits) if self.body else None
            route = self.choose(data) if self.choose else self
            try:
                arguments = [route.body.parse(data)] if route.body else []
            except RequestError as error:  # It names the client's own field, not the service's.
                return ErrorFormat(route.errors.shape).respond(error)
            del data
            result = route.handler(call, *arguments)
            if not isinstance(result, PendingReply):
                return json_response(result)
            if reservation:
                _count_job(result.job, reservation)
            return JobResponse(result, route.errors)
        except Exception as error:
            return route.errors.respond(error)


def _count_job(job: Job, reservation: Reservation) -> None:
    """Makes a job keep its request's reservation until it ends. Its results then count."""
    stats = job.stats

    def end() -> None:
        reservation.hold_results(stats.result_bytes)
        reservation.leave()

    reservation.share()
    job.at_end(end)
    try:
        reservation.check_results(stats.most_values * _VALUE_BYTES)
    except RequestError:
        job.abort()
        raise


class _Reserved(Response):
    """Keeps a request's reservation until the client has its reply, or has gone."""

    def __init__(self, response: Response, reservation: Reservation) -> None:
        self._response, self._reservation = response, reservation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[RESERVATION] = self._reservation
        try:
            await self._response(scope, receive, send)
        finally:
            self._reservation.leave()


@dataclass
class Router:
    """Collects the routes of one group. Its methods are decorators for their handlers."""

    group: str
    errors: ErrorFormat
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
            self.routes.append(Route(paths, methods, self.group, self.errors, handler, **details))
            return handler

        return register
