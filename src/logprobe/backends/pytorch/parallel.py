"""A model divided over several devices. To the engine it is one back end."""

import itertools
import logging
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from multiprocessing import Pipe
from typing import Any, Self

from logprobe.backends.hardware import Hardware
from logprobe.backends.protocol import Weights
from logprobe.backends.pytorch.batch import BLOCK_TOKENS
from logprobe.backends.pytorch.rank import BACKEND, Command, Handle, Rank
from logprobe.backends.pytorch.split import Share
from logprobe.backends.resources import available_cores
from logprobe.errors import DeviceError
from logprobe.program.arrays import Floats
from logprobe.program.encodings import Codes, Encoding
from logprobe.program.operations import Dtype, Program
from logprobe.program.step import Step

log = logging.getLogger(__name__)
# A signal to the whole group must let the first rank drain its requests, so the others ignore it.
_WORKER = (
    "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
    "from logprobe.backends.pytorch.rank import main; main()"
)
Arguments = Sequence[tuple[Any, ...]]  # For each rank.


class Ranks:
    """The processes of tensor parallelism.

    This process is the first rank, and calls the same methods on all.
    """

    def __init__(self, devices: Sequence[str], hardware: Hardware) -> None:
        self.count, self.first = len(devices), Rank(devices[0], hardware)
        self._numbers, self._unused = itertools.count(1), deque[Handle]()
        self._lock = threading.Lock()
        self._connections: list[Any] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        for device in devices[1:]:
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _WORKER, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,
                )
            ours.send((device, hardware))
            self._connections.append(ours)
            self._processes.append(process)
        self._folder = tempfile.TemporaryDirectory()  # NCCL watches its file while it runs.
        meeting = f"{self._folder.name}/meeting"
        with self._reaching():
            self.arithmetic = [
                self.first.backend.arithmetic,
                *(c.recv() for c in self._connections),
            ]
            for rank, connection in enumerate(self._connections, start=1):
                connection.send((meeting, rank, self.count))
            self.first.join(meeting, 0, self.count)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, RuntimeError) as error:
            raise DeviceError(self.failure() or f"the ranks are out of step: {error!r}") from error

    def failure(self) -> str | None:
        for rank, process in enumerate(self._processes, start=1):
            if process.poll() is not None:
                self.first.leave()
                return f"rank {rank} of {self.count} has died, with status {process.returncode}"
        return None

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        self.first.leave()
        self._folder.cleanup()

    def tell(self, rank: int, command: Command) -> None:
        if not rank:
            self.first.perform(command)
            return
        with self._lock, self._reaching():
            self._connections[rank - 1].send(command)

    def tell_all(self, target: Handle, method: str, *arguments: Any) -> None:
        """Calls a method on every rank at once. A failure leaves them out of step."""
        unused = tuple(self._unused.popleft() for _ in range(len(self._unused)))
        command = Command(target, method, arguments, forget=unused)
        with self._reaching():
            with self._lock:
                for connection in self._connections:
                    connection.send(command)
            self.first.perform(command)

    def ask_all(self, target: Handle, method: str, *arguments: Any) -> list[Any]:
        command = Command(target, method, arguments, answer=True)
        own = self.first.perform(command)
        with self._lock, self._reaching():
            for connection in self._connections:
                connection.send(command)
            return [own, *(connection.recv() for connection in self._connections)]

    def make(self, owner: object, method: str, arguments: Arguments) -> Handle:
        """Makes an object on each rank, which lasts as long as `owner`. Any rank can refuse."""
        handle = Handle(next(self._numbers))
        weakref.finalize(owner, self._unused.append, handle)
        first, *others = (Command(BACKEND, method, own, keep_as=handle) for own in arguments)
        self.first.perform(first)
        with self._lock, self._reaching():
            for connection, command in zip(self._connections, others, strict=True):
                connection.send(command)
            errors = [connection.recv() for connection in self._connections]
        if error := next(filter(None, errors), None):
            raise error
        return handle


class _Weights:
    def __init__(self, ranks: Ranks, shares: Sequence[Share], dtype: Dtype, *options: bool) -> None:
        self._ranks, self._shares, self.dtype = ranks, shares, dtype
        self.handle = ranks.make(self, "allocate", [(s.program, dtype, *options) for s in shares])

    def write_matrix(self, slot: int, row: int, values: Floats, /) -> None:
        for rank, share in enumerate(self._shares):
            for part in share.matrix_parts(slot, row, values):
                self._ranks.tell(rank, Command(self.handle, "write_matrix", (slot, *part)))

    def write_codes(self, slot: int, row: int, codes: Codes, encoding: Encoding, /) -> None:
        self.write_matrix(slot, row, codes.decode(encoding))

    def write_vector(self, slot: int, start: int, values: Floats, /) -> None:
        for rank, share in enumerate(self._shares):
            for part in share.vector_parts(slot, start, values):
                self._ranks.tell(rank, Command(self.handle, "write_vector", (slot, *part)))

    def take(self, other: Self, /) -> None:
        self._ranks.tell_all(self.handle, "take", other.handle)

    def copy_from(self, other: Self, /) -> None:
        self._ranks.tell_all(self.handle, "copy_from", other.handle)


class _Adapter:
    def __init__(self, ranks: Ranks, arguments: Arguments) -> None:
        self.handle = ranks.make(self, "adapter", arguments)


