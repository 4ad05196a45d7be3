"""Passing over a checkpoint of any size through a few reused buffers, reading ahead of the consumer."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import cycle
from typing import NamedTuple, TypeVar

from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import ITEMSIZE, Array
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.reads import Request, to_plain
from mindformers_ckpt.store.buffers import aligned_buffer, arrays_in, in_batches, room_for
from mindformers_ckpt.threads import run_ahead

BATCH_BYTES = 16 << 20

OnProgress = Callable[[int, int], None]  # bytes done, and bytes in all
_T = TypeVar("_T")


class Meter:
    def __init__(self, progress: OnProgress | None, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0
        self.add(0)

    def add(self, nbytes: int) -> None:
        self.reach(self._done + nbytes)

    def values(self, slabs: Iterable[tuple[object, list[Array]]]) -> Iterator[Array]:
        """The arrays of a `stream` from one origin, each of which counts once it has been used."""
        for _, (array,) in slabs:
            yield array
            self.add(array.nbytes)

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
    zero_padding: bool = False  # for a box that reaches into other padding than the source has

    @property
    def dtype(self) -> str:
        return self.cast_to or self.source.tensors[self.name].dtype

    def requests(self, box: Box, out: Array) -> Iterable[Request]:
        request = Request(self.name, box, out, self.rank)
        if self.zero_padding:
            out[...] = 0
        elif self.packing == self.source.tensors[self.name].packing:
            return (request,)
        plain = to_plain(request, self.packing) if self.packing else (request,)
        return [part for rows in plain for part in self.source.as_stored(rows)]


_Wanted = tuple[_T, Box, Sequence[Origin]]


def stream(wanted: Iterable[_Wanted[_T]], readers: int = 1) -> Generator[tuple[_T, list[Array]], None, None]:
    """Each box, slab by slab in row-major order, from each of its origins. Arrays last until the next are asked for.

    `readers` batches are read at once.
    """
    slabs = (
        ((key, slab, origins), sum(room_for(origin.dtype, slab.shape) for origin in origins))
        for key, box, origins in wanted
        if box.size
        for slab in box.slabs(BATCH_BYTES // len(origins) // max(ITEMSIZE[origin.dtype] for origin in origins))
    )
    buffers = cycle([aligned_buffer(BATCH_BYTES) for _ in range(readers + 1)])
    reads = (partial(_read, batch, next(buffers)) for batch in in_batches(slabs, BATCH_BYTES))
    with closing(run_ahead(reads, threads=readers, ahead=readers)) as batches:
        for filled in batches:
            yield from filled


def _read(batch: list[_Wanted[_T]], buffer: Array) -> list[tuple[_T, list[Array]]]:
    arrays = iter(arrays_in(buffer, ((origin.dtype, box.shape) for _, box, origins in batch for origin in origins)))
    filled = [(key, [next(arrays) for _ in origins]) for key, _, origins in batch]
    requests: dict[Source, list[Request]] = defaultdict(list)
    for (_, box, origins), (_, outs) in zip(batch, filled, strict=True):
        for origin, out in zip(origins, outs, strict=True):
            requests[origin.source] += origin.requests(box, out)
    for source, own in requests.items():
        source.fill(own)
    return filled
