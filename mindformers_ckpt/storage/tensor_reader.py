"""Ranged, verified reads from safetensors files, straight into their destinations where possible."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from operator import mul
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.layout.box import span, strides
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.planning.reads import ReadItem
from mindformers_ckpt.storage import checksums
from mindformers_ckpt.storage.filesystem import (
    MAX_BUFFERS_PER_READ,
    File,
    FileSystem,
    aligned_buffer,
    read_failure,
    reading,
)
from mindformers_ckpt.storage.header import Header, read_header

_THREADS = 8  # more than the cores may be: a cold disk needs many reads in flight
_TASK_BYTES = 4 << 20
_OPEN_FILES = 32
_HEX_PER_SUM = 2 * checksums.SUM_BYTES

_Task = Callable[[], int]


class _Stored(NamedTuple):
    name: str
    start: int  # in the file
    nbytes: int
    block: int
    sums: str | None


class _Extent(NamedTuple):
    """Whole blocks of one tensor, and the memory that they go to."""

    offset: int  # in the file
    tensor: _Stored
    out: Array


class TensorFiles:
    """The tensor files of one folder. Headers are read once; no file stays open between calls."""

    def __init__(self, fs: FileSystem, folder: Path, digest_of: Callable[[str], str | None] = lambda _: None) -> None:
        self._fs = fs
        self._folder = folder
        self._digest_of = digest_of
        self._headers: dict[str, Header] = {}
        self._per_thread = threading.local()
        self.bytes_read = 0

    def header(self, name: str) -> Header:
        if name not in self._headers:
            path = self._folder / name
            if "/" in name or "\0" in name or name in ("", ".", ".."):
                raise DamagedCheckpointError(f"{self._folder} names the file {name!r}, which is not within it")
            with reading(path), closing(self._fs.open(path)) as file:
                self._headers[name] = read_header(file, path, self._digest_of(name))
            self.bytes_read += self._headers[name].data_start
        return self._headers[name]

    def read(self, items_by_file: Mapping[str, Sequence[ReadItem]]) -> None:
        names = list(items_by_file)
        for first in range(0, len(names), _OPEN_FILES):
            with ExitStack() as stack:
                readers = {name: self._open(name, stack) for name in names[first : first + _OPEN_FILES]}
                self._run(task for name, reader in readers.items() for task in reader.tasks(items_by_file[name]))

    def check(self, name: str, tensors: Iterable[str]) -> None:
        """Read and verify whole tensors on this thread, through a buffer that stays in the processor's cache."""
        with ExitStack() as stack:
            self._open(name, stack).check(tensors)

    def digest_contents(self, names: Sequence[str]) -> str:
        """Hash whole files. For foreign ones, whose headers say nothing about their data."""
        for name in names:
            self.header(name)
        return checksums.digest_files(self._fs, (self._folder / name for name in names))

    def _open(self, name: str, stack: ExitStack) -> "_FileReader":
        header, path = self.header(name), self._folder / name
        with reading(path):
            return _FileReader(stack.enter_context(closing(self._fs.open(path))), path, header, self._scratch)

    def _run(self, tasks: Iterable[_Task]) -> None:
        running: deque[Future[int]] = deque()
        with ThreadPoolExecutor(_THREADS, "mfckpt-read") as threads:
            for task in tasks:
                running.append(threads.submit(task))
                if len(running) > 8 * _THREADS:
                    self.bytes_read += running.popleft().result()
            self.bytes_read += sum(future.result() for future in running)

    def _scratch(self, nbytes: int) -> Array:
        buffer: Array | None = getattr(self._per_thread, "buffer", None)
        if buffer is None or len(buffer) < nbytes:
            buffer = self._per_thread.buffer = aligned_buffer(max(nbytes, 2 * _TASK_BYTES))
        return buffer[:nbytes]


