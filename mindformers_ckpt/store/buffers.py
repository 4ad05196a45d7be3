"""Memory that direct I/O can use, and batches of arrays that share it."""

import mmap
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import LifoQueue
from typing import TypeVar

import numpy as np

from mindformers_ckpt.cores import cores_per_rank
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.dtypes import DTYPES, Array, count_bytes

# Of memory, offsets and lengths in direct I/O, and of a file's data. It is the disk's block, not the page size.
ALIGNMENT = 4096
BUFFER_BYTES = 4 << 20  # a few stay in the processor's cache between a copy, its hash and its transfer
_HUGE_PAGES_FROM = 4 << 20
_MOST_LARGE_BUFFERS = 4  # each is up to 20 MB for the files that we write
_ARRAY_ALIGNMENT = 64
_MOST_IN_A_BATCH = 4096

_T = TypeVar("_T")

# Faulting fresh buffers in can take longer than passing a gigabyte through them.
spare_buffers: deque[Array] = deque(maxlen=max(8, cores_per_rank()))
os.register_at_fork(after_in_child=spare_buffers.clear)  # a child does not inherit their memory


def align_up(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def aligned_buffer(nbytes: int) -> Array:
    """Page-aligned bytes that data loader workers do not inherit, so a fork costs no second copy."""
    memory = mmap.mmap(-1, align_up(max(nbytes, 1)), flags=mmap.MAP_PRIVATE)
    for advice in [mmap.MADV_DONTFORK] + [mmap.MADV_HUGEPAGE] * (nbytes >= _HUGE_PAGES_FROM):
        with suppress(OSError):
            memory.madvise(advice)
    return np.frombuffer(memory, np.uint8)[:nbytes]


def take_buffer() -> Array:
    """Of `BUFFER_BYTES`. Add it to `spare_buffers` afterwards."""
    try:
        return spare_buffers.pop()
    except IndexError:
        return aligned_buffer(BUFFER_BYTES)


def room_for(dtype: str, shape: Shape) -> int:
    """The bytes that an array takes among those of `arrays_in`."""
    return -(-count_bytes(dtype, shape) // _ARRAY_ALIGNMENT) * _ARRAY_ALIGNMENT


def arrays_in(buffer: Array, kinds: Iterable[tuple[str, Shape]]) -> list[Array]:
    """Lay arrays of these dtypes and shapes one after the other."""
    arrays: list[Array] = []
    used = 0
    for dtype, shape in kinds:
        arrays.append(np.ndarray(shape, DTYPES[dtype].numpy, buffer, used))
        used += (nbytes := arrays[-1].nbytes) + -nbytes % _ARRAY_ALIGNMENT
    return arrays


def in_batches(sized: Iterable[tuple[_T, int]], limit: int) -> Iterator[list[_T]]:
    """An item above the limit is a batch of its own."""
    batch: list[_T] = []
    used = 0
    for item, nbytes in sized:
        if batch and (used + nbytes > limit or len(batch) == _MOST_IN_A_BATCH):
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += nbytes
    if batch:
        yield batch


class ReadBuffers:
    """Lends buffers to the threads of one read. Those above the usual size last only as long as it does."""

    def __init__(self) -> None:
        self._large: LifoQueue[Array] = LifoQueue()  # each grows when it is first needed
        for _ in range(_MOST_LARGE_BUFFERS):
            self._large.put(np.empty(0, np.uint8))

    @contextmanager
    def borrowed(self, nbytes: int) -> Iterator[Array]:
        if nbytes <= BUFFER_BYTES:
            yield (buffer := take_buffer())[:nbytes]
            spare_buffers.append(buffer)
            return
        buffer = self._large.get()
        try:
            if len(buffer) < nbytes:
                buffer = aligned_buffer(nbytes + -nbytes % BUFFER_BYTES)
            yield buffer[:nbytes]
        finally:
            self._large.put(buffer)
