"""Direct access to host memory by its address, whichever framework owns it."""

import ctypes
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mindformers_ckpt.layout.dtypes import Array

# The whole address space as one buffer, since making a buffer for each tensor costs more than copying a small one.
_LOWEST_ADDRESS = 64  # ctypes takes no buffer at address 0
_MEMORY = memoryview((ctypes.c_ubyte * (1 << 62)).from_address(_LOWEST_ADDRESS)).cast("B")

LARGE_BYTES = 1 << 20
_PART_BYTES = 16 << 20
_COPY_THREADS = min(4, len(os.sched_getaffinity(0)))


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
    parts = [
        (buffer[start : start + _PART_BYTES], address + start - _LOWEST_ADDRESS)
        for address, buffer in copies
        for start in range(0, len(buffer), _PART_BYTES)
    ]
    at_work: set[int] = set()
    errors: list[Exception] = []

    def copy_parts() -> None:
        with suppress(IndexError):
            while True:
                part, offset = parts.pop()
                np.copyto(part, np.ndarray(part.shape, np.uint8, _MEMORY, offset))

    def help_out() -> None:
        at_work.add(threading.get_ident())
        try:
            copy_parts()
        except Exception as error:
            errors.append(error)
        finally:
            at_work.remove(threading.get_ident())

    helpers = [threading.Thread(target=help_out, name="mfckpt-copy") for _ in parts[1:_COPY_THREADS]]
    try:
        for helper in helpers:
            helper.start()
        copy_parts()
        for helper in helpers:
            helper.join()
    except BaseException:
        # An interrupted `start` or `join` leaves it unclear which threads can be joined.
        parts.clear()
        while at_work:
            with suppress(KeyboardInterrupt):
                time.sleep(0.001)
        raise
    if errors:
        raise errors[0]
