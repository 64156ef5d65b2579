"""Counts the requests that are under way, and turns more away when there are too many."""

import threading
from collections.abc import Callable

from logprobe.errors import BusyError, UnavailableError
from logprobe.service.settings import Limits


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.draining = False
        self._limits = limits
        self._places: dict[object, int] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._places)

    def check(self, size: int = 0) -> None:
        most, most_bytes = self._limits.max_queued_requests, self._limits.max_queued_bytes
        if self.draining:
            raise UnavailableError(None, "the server is shutting down")
        if len(self._places) >= most:
            raise BusyError(None, f"{most} requests are under way (--max-queued-requests)")
        # A small request is never turned away for the size of the others.
        if self._places and size > most_bytes // most and self._bytes + size > most_bytes:
            raise BusyError(
                None,
                f"the requests under way would be over {most_bytes} bytes (--max-queued-bytes)",
            )

    def enter(self, size: int) -> Callable[[], None]:
        """Returns what gives the place up, which any thread can call any number of times."""
        place = object()
        with self._lock:
            self.check(size)
            self._places[place] = size
            self._bytes += size

        def leave() -> None:
            with self._lock:
                self._bytes -= self._places.pop(place, 0)

        return leave
