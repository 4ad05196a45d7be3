"""Copying many small ranges of host memory, with no Python code run for each."""

import ctypes
from collections import deque
from collections.abc import Iterator

import numpy as np

from mindformers_ckpt.layout.dtypes import Array

_MEMORY = ctypes.c_ubyte * (1 << 62)  # as much as there can be, from some address on
_LARGEST_AS_ELEMENT = 8 << 10  # NumPy copies each element twice, which a larger range does not make up for
_FEWEST_AS_ELEMENTS = 32
_BATCH_BYTES = 96 << 10  # NumPy's temporary array then stays in the cache, and needs no new pages


def copy_ranges(sources: Array, targets: Array, sizes: Array) -> None:
    """Copy `sizes` bytes from each of the addresses `sources` to the one in `targets`. No size is 0."""
    if not len(sizes):
        return
    (source, sources), (target, targets) = _spanning(sources, sizes), _spanning(targets, sizes)
    is_left = np.ones(len(sizes), bool)
    for size in np.flatnonzero(np.bincount(sizes[sizes <= _LARGEST_AS_ELEMENT]) >= _FEWEST_AS_ELEMENTS).tolist():
        is_alike = sizes == size
        _copy_alike(source, sources[is_alike], target, targets[is_alike], size)
        is_left &= ~is_alike
    parts = map(source.data.__getitem__, _slices(sources[is_left], sizes[is_left]))
    deque(map(target.data.__setitem__, _slices(targets[is_left], sizes[is_left]), parts), maxlen=0)


def _spanning(addresses: Array, sizes: Array) -> tuple[Array, Array]:
    """A view of all the memory between some ranges, most of which must not be touched, and their starts in it."""
    lowest = int(addresses.min())
    starts = addresses - lowest
    return np.frombuffer(memoryview(_MEMORY.from_address(lowest)), np.uint8, int((starts + sizes).max())), starts


def _copy_alike(source: Array, sources: Array, target: Array, targets: Array, size: int) -> None:
    """Seen as an array whose elements have this size and begin at every byte, memory can be copied by indexing."""
    source, target = (np.ndarray((len(one) - size + 1,), f"V{size}", one, 0, (1,)) for one in (source, target))
    count = _BATCH_BYTES // size
    for first in range(0, len(sources), count):
        target[targets[first : first + count]] = source[sources[first : first + count]]


def _slices(starts: Array, sizes: Array) -> Iterator[slice]:
    return map(slice, starts.tolist(), (starts + sizes).tolist())
