"""Picks a back end, and says what is missing if the one asked for cannot run."""

import importlib.util
from pathlib import Path

from logprobe.backends.hardware import Hardware
from logprobe.backends.protocol import Backend
from logprobe.errors import ModelError

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # The second is that of Windows' subsystem.


def _finds_gpu() -> bool:
    """Whether PyTorch finds a GPU.

    Importing PyTorch takes seconds, so it waits for a sign of a driver.
    """
    if not (
        any(Path(file).exists() for file in _DRIVER_FILES) and importlib.util.find_spec("torch")
    ):
        return False
    return bool(importlib.import_module("torch").cuda.is_available())


def default_device() -> str:
    """Where a model runs if nothing else is asked for."""
    return "cuda:0" if _finds_gpu() else "cpu"


def open_backend(hardware: Hardware) -> Backend:
    name, device = hardware.backend, hardware.device
    if name not in ("auto", "cpu", "pytorch"):
        raise ModelError(f"the back end must be auto, cpu or pytorch, and is {name}")
    if hardware.tensor_parallel_size < 1 or not 0 < hardware.gpu_memory_utilization <= 1:
        raise ModelError("--tp must be at least 1, and --gpu-memory-utilization in (0, 1]")
    if name == "auto":
        name = "pytorch" if (device != "cpu" if device else _finds_gpu()) else "cpu"
    if name == "cpu":
        if hardware.tensor_parallel_size > 1 or device not in (None, "cpu"):
            flag = "--tp" if hardware.tensor_parallel_size > 1 else f"--device {device}"
            raise ModelError(f"{flag} is not for the native CPU back end: add --backend pytorch")
        from logprobe.backends.cpu import CpuBackend

        return CpuBackend(hardware.threads)
    if importlib.util.find_spec("torch") is None:
        raise ModelError(
            "the pytorch back end needs PyTorch: install logprobe's [torch] extra, "
            "or use --backend cpu"
        )
    from logprobe.backends.pytorch.backend import TorchBackend, find_devices
    from logprobe.backends.pytorch.parallel import ParallelBackend

    devices = find_devices(device, hardware.tensor_parallel_size)
    return ParallelBackend(devices, hardware) if devices[1:] else TorchBackend(devices[0], hardware)
