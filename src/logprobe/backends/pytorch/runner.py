"""One model on one device: a step from its spans to its tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from logprobe.backends.pytorch.batch import SEGMENT_KEYS, layout_for, pack
from logprobe.backends.pytorch.cache import Cache, fill, to_bytes
from logprobe.backends.pytorch.comparing import ComparingKernels
from logprobe.backends.pytorch.graphs import MOST_ROWS, CudaGraphs
from logprobe.backends.pytorch.head import LogitsHead
from logprobe.backends.pytorch.kernels import Kernels
from logprobe.backends.pytorch.layers import Gather, Layers
from logprobe.backends.pytorch.weights import Adapter, TorchWeights, upload
from logprobe.errors import DeviceError
from logprobe.program.operations import Attend, Program
from logprobe.program.step import Span, StateRows, Step, Tap


def _mean(rows: Tensor) -> Tensor:
    """Averages on the host, where the order of addition is fixed and float64 exists."""
    mean = rows.cpu().numpy().mean(axis=0, dtype=np.float64, keepdims=True)
    return upload(mean.astype(np.float32), rows.device)


class TorchRunner:
    def __init__(
        self,
        program: Program,
        weights: TorchWeights,
        cache: Cache,
        kernels: Kernels,
        gather: Gather | None,
        eager: bool,
    ) -> None:
        self._program, self._cache, self._device = program, cache, cache.device
        self._with_kernels = partial(
            TorchRunner, program, weights, cache, gather=gather, eager=True
        )
        self._kernels, self._comparing = kernels, ComparingKernels(kernels)
        self._layers = Layers(program, weights, cache, kernels, gather)
        self._head = LogitsHead(kernels, self._layers.logits, program.vocab_size)
        attends = (op for op in program.body if isinstance(op, Attend))
        groups = {op.heads // cache.memory[op.memory].shape[2] for op in attends} or {1}
        self._tile_tokens = min(kernels.tile_tokens(group, weights.dtype) for group in groups)
        self.snapshot_bytes = Cache.snapshot_bytes(program)
        self.block_bytes = Cache.block_bytes(program, weights.dtype)
        self._graphs = None
        if kernels.exact and not (gather or eager):
            self._graphs = CudaGraphs(self._layers.run_body, self._device)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        on_gpu = self._device.type == "cuda"
        try:
            # Triton launches on the calling thread's current device.
            with torch.cuda.device(self._device) if on_gpu else nullcontext():
                yield
                if on_gpu:  # A fault must show in the step that caused it.
                    torch.cuda.current_stream().synchronize()
        except RuntimeError as error:
            # After a fault of its own, CUDA refuses all further work in the process.
            if "CUDA error" in str(error) or "[CUDA]" in str(error):
                raise DeviceError(str(error)) from error
            raise

    def run(self, step: Step, /) -> list[int]:
        return self._run(step, self._graphs)

    def _run(self, step: Step, graphs: CudaGraphs | None) -> list[int]:
        with self._on_device():
            for source, target in step.copies:
                self._cache.copy(source, target)
            if step.spans:
                self._run_spans(step.spans, step.taps, graphs)
            self._copy_states([states for states in step.state_rows if states.slots])
            for routed in step.route_rows:
                slots = upload(np.array(routed.slots, np.int64), self._device)
                routed.out[:] = self._cache.routes[slots].cpu().numpy()
            self._head.score(step.score_rows)
            return self._head.sample(step.sample_rows)

    def capture_graphs(self, longest: int, /) -> str | None:
        if not self._graphs:
            return "--enforce-eager is set" if self._kernels.exact else "they need Triton's kernels"
        # The interpreter has nothing to capture, and would only spend its time.
        most = MOST_ROWS if self._device.type == "cuda" else 1
        # These are the steps that only decode. Others are captured when they first occur.
        sizes = [1 << power for power in range(most.bit_length())]
        lengths = (1, min(longest, SEGMENT_KEYS + 1))
        with self._on_device():
            # The largest comes first, so that the others fit into its memory.
            for layout in dict.fromkeys(
                layout_for(n, n, keys) for n in sizes[::-1] for keys in lengths
            ):
                self._graphs.prepare(layout, self._cache.sink)
        return self._graphs.failure

    def run_plainly(self, step: Step, /) -> list[int]:
        return self._run(step, None)

    def drop_graphs(self, reason: str, /) -> None:
        if self._graphs:
            self._graphs.give_up(reason)

    def compare_kernels(self, step: Step, /) -> None:
        self._with_kernels(self._comparing).run(step)

    def kernel_errors(self) -> dict[str, float]:
        return self._comparing.errors

    def head(self) -> object:
        return self._layers.logits_from

    def release(self, block: int, /) -> None:
        """Does nothing: the cache is one allocation, and keeps its memory."""

    def read_block(self, block: int, /) -> bytes:
        return to_bytes(self._cache.block(block))

    def write_block(self, block: int, content: bytes, /) -> None:
        fill(self._cache.block(block), content)

    release_snapshot = release

    def read_snapshot(self, snapshot: int, /) -> bytes:
        return to_bytes(self._cache.snapshot(snapshot))

    def write_snapshot(self, snapshot: int, content: bytes, /) -> None:
        fill(self._cache.snapshot(snapshot), content)

    def _run_spans(
        self, spans: Sequence[Span], taps: Sequence[Tap], graphs: CudaGraphs | None
    ) -> None:
        graphs = graphs if graphs and graphs.suit(spans) and not taps else None
        layout, packed = pack(
            spans, self._tile_tokens, self._program.causal, self._cache.sink, bool(graphs)
        )
        if graphs:
            graphs.run(layout, packed)
            return
        batch, first = layout.view(upload(packed, self._device)), 0
        adapted: dict[int, tuple[Adapter, list[int]]] = {}
        for span in spans:
            if span.embeddings is not None:
                batch.embedded.append((first, upload(span.embeddings, self._device)))
            if span.adapter is not None:
                _, own = adapted.setdefault(id(span.adapter), (cast(Adapter, span.adapter), []))
                own += range(first, first + len(span.tokens))
            first += len(span.tokens)
        batch.adapted = [
            (each, upload(np.array(own), self._device)) for each, own in adapted.values()
        ]
        batch.taps = taps
        self._layers.run_body(batch)

    def _copy_states(self, state_rows: Sequence[StateRows]) -> None:
        for head in {states.head for states in state_rows}:
            own = [states for states in state_rows if states.head == head]
            hidden = self._cache.hidden_at([slot for states in own for slot in states.slots])
            if any(states.mean for states in own):
                parts = torch.split(hidden, [len(states.slots) for states in own])
                pairs = zip(own, parts, strict=True)
                hidden = torch.cat([_mean(part) if states.mean else part for states, part in pairs])
            rows, first = (self._layers.run_head(hidden) if head else hidden).cpu().numpy(), 0
            for states in own:
                states.out[:] = rows[first : (first := first + len(states.out))]
