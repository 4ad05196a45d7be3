"""Direct access to the memory of MindSpore tensors on the CPU."""

import ctypes
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np

from mindformers_ckpt.layout.box import span
from mindformers_ckpt.layout.dtypes import DTYPES, Array

NUMPY_DTYPES = {getattr(ms, name.replace("bool", "bool_")): dtype.numpy for name, dtype in DTYPES.items()}


def memory_of(tensor: Any) -> Array:
    """A writable view, valid while the tensor keeps its storage. Waits for operators that are queued.

    `asnumpy` will not do: it copies views without a word, and refuses float8.
    """
    address, dtype, nbytes = tensor.data_ptr(), NUMPY_DTYPES[tensor.dtype], tensor.nbytes
    if not nbytes:
        return np.empty(tensor.shape, dtype)
    steps = None
    if not tensor.is_contiguous():
        steps = tuple(step * dtype.itemsize for step in tensor.stride())
        nbytes = span(tensor.shape, steps) - 1 + dtype.itemsize
    memory: Any = (ctypes.c_char * nbytes).from_address(address)
    return np.ndarray(tensor.shape, dtype, memory, 0, steps)


def is_view(tensor: Any) -> bool:
    return bool(not tensor.is_contiguous() or tensor.untyped_storage().nbytes() > tensor.nbytes)


@cache
def is_addressable() -> bool:
    """Whether what is written to a CPU tensor's address really reaches MindSpore, as found by trying."""
    tensor = ms.Tensor(np.zeros(4, np.float32))
    if tensor.device != "CPU" or not tensor.data_ptr():
        return False
    memory_of(tensor)[:] = 1
    return bool(tensor.asnumpy().all())
