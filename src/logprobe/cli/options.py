"""Arguments and flags that several commands take."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal

from typer import Argument, Option

from logprobe.backends.hardware import Hardware

Model = Annotated[
    str, Argument(help="A hub name, folder or GGUF file, with any settings: MODEL,dtype=float32")
]
ModelOrUrl = Annotated[
    str,
    Argument(
        help="A hub name, folder or GGUF file, with any settings: MODEL,dtype=float32. Or the URL "
        "of a server, with any model's name: URL,name=policy"
    ),
]
Dtype = Annotated[str, Option(help="auto, bfloat16 or float32. half is computed in float32.")]
CacheTokens = Annotated[
    str | None, Option(help="The cache's size. [default: by the memory that is free]")
]
Threads = Annotated[
    int | None, Option(help="[default: the physical cores available]", min=1, max=1024)
]
Backend = Annotated[
    Literal["auto", "cpu", "pytorch", "turbomind"],
    Option(
        help="[default: pytorch if it finds an NVIDIA GPU, else cpu]",
        show_default=False,
        metavar="cpu|pytorch",
    ),
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps.")]
Ranks = Annotated[
    int,
    Option(
        "--tensor-parallel-size",
        "--tp",
        "-tp",
        "--tp-size",
        help="Devices to divide a model over.",
        min=1,
        max=64,
    ),
]
Utilization = Annotated[
    float,
    Option(
        help="The share of a GPU's memory to use. The cache gets what the weights leave.",
        min=0,
        max=1,
    ),
]
Eager = Annotated[
    bool,
    Option("--enforce-eager", help="On a GPU, launch kernels one by one, with no CUDA graphs."),
]


def hardware(flags: Mapping[str, Any]) -> Hardware:
    """Reads the hardware flags. LMDeploy's `turbomind` leaves the choice to logprobe."""
    chosen = {each.name: flags.get(each.name, each.default) for each in fields(Hardware)}
    chosen["backend"] = chosen["backend"].replace("turbomind", "auto")
    return Hardware(**chosen)
