"""Direct access to the memory of MindSpore tensors on the CPU."""

import ctypes
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np

from mindformers_ckpt.layout.dtypes import DTYPES, Array

NUMPY_DTYPES = {getattr(ms, name.replace("bool", "bool_")): dtype.numpy for name, dtype in DTYPES.items()}


# The whole address space as one buffer, since making a buffer for each tensor costs more than copying a small one.
_LOWEST_ADDRESS = 4096
_MEMORY = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(_LOWEST_ADDRESS)).cast("B")

LARGE_BYTES = 1 << 20
_PART_BYTES = 16 << 20
_COPY_THREADS = min(4, len(os.sched_getaffinity(0)))


def address_of(tensor: Any) -> int:
    """0 unless the tensor has storage on the CPU. Waits for operators that are queued."""
    return tensor.data_ptr() if tensor.device == "CPU" else 0


def memory_of(tensor: Any, address: int) -> Array:
    """A writable view, valid while the tensor keeps its storage.

    `asnumpy` will not do: it copies views without a word, and refuses float8.
    """
    dtype = NUMPY_DTYPES[tensor.dtype]
    steps = None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride())
    return np.ndarray(tensor.shape, dtype, _MEMORY, address - _LOWEST_ADDRESS, steps)


def copy_contiguous(address: int, buffer: Array) -> None:
    start = address - _LOWEST_ADDRESS
    buffer.data[:] = _MEMORY[start : start + len(buffer)]


def copy_large(copies: Sequence[tuple[int, Array]]) -> None:
    """From contiguous tensors, on several threads, because one core cannot saturate the memory."""
    parts = [
        (buffer[start : start + _PART_BYTES], address + start - _LOWEST_ADDRESS)
        for address, buffer in copies
        for start in range(0, len(buffer), _PART_BYTES)
    ]

    def work() -> None:
        with suppress(IndexError):
            while True:
                part, offset = parts.pop()
                np.copyto(part, np.ndarray(part.shape, np.uint8, _MEMORY, offset))

    if parts:
        with ThreadPoolExecutor(_COPY_THREADS, "mfckpt-copy") as threads:
            for copying in [threads.submit(work) for _ in range(_COPY_THREADS)]:
                copying.result()


def is_view(tensor: Any) -> bool:
    return bool(not tensor.is_contiguous() or tensor.untyped_storage().nbytes() > tensor.nbytes)


@cache
def is_addressable() -> bool:
    """Whether what is written to a CPU tensor's address really reaches MindSpore, as found by trying."""
    tensor = ms.Tensor(np.zeros(4, np.float32))
    if not (address := address_of(tensor)):
        return False
    memory_of(tensor, address)[:] = 1
    return bool(tensor.asnumpy().all())
