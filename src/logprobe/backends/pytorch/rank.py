"""One rank of a divided model. All but the first run this module as a process of their own.

The first rank sends them calls over a pair of sockets that only the two hold.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor, distributed

from logprobe.backends.hardware import Hardware
from logprobe.backends.pytorch.backend import TorchBackend
from logprobe.errors import ModelError
from logprobe.program.step import Step

_TIMEOUT = timedelta(minutes=30)  # The server's own limit on a step comes first.


@dataclass(frozen=True)
class Handle:
    """Names an object that every rank has its own share of."""

    number: int


BACKEND = Handle(0)


@dataclass(frozen=True)
class Command:
    target: Handle
    method: str
    arguments: tuple[Any, ...]
    keep_as: Handle | None = None
    answer: bool = False
    forget: tuple[Handle, ...] = ()


class Rank:
    def __init__(self, device: str, hardware: Hardware) -> None:
        self.backend = TorchBackend(device, hardware)
        self._objects: dict[Handle, Any] = {BACKEND: self.backend}
        self._on_leaving: list[Callable[[], object]] = []

    def join(self, meeting: str, rank: int, ranks: int) -> None:
        """Joins the other ranks in a new group, which leaves the default group to a trainer."""
        library: Any = distributed
        store, device = library.FileStore(meeting, ranks), self.backend.device
        if device.type == "cuda":
            options = library.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            group = library.ProcessGroupNCCL(store, rank, ranks, options)
            self._on_leaving.append(group.abort)
        else:
            options = library.ProcessGroupGloo._Options()
            options._devices = [library.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = _TIMEOUT
            group = library.ProcessGroupGloo(store, rank, ranks, options)

        def gather(own: Tensor) -> Tensor:
            """An all-reduce would choose its order of addition by the size of the batch."""
            parts = own.new_empty((ranks, *own.shape))
            group.allgather([list(parts)], [own]).wait()
            return parts

        self.backend.gather, self.backend.ranks = gather, ranks
        gather(torch.zeros(1, device=device)).tolist()  # A fault in the links shows now.

    def leave(self) -> None:
        """Frees a step that waits for a dead rank, which gloo notices and NCCL does not."""
        while self._on_leaving:
            self._on_leaving.pop()()

    def perform(self, command: Command) -> Any:
        result = getattr(self._objects[command.target], command.method)(
            *map(self._own, command.arguments)
        )
        if command.keep_as:
            self._objects[command.keep_as] = result
        for handle in command.forget:
            self._objects.pop(handle, None)
        return result

    def _own(self, argument: Any) -> Any:
        if isinstance(argument, Step):
            spans = [replace(span, adapter=self._own(span.adapter)) for span in argument.spans]
            return replace(argument, spans=spans)
        return self._objects[argument] if isinstance(argument, Handle) else argument


def _leave_with_parent(parent: int) -> None:
    """Exits once the parent has gone. NCCL would wait for a dead peer for ever."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_leave_with_parent, args=(os.getppid(),), daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    try:
        rank = Rank(*connection.recv())
        connection.send(rank.backend.arithmetic)
        rank.join(*connection.recv())
        while True:
            command = connection.recv()
            try:
                result = rank.perform(command)
            except (ModelError, MemoryError) as error:
                if not command.keep_as:
                    raise
                connection.send(error)
            else:
                if command.answer or command.keep_as:
                    connection.send(result if command.answer else None)
    except (EOFError, ConnectionError):
        os._exit(0)
