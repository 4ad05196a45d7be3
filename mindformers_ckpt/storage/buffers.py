"""Memory that direct I/O can use."""

import mmap
import os
from collections import deque
from contextlib import suppress
from weakref import WeakSet

import numpy as np

from mindformers_ckpt.layout.dtypes import Array

ALIGNMENT = 4096  # of memory, offsets and lengths in direct I/O
_HUGE_PAGES_FROM = 4 << 20


def align_up(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def aligned_buffer(nbytes: int) -> Array:
    """Page-aligned bytes that data loader workers do not inherit, so a fork costs no second copy."""
    memory = mmap.mmap(-1, align_up(max(nbytes, 1)), flags=mmap.MAP_PRIVATE)
    for advice in [mmap.MADV_DONTFORK] + [mmap.MADV_HUGEPAGE] * (nbytes >= _HUGE_PAGES_FROM):
        with suppress(OSError):
            memory.madvise(advice)
    return np.frombuffer(memory, np.uint8)[:nbytes]


class BufferPool:
    """Faulting fresh buffers in can take longer than passing a gigabyte through them."""

    def __init__(self, usual_bytes: int, most_kept: int) -> None:
        self._usual_bytes = usual_bytes
        self._spare: deque[Array] = deque(maxlen=most_kept)
        _pools.add(self)

    def take(self, nbytes: int = 0) -> Array:
        """Aligned, and at least as large as asked and as usual."""
        with suppress(IndexError):
            if len(buffer := self._spare.pop()) >= nbytes:
                return buffer
        return aligned_buffer(max(nbytes, self._usual_bytes))

    def give_back(self, *buffers: Array) -> None:
        self._spare.extend(buffers)

    def clear(self) -> None:
        self._spare.clear()


def _clear_pools() -> None:
    for pool in _pools:
        pool.clear()


_pools: WeakSet[BufferPool] = WeakSet()
os.register_at_fork(after_in_child=_clear_pools)  # a child does not inherit their memory
