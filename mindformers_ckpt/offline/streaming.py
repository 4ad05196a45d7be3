"""Passing over a checkpoint of any size through a few reused buffers, reading ahead of the consumer."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from typing import NamedTuple, TypeVar

import numpy as np

from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.dtypes import DTYPES, ITEMSIZE, Array, count_bytes
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.planning.reads import Request, to_plain
from mindformers_ckpt.storage.filesystem import aligned_buffer
from mindformers_ckpt.storage.source import Source

BATCH_BYTES = 32 << 20
_MAX_BATCH_ITEMS = 4096
_ALIGNMENT = 64

OnProgress = Callable[[int, int], None]  # bytes done, and bytes in all
_T = TypeVar("_T")
_R = TypeVar("_R")


class Meter:
    def __init__(self, progress: OnProgress | None, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0
        self.add(0)

    def add(self, nbytes: int) -> None:
        self.reach(self._done + nbytes)

    def reach(self, done: int) -> None:
        self._done = done
        if self._progress:
            self._progress(self._done, self._total)


class Origin(NamedTuple):
    """One tensor of a source, with its rows in the order of `packing`."""

    source: Source
    name: str
    rank: int | None = None  # whose copy, where copies differ
    packing: Packing | None = None
    cast_to: str | None = None

    @property
    def dtype(self) -> str:
        return self.cast_to or self.source.tensors[self.name].dtype

    def requests(self, box: Box, out: Array) -> Iterable[Request]:
        request = Request(self.name, box, out, self.rank)
        if self.packing == self.source.tensors[self.name].packing:
            return (request,)
        plain = to_plain(request, self.packing) if self.packing else (request,)
        return [part for rows in plain for part in self.source.as_stored(rows)]


_Wanted = tuple[_T, Box, Sequence[Origin]]


def stream(wanted: Iterable[_Wanted[_T]]) -> Iterator[tuple[_T, list[Array]]]:
    """Each box, slab by slab in row-major order, from each of its origins. Arrays last until the next are asked for."""

    def read(batch: list[_Wanted[_T]], buffer: Array) -> list[tuple[_T, list[Array]]]:
        arrays = carve(buffer, ((origin.dtype, box.shape) for _, box, origins in batch for origin in origins))
        filled = [(key, [next(arrays) for _ in origins]) for key, _, origins in batch]
        requests: dict[Source, list[Request]] = defaultdict(list)
        for (_, box, origins), (_, outs) in zip(batch, filled, strict=True):
            for origin, out in zip(origins, outs, strict=True):
                requests[origin.source] += origin.requests(box, out)
        for source, own in requests.items():
            source.fill(own)
        return filled

    slabs = (
        ((key, slab, origins), sum(room_for(origin.dtype, slab.shape) for origin in origins))
        for key, box, origins in wanted
        for slab in slabs_of(box, [origin.dtype for origin in origins])
    )
    for filled in read_ahead(in_batches(slabs), read, threads=1):
        yield from filled


def slabs_of(box: Box, dtypes: Sequence[str]) -> Iterable[Box]:
    """Parts that fit a batch, once in each dtype."""
    return box.slabs(BATCH_BYTES // len(dtypes) // max(ITEMSIZE[dtype] for dtype in dtypes)) if box.size else ()


def room_for(dtype: str, shape: Shape) -> int:
    return -(-count_bytes(dtype, shape) // _ALIGNMENT) * _ALIGNMENT


def carve(buffer: Array, kinds: Iterable[tuple[str, Shape]]) -> Iterator[Array]:
    used = 0
    for dtype, shape in kinds:
        yield np.ndarray(shape, DTYPES[dtype].numpy, buffer, used)
        used += room_for(dtype, shape)


def in_batches(sized: Iterable[tuple[_T, int]]) -> Iterator[list[_T]]:
    batch: list[_T] = []
    used = 0
    for item, nbytes in sized:
        if batch and (used + nbytes > BATCH_BYTES or len(batch) == _MAX_BATCH_ITEMS):
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += nbytes
    if batch:
        yield batch


def read_ahead(batches: Iterable[_T], read: Callable[[_T, Array], _R], threads: int) -> Iterator[_R]:
    """Results in order. Each call gets a buffer that is its own until its result has been consumed."""
    buffers = [aligned_buffer(BATCH_BYTES) for _ in range(threads + 1)]
    running: deque[Future[_R]] = deque()
    with ThreadPoolExecutor(threads, "mfckpt-ahead") as pool:
        for batch, buffer in zip(batches, cycle(buffers)):
            running.append(pool.submit(read, batch, buffer))
            if len(running) == len(buffers):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
