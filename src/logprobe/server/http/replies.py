"""Sends a job's result, whole or as server-sent events, and ends the job if the client leaves."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from logprobe.engine import Update
from logprobe.errors import EngineError, RequestError
from logprobe.server.http.lazy_json import pieces
from logprobe.server.http.schemas import Json
from logprobe.server.http.tracing import JOB
from logprobe.server.http.writing import (
    THREADS,
    in_chunks,
    json_response,
    send_chunks,
    until_disconnect,
)
from logprobe.service.job import Job, whole

log = logging.getLogger(__name__)
# Events with more values than this are built off the event loop.
_QUICK_VALUES = 512
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def _drop_tracebacks(error: BaseException | None) -> None:
    """Drops the tracebacks of an error and of its causes.

    A frame that holds its own error is a cycle, which keeps all that the request had made.
    """
    while error is not None:
        error.__traceback__, error = None, error.__cause__ or error.__context__


@dataclass(frozen=True)
class ErrorFormat:
    """The shape of a dialect's errors."""

    shape: Callable[[RequestError], Json]
    names: Mapping[str, str] = field(default_factory=dict)  # Its own, for the service's fields.

    def body(self, error: Exception) -> tuple[int, Json]:
        if not isinstance(error, RequestError):
            log.error("a request failed", exc_info=error)
            _drop_tracebacks(error)
            error = EngineError(None, f"internal error: {type(error).__name__}")
        _drop_tracebacks(error)
        if error.field and error.field in self.names:
            error = type(error)(self.names[error.field], error.problem)
        return error.status, self.shape(error)

    def respond(self, error: Exception) -> Response:
        status, body = self.body(error)
        return json_response(body, status, _HEADERS.get(status))


@dataclass
class PendingReply:
    """A started job, and how to word its result: with `events` as a stream, else with `reply`."""

    job: Job
    reply: Callable[[list[Update]], Any]
    events: Callable[[Update], Iterable[Json]] | None = None
    closing: Callable[[], Iterable[Json]] = tuple
    headers: Mapping[str, str] = field(default_factory=dict)
    # For a stream whose events are named by their `type`: makes an error such an event.
    typed_error: Callable[[Json], Json] | None = None


def _frames(events: Iterable[Json], named: bool) -> Iterator[bytes]:
    for event in events:
        yield f"event: {event['type']}\ndata: ".encode() if named else b"data: "
        yield from pieces(event)
        yield b"\n\n"


def _is_quick(updates: list[Update]) -> bool:
    scores = [
        s for update in updates for s in (update.scores, update.prompt_scores) if s is not None
    ]
    values = len(updates) + sum(s.values.size + s.top_ids.size + s.chosen.size for s in scores)
    return values <= _QUICK_VALUES and all(update.states is None for update in updates)


class JobResponse(Response):
    def __init__(self, pending: PendingReply, errors: ErrorFormat) -> None:
        super().__init__(headers=pending.headers)
        self.job, self._pending, self._errors = pending.job, pending, errors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            await until_disconnect(receive)
            self.job.abort()

        scope[JOB] = self.job
        watcher = asyncio.create_task(watch())
        try:
            if self._pending.events:
                response = await self._stream(self._pending.events, send, watcher.done)
            else:
                response = await self._whole(watcher)
            watcher.cancel()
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
            return self._errors.respond(error)

    async def _stream(
        self, events: Callable[[Update], Iterable[Json]], send: Send, gone: Callable[[], bool]
    ) -> Response | None:
        """Sends the events, or returns an error response if the job fails before the first."""
        headers = [header for header in self.raw_headers if header[0] != b"content-length"]
        headers += [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
        ]
        begun, last, typed_error = False, b"", self._pending.typed_error
        named = typed_error is not None
        try:
            async for updates in self._batches():
                if updates and not begun:
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                    begun = True
                frames = _frames((event for update in updates for event in events(update)), named)
                await send_chunks(in_chunks(frames), send, gone, _is_quick(updates))
            await send_chunks(in_chunks(_frames(self._pending.closing(), named)), send, gone)
        except Exception as error:
            if not begun:
                return self._errors.respond(error)
            _, problem = self._errors.body(error)
            problem = problem if "error" in problem else {"error": problem}
            last = b"".join(_frames([typed_error(problem) if typed_error else problem], named))
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})
        return None
