"""CUDA graphs for small steps, whose time would otherwise go into launching kernels."""

from collections.abc import Callable, Sequence

import torch

from logprobe.backends.pytorch.batch import Batch, Layout
from logprobe.backends.step import Ints, Span

_MOST_ROWS = 256
_MOST_BLOCKS = 1 << 18


class Graphs:
    """A graph launches the kernels that a plain step does, so it gives the same bits."""

    def __init__(self, body: Callable[[Batch], None], device: torch.device) -> None:
        self._body = body
        size = Layout(_MOST_ROWS, _MOST_ROWS).tables_start + _MOST_BLOCKS
        self._indices = torch.zeros(size, dtype=torch.int32, device=device)
        self._captured: dict[Layout, Callable[[], object]] = {}
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    @staticmethod
    def suit(spans: Sequence[Span]) -> bool:
        return (
            all(span.adapter is None and span.embeddings is None for span in spans)
            and sum(len(span.tokens) for span in spans) <= _MOST_ROWS
            and sum(len(span.blocks) for span in spans) <= _MOST_BLOCKS
        )

    def run(self, layout: Layout, packed: Ints) -> None:
        self._indices[: len(packed)].copy_(torch.from_numpy(packed))
        if layout not in self._captured:
            self._captured[layout] = self._capture(layout.view(self._indices))
        self._captured[layout]()

    def _capture(self, batch: Batch) -> Callable[[], object]:
        if self._pool is None:  # Triton's interpreter goes through all but the capture itself.
            return lambda: self._body(batch)
        self._body(batch)  # Compiles the kernels. A step can run twice: it writes the same again.
        graph = torch.cuda.CUDAGraph()
        # Other threads may load an adapter meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            self._body(batch)
        return graph.replay
