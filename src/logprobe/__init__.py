"""logprobe: exact log-probabilities, served fast. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from logprobe.integrations.trainer import Sample, Scored, TrainerClient

__all__ = ["Sample", "Scored", "TrainerClient"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'logprobe' has no attribute {name!r}")
    return getattr(importlib.import_module("logprobe.integrations.trainer"), name)
