"""With no GPU, Triton's interpreter runs the kernels. It must be chosen before Triton loads."""

import importlib.util
import os
from dataclasses import replace

import torch

GPUS = torch.cuda.device_count()
if not GPUS and importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import interpreter_builder as builder

    from support.bounds import check_bounds

    check_bounds()
    # It works out every integer twice, for a check that it then skips.
    builder.options = replace(builder.options, sanitize_overflow=False)
