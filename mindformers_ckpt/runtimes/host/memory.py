"""Direct access to host memory by its address, whichever framework owns it."""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.threads import run_all

# The whole address space as one buffer, since making a buffer for each tensor costs more than copying a small one.
_LOWEST_ADDRESS = 64  # ctypes takes no buffer at address 0
_MEMORY = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(_LOWEST_ADDRESS)).cast("B")

LARGE_BYTES = 1 << 20
_PART_BYTES = 16 << 20


def array_at(address: int, shape: Sequence[int], dtype: np.dtype[Any], steps: Sequence[int] | None = None) -> Array:
    """A writable view, valid while the memory's owner keeps it. `steps` are in elements."""
    strides = None if steps is None else tuple(step * dtype.itemsize for step in steps)
    return np.ndarray(shape, dtype, _MEMORY, address - _LOWEST_ADDRESS, strides)


def copy_contiguous(address: int, buffer: Array) -> None:
    start = address - _LOWEST_ADDRESS
    buffer.data[:] = _MEMORY[start : start + len(buffer)]


def copy_large(copies: Sequence[tuple[int, Array]]) -> None:
    """Copy from contiguous tensors on several threads, because one core cannot saturate the memory.

    However the call ends, even by an interrupt, none of the threads reads a tensor afterwards.
    """
    parts = (
        (buffer[start : start + _PART_BYTES], address + start)
        for address, buffer in copies
        for start in range(0, len(buffer), _PART_BYTES)
    )
    tasks = (partial(np.copyto, part, array_at(address, part.shape, part.dtype)) for part, address in parts)
    if sum(len(buffer) for _, buffer in copies) > _PART_BYTES:
        run_all(tasks)
    else:  # waking a helper would take longer
        for task in tasks:
            task()
