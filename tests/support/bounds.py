"""Makes Triton's interpreter fail a kernel that reads or writes outside its arguments' memory.

On a card, such an access gives a wrong value or ends the process.
"""

import threading

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder


def check_bounds():
    launch = threading.local()
    prepare = GridExecutor._init_args_hst
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def begin(executor, *given):
        arguments, keywords = prepare(executor, *given)
        tensors = filter(torch.is_tensor, (*arguments, *keywords.values()))
        storages = (tensor.untyped_storage() for tensor in tensors)
        launch.memory = [range(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        return arguments, keywords

    def checked(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if used.size:
            first, last = int(used.min()), int(used.max())
            assert any(first in own and last in own for own in launch.memory), "out of bounds"
        return pointers

    GridExecutor._init_args_hst = begin
    InterpreterBuilder.create_masked_load = lambda builder, pointers, mask, *more: load(
        builder, checked(pointers, mask), mask, *more
    )
    InterpreterBuilder.create_masked_store = lambda builder, pointers, value, mask, *more: store(
        builder, checked(pointers, mask), value, mask, *more
    )
