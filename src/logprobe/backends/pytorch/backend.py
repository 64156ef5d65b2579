"""The back end on one device."""

import gc
import importlib.util
import logging
import os
import subprocess
from collections.abc import Mapping

import torch

from logprobe.backends.hardware import Hardware
from logprobe.backends.protocol import Weights
from logprobe.backends.pytorch.batch import BLOCK_TOKENS
from logprobe.backends.pytorch.cache import Cache
from logprobe.backends.pytorch.kernels import Kernels
from logprobe.backends.pytorch.layers import Gather
from logprobe.backends.pytorch.plain import PlainKernels
from logprobe.backends.pytorch.runner import TorchRunner
from logprobe.backends.pytorch.weights import DTYPES, Adapter, TorchWeights, make_adapter
from logprobe.backends.resources import available_cores, available_memory, host_cache_budget
from logprobe.errors import ModelError
from logprobe.program.arrays import Floats
from logprobe.program.operations import Dtype, Experts, Linear, Program

log = logging.getLogger(__name__)
_KERNELS_VERSION = 2  # Raised whenever a kernel's bits change.
_HEAD_BYTES = 1 << 30  # For a tile of logits, and for sorting it.
_MOST_LEFT = 0.1  # Of a card. More would keep two servers with 0.45 each from sharing one.
_LIVE_COPIES = 3  # Of a step's widest float32 result.


def find_devices(name: str | None, count: int) -> list[str]:
    if name is None:
        usable = torch.backends.mps.is_available() and count == 1
        name = "cuda" if torch.cuda.is_available() else "mps" if usable else "cpu"
        if name == "cpu":
            log.warning(
                "PyTorch finds no GPU, so it runs on the CPU, where --backend cpu is faster"
            )
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdecimal():
        raise ModelError(f"--device must be cpu, cuda, cuda:N or mps, and is {name}")
    if kind == "mps" and (count > 1 or not torch.backends.mps.is_available()):
        raise ModelError("--device mps needs a Mac with Apple's GPU, and takes no --tp")
    if kind != "cuda":
        return [kind] * count
    first, found = int(index or 0), torch.cuda.device_count()
    if first + count > found:
        remedy = (
            "check the NVIDIA driver and CUDA_VISIBLE_DEVICES"
            if torch.version.cuda
            else "this build of PyTorch has no CUDA: install one that has"
        )
        raise ModelError(
            f"this needs {first + count} GPU{'s' * (first + count > 1)}, "
            f"and PyTorch finds {found}; {remedy}, or use --device cpu"
        )
    return [f"cuda:{first + rank}" for rank in range(count)]


def _kernels(device: torch.device) -> Kernels:
    if device.type == "cuda":
        runs = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        runs = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if not (runs and importlib.util.find_spec("triton")):
        return PlainKernels()
    from logprobe.backends.pytorch.triton_kernels import TritonKernels

    try:
        return TritonKernels(device)
    except (RuntimeError, subprocess.CalledProcessError) as error:
        raise ModelError(
            f"Triton cannot start: {error}. It needs a C compiler and Python's headers; "
            "--backend cpu needs neither"
        ) from error


def room_on_card(total: int, free: int, own: int, utilization: float) -> int:
    """The bytes that this process may still take, beside the `own` that it has.

    It stays within its share of the card. If others are there too, it leaves them room to grow.
    """
    return int(min(total * utilization - own, free - total * min(1 - utilization, _MOST_LEFT)))


def _widest_result(program: Program, ranks: int) -> int:
    products = [program.matrices[op.matrix].rows for op in program.body if isinstance(op, Linear)]
    copies = [op.chosen for op in program.body if isinstance(op, Experts)]
    return max([*products, max([ranks, *copies]) * program.hidden_size])


class TorchBackend:
    block_tokens = BLOCK_TOKENS
    shares_cache = has_w8a8 = False
    leaves_a_cpu = False  # Its steps are Python too, and need the interpreter's lock.

    def __init__(self, device: str, hardware: Hardware) -> None:
        self.device, self._hardware, threads = torch.device(device), hardware, hardware.threads
        self.threads = threads or available_cores()
        if threads and self.device.type == "cpu":
            torch.set_num_threads(threads)
        self.kernels = _kernels(self.device)
        self.exact = self.kernels.exact
        on_gpu = self.device.type == "cuda"
        self.has_tensor_cores = on_gpu and self.exact
        self.step_tokens = 8192 if on_gpu else 576
        self._card = torch.cuda.get_device_name(self.device) if on_gpu else self.device.type.upper()
        self.arithmetic = (
            f"{self._card}, {self.kernels.name}, {torch.__version__}, {_KERNELS_VERSION}"
        )
        self.gather: Gather | None = None
        self.ranks, self._widest = 1, 0

    def describe(self) -> str:
        return f"PyTorch on {self._card}, {self.kernels.name}"

    def cache_budget(self, one_context: int, step_tokens: int) -> int:
        if self.device.type != "cuda":
            return host_cache_budget(one_context)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        own, share = torch.cuda.memory_reserved(self.device), self._hardware.gpu_memory_utilization
        workspace = _HEAD_BYTES + step_tokens * self._widest * 4 * _LIVE_COPIES
        return room_on_card(total, free, own, share) - workspace

    def block_bytes(self, program: Program, dtype: Dtype) -> int:
        return Cache.block_bytes(program, DTYPES[dtype])

    def snapshot_bytes(self, program: Program) -> int:
        return Cache.snapshot_bytes(program)

    @torch.inference_mode(False)  # The caller's mode would forbid other threads to write here.
    def allocate(
        self, program: Program, dtype: Dtype, int8: bool = False, staged: bool = False
    ) -> TorchWeights:
        # The cache has taken the device's memory, so an update waits on the host.
        device = torch.device("cpu") if staged else self.device
        self._widest = max(self._widest, _widest_result(program, self.ranks))
        if device.type == "cuda":  # A model that was closed may still hold its memory.
            gc.collect()
            torch.cuda.empty_cache()
        size = TorchWeights(program, DTYPES[dtype], int8, torch.device("meta")).bytes
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
        if size > free:
            raise ModelError(
                f"the weights take {size / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free on {device}"
                + (": see --tp and --quantization" if device.type == "cuda" else "")
            )
        return TorchWeights(program, DTYPES[dtype], int8, device)

    def adapter(
        self, program: Program, pairs: Mapping[int, tuple[Floats, Floats]], dtype: Dtype
    ) -> Adapter:
        try:
            return make_adapter(pairs, DTYPES[dtype], self.device)
        except torch.OutOfMemoryError:
            raise ModelError("the adapter does not fit: lower --gpu-memory-utilization") from None

    @torch.inference_mode(False)
    def start(
        self, program: Program, weights: Weights, blocks: int, snapshots: int = 0
    ) -> TorchRunner:
        assert isinstance(weights, TorchWeights)
        try:
            cache = Cache(program, weights.dtype, blocks, snapshots, self.device)
        except RuntimeError as error:
            raise MemoryError(f"the cache does not fit: {error}") from error
        eager = self._hardware.enforce_eager
        return TorchRunner(program, weights, cache, self.kernels, self.gather, eager)

    def failure(self) -> str | None:
        return None

    def close(self) -> None:
        pass
