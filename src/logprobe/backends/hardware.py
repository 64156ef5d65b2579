"""What an operator can say about where a model runs."""

from dataclasses import dataclass
from typing import Literal

BackendName = Literal["auto", "cpu", "pytorch"]


@dataclass(frozen=True)
class Hardware:
    backend: BackendName = "auto"
    device: str | None = None
    threads: int | None = None
    tensor_parallel_size: int = 1
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False  # Whether to do without CUDA graphs.
