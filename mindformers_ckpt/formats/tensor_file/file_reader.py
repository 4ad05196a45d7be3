"""Ranged, verified reads from one safetensors file, straight into their destinations where possible."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import mul
from pathlib import Path

import numpy as np
from msgspec import Struct

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import Header
from mindformers_ckpt.formats.tensor_file.read_job import ReadJob, Task
from mindformers_ckpt.layout.box import span, strides
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.layout.reads import ReadItem
from mindformers_ckpt.store.buffers import ALIGNMENT, align_up
from mindformers_ckpt.store.filesystem import MAX_BUFFERS_PER_READ, Buffer, File, FileSystem, read_failure, reading
from mindformers_ckpt.store.retrying import retried

_TASK_BYTES = 3 << 20  # with the blocks at its edges, it fits a buffer of the usual size
_SMALLEST_DIRECT = 512 << 10  # smaller reads need the kernel's read-ahead
_HEX_PER_SUM = 2 * checksums.SUM_BYTES
_NOWHERE = np.empty(0, np.uint8)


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
    """Bytes that are not in the page cache bypass it, which is twice as fast, unless others want them too."""

    def __init__(self, fs: FileSystem, path: Path, header: Header, job: ReadJob) -> None:
        self._fs, self._path, self._header, self._job = fs, path, header, job
        self._direct: File | None = None
        with reading(path):
            self._cached = retried(fs.open, path)

    def close(self) -> None:
        self._cached.close()
        if self._direct:
            self._direct.close()

    def tasks(self, items: Sequence[ReadItem]) -> Iterator[Task]:
        """Independent reads of a few megabytes each. Small neighbours share one system call."""
        entries = self._header.entries
        if missing := [item.name for item in items if item.name not in entries]:
            raise DamagedCheckpointError(f"{self._path} should hold {missing[0]!r}, but does not")
        in_order = sorted(items, key=lambda item: entries[item.name].data_offsets[0])
        for part in _batched(chain.from_iterable(map(self._parts, in_order))):
            yield partial(self._fill, self._file_for(part), part) if isinstance(part, list) else part

    def check(self, names: Iterable[str]) -> None:
        tensors = map(self._stored, names)
        for batch in _batched(extent for tensor in tensors for extent in _extents(tensor, 0, tensor.nbytes)):
            assert isinstance(batch, list)
            with self._fetched(self._file_for(batch), batch):
                pass

    def _file_for(self, extents: list[_Extent], *, shared: bool = False) -> File:
        start, end = extents[0].start, extents[-1].end
        # Ask about the end, since the start may be there only by a neighbour's read-ahead.
        is_cached = self._cached.is_cached(end - 1)
        self._job.needs_disk |= not is_cached
        if is_cached is not False or self._job.shared or shared or end - start < _SMALLEST_DIRECT:
            return self._cached
        if self._direct is None:
            with reading(self._path):
                self._direct = retried(self._fs.open, self._path)
            self._direct.bypass_cache()
        return self._direct

    def _locate(self, item: ReadItem) -> _Stored:
        entry = self._header.entries[item.name]
        if entry.shape != item.piece_shape or entry.dtype != DTYPES[item.dtype].safetensors:
            raise DamagedCheckpointError(
                f"{item.name!r} in {self._path} is {self._header.dtype(item.name)} {entry.shape}, "
                f"but the checkpoint's index expects {item.dtype} {item.piece_shape}"
            )
        return self._stored(item.name)

    def _stored(self, name: str) -> _Stored:
        start, end = self._header.entries[name].data_offsets
        sums = self._header.sums.get(name)
        block = 1 if sums is None else checksums.block_bytes(end - start, len(sums) // _HEX_PER_SUM)
        if block > checksums.MAX_BLOCK_BYTES:
            raise DamagedCheckpointError(f"{name!r} in {self._path} has too few checksums")
        return _Stored(name, self._header.data_start + start, end - start, block, sums)

    def _parts(self, item: ReadItem) -> Iterable[_Extent | Task]:
        tensor, dtype, out = self._locate(item), DTYPES[item.dtype].numpy, item.out
        is_plain = out.dtype == dtype and out.flags.c_contiguous
        if is_plain and out.nbytes == tensor.nbytes <= _TASK_BYTES:
            return (_Extent(tensor.start, tensor.start + tensor.nbytes, tensor, as_bytes(out)),)
        steps = strides(item.piece_shape)
        is_one_run = span(item.region.shape, steps) == out.size
        if is_plain and is_one_run:
            return self._contiguous_parts(tensor, sum(map(mul, item.region.offset, steps)) * dtype.itemsize, out)
        byte_steps = tuple(step * dtype.itemsize for step in steps)
        # Slabs share their edge blocks, so make them much larger than a block.
        slabs = item.region.slabs(max(_TASK_BYTES, 8 * tensor.block) // dtype.itemsize, item.piece_shape)
        return (
            self._copying_task(
                tensor,
                sum(map(mul, slab.offset, byte_steps)),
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
        for extent in _extents(tensor, first, last):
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

    def _fill(self, file: File, extents: list[_Extent]) -> int:
        start, outs = extents[0].start, [extent.out for extent in extents]
        if not file.is_direct:
            self._read(file, outs, start, extents)
            self._verify(extents, outs)
        elif len(extents) == 1 and self._job.is_only_destination(outs[0]):
            self._read_shifted(file, extents[0])
            self._verify(extents, outs)
        else:
            with self._fetched(file, extents) as data:
                for extent in extents:
                    extent.out.data[:] = data[extent.start - start : extent.end - start]
        return extents[-1].end - start

    def _read_shifted(self, file: File, extent: _Extent) -> None:
        """A direct read needs aligned memory, so read into the aligned middle of `out` and move the bytes down.

        A disk fills a reused buffer up to twice as slowly, because the processor still has it in its cache.
        """
        out, skipped = extent.out, extent.start % ALIGNMENT
        middle = out[-out.ctypes.data % ALIGNMENT :]
        middle = middle[: len(middle) - len(middle) % ALIGNMENT]
        in_middle = len(middle) - skipped
        with self._job.scratch.borrowed(align_up(len(out) - in_middle)) as rest:
            self._read(file, [middle, rest], extent.start - skipped, [extent])
            out[:in_middle] = middle[skipped:]
            out[in_middle:] = rest[: len(out) - in_middle]

    @contextmanager
    def _fetched(self, file: File, extents: list[_Extent]) -> Iterator[memoryview]:
        """Their verified bytes, in scratch memory."""
        start, end = extents[0].start, extents[-1].end
        origin = start - start % ALIGNMENT
        with self._job.scratch.borrowed(align_up(end) - origin) as scratch:
            view = scratch.data
            self._read(file, [view], origin, extents)
            self._verify(extents, [view[extent.start - origin : extent.end - origin] for extent in extents])
            yield view[start - origin : end - origin]

    def _read(self, file: File, buffers: Sequence[Buffer], offset: int, extents: list[_Extent]) -> None:
        try:
            reached = offset + retried(file.read_into, buffers, offset)
        except OSError as error:
            raise read_failure(self._path, error, extents[0].tensor.name) from error
        if reached < extents[-1].end:
            name = next(extent.tensor.name for extent in extents if reached < extent.end)
            raise DamagedCheckpointError(f"{self._path} is truncated: it ends within {name!r}")

    def _verify(self, extents: list[_Extent], contents: Sequence[Buffer]) -> None:
        for extent, data in zip(extents, contents, strict=True):
            tensor = extent.tensor
            if tensor.sums is not None and not tensor.sums.startswith(
                checksums.block_sums(data, tensor.block).hex(),
                (extent.start - tensor.start) // tensor.block * _HEX_PER_SUM,
            ):
                raise DamagedCheckpointError(f"{tensor.name!r} in {self._path} is damaged: its checksum does not match")


def _extents(tensor: _Stored, first: int, last: int) -> Iterator[_Extent]:
    step = max(1, _TASK_BYTES // tensor.block) * tensor.block
    for low in range(first, last, step):
        yield _Extent(tensor.start + low, tensor.start + min(low + step, last), tensor)


def _batched(parts: Iterable[_Extent | Task]) -> Iterator[list[_Extent] | Task]:
    """Gather small extents that follow each other in the file. Tasks pass through."""
    batch: list[_Extent] = []
    for part in parts:
        if not isinstance(part, _Extent):
            yield part
            continue
        if part.end - part.start >= _SMALLEST_DIRECT:
            yield [part]
            continue
        if batch and (
            part.start != batch[-1].end or part.end - batch[0].start > _TASK_BYTES or len(batch) == MAX_BUFFERS_PER_READ
        ):
            yield batch
            batch = []
        batch.append(part)
    if batch:
        yield batch
