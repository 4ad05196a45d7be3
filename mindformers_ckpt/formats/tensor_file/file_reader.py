"""Ranged, verified reads from one safetensors file, straight into their destinations where possible."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import mul

import numpy as np
from msgspec import Struct

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import Header
from mindformers_ckpt.formats.tensor_file.read_job import ReadJob, Task
from mindformers_ckpt.formats.tensor_file.small_pieces import SmallPieces
from mindformers_ckpt.layout.box import span, strides
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.layout.reads import ReadItem, SmallReads
from mindformers_ckpt.store.interface import Buffer, RangeReader, reading
from mindformers_ckpt.store.location import Location

_MOST_IN_A_BATCH = 1024
_SCRATCH_ALIGNMENT = 64  # so that NumPy finds the values aligned
_HEX_PER_SUM = 2 * checksums.SUM_BYTES
_NOWHERE = np.empty(0, np.uint8)

# Is shown a tensor's name, a place in the file and the bytes just read from there, and raises if they are damaged.
OwnCheck = Callable[[str, int, Buffer], None]


class _Stored(Struct, gc=False):
    name: str
    start: int  # in the file
    nbytes: int
    block: int
    sums: str | None


class _Extent(Struct, gc=False):
    """Whole blocks of one tensor, and the memory that they go to, if any."""

    start: int  # in the file
    end: int
    tensor: _Stored
    out: Array = _NOWHERE


class FileReader:
    def __init__(self, path: Location, header: Header, job: ReadJob, own_check: OwnCheck | None = None) -> None:
        self._path, self._header, self._job, self._own_check = path, header, job, own_check
        self._task_bytes = path.store.limits.read_bytes
        with reading():
            self._file = path.open()

    def close(self) -> None:
        self._file.close()

    def tasks(self, items: Sequence[ReadItem]) -> Iterator[Task]:
        """Independent reads of a few megabytes each. Small neighbours share one request."""
        entries = self._header.entries
        if missing := [item.name for item in items if item.name not in entries]:
            raise DamagedCheckpointError(
                f"{self._path} should hold {missing[0]!r}, but does not", file=self._path, tensor=missing[0]
            )
        in_order = sorted(items, key=lambda item: entries[item.name].data_offsets[0])
        for part in _batched(chain.from_iterable(map(self._parts, in_order)), self._task_bytes):
            yield partial(self._fill, self._file_for(part), part) if isinstance(part, list) else part

    def small_tasks(self, reads: SmallReads, rows: list[int]) -> Iterator[Task]:
        return SmallPieces(reads, rows, self._header).tasks(self._file, self._job, self._task_bytes)

    def check(self, names: Iterable[str]) -> None:
        tensors = map(self._stored, names)
        for batch in _batched(
            (e for t in tensors for e in _extents(t, 0, t.nbytes, self._task_bytes)), self._task_bytes
        ):
            assert isinstance(batch, list)
            with self._fetched(self._file_for(batch), batch):
                pass

    def _file_for(self, extents: list[_Extent], *, shared: bool = False) -> RangeReader:
        with reading():
            file, waits = self._file.for_range(extents[0].start, extents[-1].end, shared=shared or self._job.shared)
        self._job.needs_disk |= waits
        return file

    def _locate(self, item: ReadItem) -> _Stored:
        entry = self._header.entries[item.name]
        if entry.shape != item.piece_shape or entry.dtype != DTYPES[item.dtype].safetensors:
            raise DamagedCheckpointError(
                f"{item.name!r} in {self._path} is {self._header.dtype(item.name)} {entry.shape}, "
                f"but the checkpoint's index expects {item.dtype} {item.piece_shape}",
                file=self._path,
                tensor=item.name,
            )
        return self._stored(item.name)

    def _stored(self, name: str) -> _Stored:
        start, end = self._header.entries[name].data_offsets
        sums = self._header.sums.get(name)
        block = 1 if sums is None else checksums.block_bytes(end - start, len(sums) // _HEX_PER_SUM)
        if block > checksums.MAX_BLOCK_BYTES:
            raise DamagedCheckpointError(
                f"{name!r} in {self._path} has too few checksums", file=self._path, tensor=name
            )
        return _Stored(name, self._header.data_start + start, end - start, block, sums)

    def _parts(self, item: ReadItem) -> Iterable[_Extent | Task]:
        tensor, dtype, out = self._locate(item), DTYPES[item.dtype].numpy, item.out
        is_plain = out.dtype == dtype and out.flags.c_contiguous
        if is_plain and out.nbytes == tensor.nbytes <= self._task_bytes:
            return (_Extent(tensor.start, tensor.start + tensor.nbytes, tensor, as_bytes(out)),)
        first, shape = item.window or (0, item.piece_shape)
        steps = strides(shape)
        is_one_run = span(item.region.shape, steps) == out.size
        if is_plain and is_one_run:
            start = first + sum(map(mul, item.region.offset, steps))
            return self._contiguous_parts(tensor, start * dtype.itemsize, out)
        byte_steps = tuple(step * dtype.itemsize for step in steps)
        # Slabs share their edge blocks, so make them much larger than a block.
        slabs = item.region.slabs(max(self._task_bytes, 8 * tensor.block) // dtype.itemsize, shape)
        return (
            self._copying_task(
                tensor,
                first * dtype.itemsize + sum(map(mul, slab.offset, byte_steps)),
                dtype,
                byte_steps,
                out[slab.relative_to(item.region).slices],
                shared=not is_one_run,  # with whoever wants the other columns
            )
            for slab in slabs
        )

    def _contiguous_parts(self, tensor: _Stored, start: int, out: Array) -> Iterator[_Extent | Task]:
        out, block = as_bytes(out), tensor.block
        end = start + len(out)
        first = min(end, -(-start // block) * block)
        last = max(first, end if end == tensor.nbytes else end // block * block)
        for low, high in ((start, first), (last, end)):
            if low < high:
                yield self._copying_task(tensor, low, out.dtype, (1,), out[low - start : high - start], shared=True)
        origin = tensor.start + start
        for extent in _extents(tensor, first, last, self._task_bytes):
            extent.out = out[extent.start - origin : extent.end - origin]
            yield extent

    def _copying_task(
        self,
        tensor: _Stored,
        start: int,
        dtype: "np.dtype[np.generic]",
        byte_steps: tuple[int, ...],
        out: Array,
        *,
        shared: bool,
    ) -> Task:
        """For values that are not whole blocks, or whose destination has other strides or another dtype."""
        end = start + span(out.shape, byte_steps) - 1 + dtype.itemsize
        first, last = start - start % tensor.block, min(end + -end % tensor.block, tensor.nbytes)
        blocks = [_Extent(tensor.start + first, tensor.start + last, tensor)]
        file = self._file_for(blocks, shared=shared)

        def read_and_copy() -> int:
            with self._fetched(file, blocks) as data:
                copy_values(tensor.name, out, np.ndarray(out.shape, dtype, data, start - first, byte_steps))
            return last - first

        return read_and_copy

    def _fill(self, file: RangeReader, extents: list[_Extent]) -> int:
        start, outs = extents[0].start, [extent.out for extent in extents]
        is_private = file.alignment > 1 and len(outs) == 1 and self._job.is_only_destination(outs[0])
        self._read(file, outs, start, extents, is_private=is_private)
        self._verify(extents, outs)
        return extents[-1].end - start

    @contextmanager
    def _fetched(self, file: RangeReader, extents: list[_Extent]) -> Iterator[memoryview]:
        """Their verified bytes, in scratch memory."""
        start, end = extents[0].start, extents[-1].end
        origin = start - start % max(file.alignment, _SCRATCH_ALIGNMENT)
        with self._job.scratch.borrowed(end + -end % file.alignment - origin) as scratch:
            view = scratch.data
            self._read(file, [view], origin, extents)
            self._verify(extents, [view[extent.start - origin : extent.end - origin] for extent in extents])
            yield view[start - origin : end - origin]

    def _read(
        self,
        file: RangeReader,
        buffers: Sequence[Buffer],
        offset: int,
        extents: list[_Extent],
        *,
        is_private: bool = False,
    ) -> None:
        with reading(extents[0].tensor.name):
            reached = offset + file.read_into(buffers, offset, is_private=is_private)
        if reached < extents[-1].end:
            name = next(extent.tensor.name for extent in extents if reached < extent.end)
            raise DamagedCheckpointError(
                f"{self._path} is truncated: it ends within {name!r}", file=self._path, tensor=name
            )

    def _verify(self, extents: list[_Extent], contents: Sequence[Buffer]) -> None:
        for extent, data in zip(extents, contents, strict=True):
            tensor = extent.tensor
            if self._own_check:
                self._own_check(tensor.name, extent.start, data)
            if tensor.sums is not None and not tensor.sums.startswith(
                checksums.block_sums(data, tensor.block).hex(),
                (extent.start - tensor.start) // tensor.block * _HEX_PER_SUM,
            ):
                raise DamagedCheckpointError(
                    f"{tensor.name!r} in {self._path} is damaged: its checksum does not match",
                    file=self._path,
                    tensor=tensor.name,
                )


def _extents(tensor: _Stored, first: int, last: int, task_bytes: int) -> Iterator[_Extent]:
    step = max(1, task_bytes // tensor.block) * tensor.block
    for low in range(first, last, step):
        yield _Extent(tensor.start + low, tensor.start + min(low + step, last), tensor)


def _batched(parts: Iterable[_Extent | Task], task_bytes: int) -> Iterator[list[_Extent] | Task]:
    """Gather small extents that follow each other in the file. Tasks pass through."""
    batch: list[_Extent] = []
    for part in parts:
        if not isinstance(part, _Extent):
            yield part
            continue
        if part.end - part.start >= task_bytes // 6:
            yield [part]
            continue
        if batch and (
            part.start != batch[-1].end or part.end - batch[0].start > task_bytes or len(batch) == _MOST_IN_A_BATCH
        ):
            yield batch
            batch = []
        batch.append(part)
    if batch:
        yield batch
