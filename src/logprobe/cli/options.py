"""Arguments and flags that several commands take."""

from typing import Annotated

from typer import Argument, Option

Model = Annotated[
    str, Argument(help="A hub name or a folder, with any settings: MODEL,quantization=int8")
]
Dtype = Annotated[str, Option(help="auto, bfloat16 or float32.")]
Threads = Annotated[int | None, Option(help="[default: the cores available]", min=1, max=1024)]