class _Runner:
    def __init__(
        self, ranks: Ranks, arguments: Arguments, blocks: Sequence[int], snapshots: Sequence[int]
    ) -> None:
        """`blocks` and `snapshots` have the size of each rank's part of one."""
        self._ranks, self._block_parts, self._snapshot_parts = ranks, blocks, snapshots
        self.block_bytes, self.snapshot_bytes = sum(blocks), sum(snapshots)
        self._handle = ranks.make(self, "start", arguments)

    def run(self, step: Step, /) -> list[int]:
        sampled: list[int] = self._in_two_parts("run", step)
        return sampled

    def _in_two_parts(self, method: str, step: Step) -> Any:
        """All ranks run the layers, and the first does the rest."""
        if step.spans or step.copies:
            spans = [replace(s, adapter=getattr(s.adapter, "handle", None)) for s in step.spans]
            self._ranks.tell_all(self._handle, method, Step(step.copies, spans))
        rest = replace(step, copies=[], spans=[])
        return self._ranks.first.perform(Command(self._handle, method, (rest,)))

    def capture_graphs(self, longest: int, /) -> str | None:
        return "they are not used with --tp"

    def run_plainly(self, step: Step, /) -> list[int]:
        return self.run(step)

    def drop_graphs(self, reason: str, /) -> None:
        """Does nothing: it has none."""

    def compare_kernels(self, step: Step, /) -> None:
        self._in_two_parts("compare_kernels", step)

    def kernel_errors(self) -> dict[str, float]:
        each = self._ranks.ask_all(self._handle, "kernel_errors")
        return {kernel: max(own.get(kernel, 0.0) for own in each) for kernel in each[0]}

    def head(self) -> object:
        return self._ranks.first.perform(Command(self._handle, "head", ()))

    def release(self, block: int, /) -> None:
        """Does nothing: the cache is one allocation, and keeps its memory."""

    def read_block(self, block: int, /) -> bytes:
        return b"".join(self._ranks.ask_all(self._handle, "read_block", block))

    def write_block(self, block: int, content: bytes, /) -> None:
        self._write("write_block", block, content, self._block_parts)

    release_snapshot = release

    def read_snapshot(self, snapshot: int, /) -> bytes:
        return b"".join(self._ranks.ask_all(self._handle, "read_snapshot", snapshot))

    def write_snapshot(self, snapshot: int, content: bytes, /) -> None:
        self._write("write_snapshot", snapshot, content, self._snapshot_parts)

    def _write(self, method: str, index: int, content: bytes, parts: Sequence[int]) -> None:
        borders = itertools.pairwise(itertools.accumulate(parts, initial=0))
        for rank, (start, end) in enumerate(borders):
            self._ranks.tell(rank, Command(self._handle, method, (index, content[start:end])))


class ParallelBackend:
    block_tokens = BLOCK_TOKENS
    shares_cache = has_w8a8 = leaves_a_cpu = False

    def __init__(self, devices: Sequence[str], hardware: Hardware) -> None:
        self.threads, self._on_host = hardware.threads or available_cores(), devices[0] == "cpu"
        self._ranks = Ranks(
            devices, replace(hardware, threads=max(1, self.threads // len(devices)))
        )
        self._first = self._ranks.first.backend
        self.exact, self.step_tokens = self._first.exact, self._first.step_tokens
        self.has_tensor_cores = self._first.has_tensor_cores
        # Equal bits are not enough for this: cache blocks are laid out rank by rank.
        self.arithmetic = " + ".join(self._ranks.arithmetic)

    def _shares(self, program: Program) -> list[Share]:
        return _divide(program, self._ranks.count)

    def describe(self) -> str:
        return f"{self._first.describe()}, {self._ranks.count} ranks"

    def cache_budget(self, one_context: int, step_tokens: int) -> int:
        budget: int = min(
            self._ranks.ask_all(
                BACKEND, "cache_budget", one_context * self._ranks.count, step_tokens
            )
        )
        return budget // self._ranks.count if self._on_host else budget

    def block_bytes(self, program: Program, dtype: Dtype) -> int:
        return self._first.block_bytes(self._shares(program)[0].program, dtype)

    def snapshot_bytes(self, program: Program) -> int:
        return self._first.snapshot_bytes(self._shares(program)[0].program)

    def allocate(
        self, program: Program, dtype: Dtype, int8: bool = False, staged: bool = False
    ) -> _Weights:
        return _Weights(self._ranks, self._shares(program), dtype, int8, staged)

    def adapter(
        self, program: Program, pairs: Mapping[int, tuple[Floats, Floats]], dtype: Dtype
    ) -> _Adapter:
        shares = self._shares(program)
        return _Adapter(self._ranks, [(s.program, s.adapter(pairs), dtype) for s in shares])

    def start(self, program: Program, weights: Weights, blocks: int, snapshots: int = 0) -> _Runner:
        assert isinstance(weights, _Weights)
        programs = [share.program for share in self._shares(program)]
        if self.exact and not self._shares(program)[0].keeps_bits:
            log.warning(
                "the model's sizes do not divide evenly by --tp %d, so its values are still exact, "
                "but differ from those of another --tp",
                self._ranks.count,
            )
        return _Runner(
            self._ranks,
            [(own, weights.handle, blocks, snapshots) for own in programs],
            [self._first.block_bytes(own, weights.dtype) for own in programs],
            [self._first.snapshot_bytes(own) for own in programs],
        )

    def failure(self) -> str | None:
        return self._ranks.failure()

    def close(self) -> None:
        self._ranks.close()


@cache
def _divide(program: Program, ranks: int) -> list[Share]:
    return [Share(program, rank, ranks) for rank in range(ranks)]