class _FileReader:
    def __init__(self, file: File, path: Path, header: Header, scratch: Callable[[int], Array]) -> None:
        self._file = file
        self._path = path
        self._header = header
        self._scratch = scratch

    def tasks(self, items: Sequence[ReadItem]) -> Iterator[_Task]:
        """Independent reads of a few megabytes each. Small neighbours share one system call."""
        entries = self._header.entries
        if missing := [item.name for item in items if item.name not in entries]:
            raise DamagedCheckpointError(f"{self._path} should hold {missing[0]!r}, but does not")
        in_order = sorted(items, key=lambda item: entries[item.name].data_offsets)
        for part in _batched(chain.from_iterable(map(self._parts, in_order))):
            yield partial(self._read_extents, part) if isinstance(part, list) else part

    def check(self, names: Iterable[str]) -> None:
        scratch = self._scratch(_TASK_BYTES + checksums.MAX_BLOCK_BYTES)
        extents = (
            _Extent(tensor.start + low, tensor, scratch[: high - low])
            for tensor in map(self._stored, names)
            for low, high in _ranges(tensor, 0, tensor.nbytes)
        )
        for batch in _batched(extents):
            assert isinstance(batch, list)
            first = batch[0].offset
            self._read_extents(
                [_Extent(at, tensor, scratch[at - first : at - first + len(out)]) for at, tensor, out in batch]
            )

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

    def _parts(self, item: ReadItem) -> Iterator[_Extent | _Task]:
        tensor, dtype, out = self._locate(item), DTYPES[item.dtype].numpy, item.out
        is_plain = out.dtype == dtype and out.flags.c_contiguous
        if is_plain and out.nbytes == tensor.nbytes <= _TASK_BYTES:
            yield _Extent(tensor.start, tensor, as_bytes(out))
            return
        steps = strides(item.piece_shape)
        if is_plain and span(item.region.shape, steps) == out.size:
            yield from self._contiguous_parts(tensor, sum(map(mul, item.region.offset, steps)) * dtype.itemsize, out)
            return
        byte_steps = tuple(step * dtype.itemsize for step in steps)
        # Slabs share their edge blocks, so make them much larger than a block.
        for slab in item.region.slabs(max(_TASK_BYTES, 8 * tensor.block) // dtype.itemsize, item.piece_shape):
            start = sum(map(mul, slab.offset, byte_steps))
            target = out[slab.relative_to(item.region).slices]
            yield partial(self._read_and_copy, tensor, start, dtype, byte_steps, target)

    def _contiguous_parts(self, tensor: _Stored, start: int, out: Array) -> Iterator[_Extent | _Task]:
        out, block = as_bytes(out), tensor.block
        end = start + len(out)
        first = min(end, -(-start // block) * block)
        last = max(first, end if end == tensor.nbytes else end // block * block)
        for low, high in ((start, first), (last, end)):
            if low < high:
                yield partial(self._read_and_copy, tensor, low, out.dtype, (1,), out[low - start : high - start])
        for low, high in _ranges(tensor, first, last):
            yield _Extent(tensor.start + low, tensor, out[low - start : high - start])

    def _read_and_copy(
        self, tensor: _Stored, start: int, dtype: "np.dtype[np.generic]", byte_steps: tuple[int, ...], out: Array
    ) -> int:
        end = start + span(out.shape, byte_steps) - 1 + dtype.itemsize
        first = start // tensor.block * tensor.block
        blocks = self._scratch(min(-(-end // tensor.block) * tensor.block, tensor.nbytes) - first)
        count = self._read_extents([_Extent(tensor.start + first, tensor, blocks)])
        copy_values(tensor.name, out, np.ndarray(out.shape, dtype, blocks, start - first, byte_steps))
        return count

    def _read_extents(self, extents: list[_Extent]) -> int:
        try:
            count = self._file.read_into([extent.out for extent in extents], extents[0].offset)
        except OSError as error:
            raise read_failure(self._path, error, extents[0].tensor.name) from error
        for offset, tensor, out in extents:
            if offset + len(out) > extents[0].offset + count:
                raise DamagedCheckpointError(f"{self._path} is truncated: it ends within {tensor.name!r}")
            if tensor.sums is not None and not tensor.sums.startswith(
                checksums.block_sums(out, tensor.block).hex(), (offset - tensor.start) // tensor.block * _HEX_PER_SUM
            ):
                raise DamagedCheckpointError(f"{tensor.name!r} in {self._path} is damaged: its checksum does not match")
        return count


def _ranges(tensor: _Stored, first: int, last: int) -> Iterator[tuple[int, int]]:
    step = max(1, _TASK_BYTES // tensor.block) * tensor.block
    return ((low, min(low + step, last)) for low in range(first, last, step))


def _batched(parts: Iterable[_Extent | _Task]) -> Iterator[list[_Extent] | _Task]:
    """Gather extents that follow each other in the file. Tasks pass through."""
    batch: list[_Extent] = []
    end = 0
    for part in parts:
        if not isinstance(part, _Extent):
            yield part
            continue
        if batch and (part.offset != end or end - batch[0].offset >= _TASK_BYTES or len(batch) == MAX_BUFFERS_PER_READ):
            yield batch
            batch = []
        batch.append(part)
        end = part.offset + len(part.out)
    if batch:
        yield batch
