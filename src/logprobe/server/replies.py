"""Sends a job's result, whole or as server-sent events, and ends the job if the client leaves."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logprobe.engine.request import Update
from logprobe.errors import EngineError, RequestError
from logprobe.server.tracing import JOB
from logprobe.server.wire import Json
from logprobe.service.job import Job, whole

log = logging.getLogger(__name__)
# Events with more values than this are built off the event loop.
_QUICK_VALUES = 512
# Many, so that a few slow bodies or replies do not hold up the rest.
THREADS = ThreadPoolExecutor(64, "request")
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


@dataclass(frozen=True)
class Dialect:
    """How a dialect words an error."""

    shape: Callable[[RequestError], Json]
    names: Mapping[str, str] = field(default_factory=dict)  # Its own, for the service's fields.

    def body(self, error: Exception) -> tuple[int, Json]:
        if not isinstance(error, RequestError):
            log.error("a request failed", exc_info=error)
            error = EngineError(None, f"internal error: {type(error).__name__}")
        if error.field and error.field in self.names:
            error = type(error)(self.names[error.field], error.problem)
        return error.status, self.shape(error)

    def refuse(self, error: Exception) -> Response:
        status, body = self.body(error)
        return json_response(body, status, _HEADERS.get(status))


@dataclass
class Pending:
    """A started job, and how to word its result: with `events` as a stream, else with `reply`."""

    job: Job
    reply: Callable[[list[Update]], Any]
    events: Callable[[Update], Iterable[Json]] | None = None
    closing: Callable[[], Iterable[Json]] = tuple
    headers: Mapping[str, str] = field(default_factory=dict)


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    if isinstance(content, Response):
        return content
    return Response(orjson.dumps(content), status, headers, "application/json")


def _frames(events: Iterable[Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % orjson.dumps(event) for event in events)


def _is_quick(updates: list[Update]) -> bool:
    scores = [
        s for update in updates for s in (update.scores, update.prompt_scores) if s is not None
    ]
    values = sum(s.values.size + s.top_ids.size + s.chosen.size for s in scores)
    return values <= _QUICK_VALUES and all(update.states is None for update in updates)


class JobResponse(Response):
    def __init__(self, pending: Pending, dialect: Dialect) -> None:
        super().__init__(headers=pending.headers)
        self.job, self._pending, self._dialect = pending.job, pending, dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.job.abort()

        scope[JOB] = self.job
        watcher = asyncio.create_task(watch())
        try:
            if self._pending.events:
                response = await self._stream(self._pending.events, send)
            else:
                response = await self._whole(watcher)
            if response:
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self.job.abort()

    async def _batches(self) -> AsyncIterator[list[Update]]:
        loop, ready, done = asyncio.get_running_loop(), asyncio.Event(), False

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has closed, and nobody is left to tell.
                loop.call_soon_threadsafe(ready.set)

        self.job.listen(wake)
        while not done:
            await ready.wait()
            ready.clear()
            updates, done = self.job.take()
            yield updates

    async def _whole(self, watcher: asyncio.Task[None]) -> Response | None:
        pending = self._pending
        try:
            updates = [update async for batch in self._batches() for update in batch]
            if watcher.done():
                return None
            return await asyncio.get_running_loop().run_in_executor(
                THREADS,
                lambda: json_response(pending.reply(whole(updates)), headers=pending.headers),
            )
        except Exception as error:
            return self._dialect.refuse(error)

    async def _stream(
        self, events: Callable[[Update], Iterable[Json]], send: Send
    ) -> Response | None:
        """Returns a refusal if the job fails before its first update, while a status can say so."""

        def encode(updates: list[Update]) -> bytes:
            return _frames(event for update in updates for event in events(update))

        headers = [header for header in self.raw_headers if header[0] != b"content-length"]
        headers += [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
        ]
        loop, begun = asyncio.get_running_loop(), False
        try:
            async for updates in self._batches():
                if updates and not begun:
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    begun = True
                quick = _is_quick(updates)
                body = (
                    encode(updates)
                    if quick
                    else await loop.run_in_executor(THREADS, encode, updates)
                )
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            last = await loop.run_in_executor(THREADS, _frames, self._pending.closing())
        except Exception as error:
            if not begun:
                return self._dialect.refuse(error)
            _, problem = self._dialect.body(error)
            last = _frames([problem if "error" in problem else {"error": problem}])
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})
        return None
