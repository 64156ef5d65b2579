"""CUDA graphs for small steps, whose time would otherwise go into launching kernels."""

import gc
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from logprobe.backends.pytorch.batch import Batch, Layout, idle
from logprobe.program.arrays import Ints
from logprobe.program.step import Span

log = logging.getLogger(__name__)
MOST_ROWS = 256
_MOST_BLOCKS = 1 << 18
_CAPTURING = threading.Lock()  # PyTorch allows one capture at a time in a process.


class CudaGraphs:
    """Captures small steps as CUDA graphs, and replays them.

    A graph launches the kernels that a plain step does, so it gives the same bits.
    """

    def __init__(self, body: Callable[[Batch], None], device: torch.device) -> None:
        self._body = body
        size = Layout(MOST_ROWS, MOST_ROWS).tables_start + _MOST_BLOCKS
        self._indices = torch.zeros(size, dtype=torch.int32, device=device)
        self._captured: dict[Layout, Callable[[], object]] = {}
        self.failure: str | None = None  # After one, no step suits a graph.
        self._pool: Any = None
        if device.type == "cuda":
            library: Any = torch.cuda
            self._pool, self._stream = library.graph_pool_handle(), library.Stream(device)

    def suit(self, spans: Sequence[Span]) -> bool:
        return (
            not self.failure
            and all(span.adapter is None and span.embeddings is None for span in spans)
            and sum(len(span.tokens) for span in spans) <= MOST_ROWS
            and sum(len(span.blocks) for span in spans) <= _MOST_BLOCKS
        )

    def prepare(self, layout: Layout, sink: int) -> None:
        """Captures a layout before any request needs it."""
        if not self.failure:
            self.run(layout, idle(layout, sink))

    def run(self, layout: Layout, packed: Ints) -> None:
        self._indices[: len(packed)].copy_(torch.from_numpy(packed))
        if layout in self._captured:
            self._captured[layout]()
            return
        batch = layout.view(self._indices)
        self._body(batch)  # This is the step. It also compiles the kernels, which a capture cannot.
        try:
            self._captured[layout] = self._capture(batch)
        except RuntimeError as error:
            self.give_up(f"a capture failed: {error!r:.200}")

    def give_up(self, reason: str) -> None:
        log.warning("CUDA graphs are off, and kernels are launched one by one: %s", reason)
        self.failure, self._captured = reason, {}

    def _capture(self, batch: Batch) -> Callable[[], object]:
        if self._pool is None:  # Triton's interpreter goes through all but the capture itself.
            return lambda: self._body(batch)
        graph = torch.cuda.CUDAGraph()
        # A capture that fails does not put the stream back itself.
        with _CAPTURING, torch.cuda.stream(torch.cuda.current_stream()):
            # Collecting another model's graph meanwhile would spoil this one.
            collecting = gc.isenabled()
            gc.disable()
            try:
                # Other threads go on with their own work.
                with torch.cuda.graph(
                    graph, self._pool, self._stream, capture_error_mode="thread_local"
                ):
                    self._body(batch)
            finally:
                if collecting:
                    gc.enable()
        return graph.replay
