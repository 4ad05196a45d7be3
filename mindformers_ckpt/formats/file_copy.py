"""Copying files from one store to another, byte for byte, and checking them on the way.

A tensor file of ours is checked against its checksums in the very buffers that are written. Any other file has none,
so it is read back and compared with the original.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from mindformers_ckpt import interrupts
from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import Header, read_header
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.store.buffers import BUFFER_BYTES, aligned_buffer, spare_buffers, take_buffer
from mindformers_ckpt.store.interface import NotFoundError, RangeReader, Upload, reading
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import run_all, thread_count

_MOST_BYTES_IN_FLIGHT = 192 << 20

OnBytes = Callable[[int], None]  # hears of each piece of a file that is done, on any thread
Create = Callable[[Location, int, int], Upload]  # starts a file, given the sizes of its body and its header


class FileCopy(NamedTuple):
    """One file and where it goes."""

    source: Location
    target: Location
    nbytes: int
    digest: str | None = None  # the manifest's record of the header, if this is a tensor file of ours


def copy_files(files: Sequence[FileCopy], create: Create, on_bytes: OnBytes) -> None:
    """Copy files. Ask afterwards whether they `are_there`, which checks those that have no checksums.

    If `create` shows each file only once it is whole, a copy that was cut short can leave out those that are there.
    """
    if not files:
        return
    buffers = _Buffers(files[0])
    with ExitStack() as stack:
        transfers = [stack.enter_context(closing(_Transfer(file, create, buffers))) for file in files]
        buffers.run(_in_turn(transfers, files[0].target.store.limits.files_at_once, on_bytes))


def are_there(files: Sequence[FileCopy]) -> list[FileCopy]:
    """Return the files that an earlier `copy_files` has finished."""
    if not files:
        return []
    whole = [file for file, ok in zip(files, files[0].target.store.each(_is_whole, files), strict=True) if ok]
    spoiled = set(differing([file for file in whole if file.digest is None]))
    return [file for file in whole if file not in spoiled]


def differing(files: Sequence[FileCopy]) -> list[FileCopy]:
    """Read both sides in full, and return the files whose targets have the right size but other bytes."""
    if not files:
        return []
    buffers, found = _Buffers(files[0]), set()

    def compare(file: FileCopy, start: int) -> None:
        if file not in found:
            with reading():
                original = digest_of(file.source, start, file.nbytes)
            if digest_of(file.target, start, file.nbytes) != original:
                found.add(file)

    def digest_of(path: Location, start: int, size: int) -> str:
        with closing(path.open()) as file, buffers.borrowed() as buffer:
            return checksums.digest(_read(file, buffer, start, min(size, start + len(buffer))))

    buffers.run(partial(compare, file, start) for file in files for start in range(0, file.nbytes, buffers.nbytes))
    return [file for file in files if file in found]


def _in_turn(transfers: Sequence["_Transfer"], width: int, on_bytes: OnBytes) -> Iterator[Callable[[], None]]:
    """A few files advance together, so that an interruption loses only those. The longest go first."""
    waiting = deque(sorted(transfers, key=lambda transfer: -len(transfer.starts)))
    begun: deque[tuple[_Transfer, int]] = deque()
    while waiting or begun:
        transfer, number = (waiting.popleft(), 0) if waiting and len(begun) < width else begun.popleft()
        yield partial(transfer.move, transfer.starts[number], on_bytes)
        if number + 1 < len(transfer.starts):
            begun.append((transfer, number + 1))


def _is_whole(file: FileCopy) -> bool:
    with suppress(NotFoundError, DamagedCheckpointError), closing(file.target.open()) as copied:
        if file.digest:
            read_header(copied, file.target, file.digest)
        return copied.size() == file.nbytes
    return False


def _read(file: RangeReader, buffer: Array, start: int, end: int) -> Array:
    """The result is short if the file is."""
    reader, _ = file.for_range(start, end, shared=False)
    count = reader.read_into([buffer[: end - start + (start - end) % reader.alignment]], start)
    return buffer[: min(count, end - start)]


class _Buffers:
    """Threads and their memory, in the sizes that suit the slower of two stores."""

    def __init__(self, file: FileCopy) -> None:
        limits = file.source.store.limits, file.target.store.limits
        self.nbytes = -(-max(limit.read_bytes for limit in limits) // BUFFER_BYTES) * BUFFER_BYTES
        wanted = thread_count(max(limit.requests for limit in limits))
        self._threads = max(1, min(wanted, _MOST_BYTES_IN_FLIGHT // self.nbytes))
        self._large: deque[Array] = deque()

    def run(self, tasks: Iterator[Callable[[], None]]) -> None:
        run_all(tasks, lambda: self._threads)

    @contextmanager
    def borrowed(self) -> Iterator[Array]:
        interrupts.allow()
        if self.nbytes == BUFFER_BYTES:
            yield (buffer := take_buffer())
            spare_buffers.append(buffer)
            return
        try:
            buffer = self._large.pop()
        except IndexError:
            buffer = aligned_buffer(self.nbytes)
        yield buffer
        self._large.append(buffer)


class _Transfer:
    """One file on its way. The first thread to come opens it, and the last to leave finishes it."""

    def __init__(self, file: FileCopy, create: Create, buffers: _Buffers) -> None:
        self._file, self._create, self._buffers = file, create, buffers
        # These count from the end of the header, whose length is not known yet. So the last may have nothing to move.
        self.starts = range(0, max(1, file.nbytes), buffers.nbytes)
        self._left, self._lock = len(self.starts), threading.Lock()
        self._open: _OpenFiles | None = None
        self._closing = ExitStack()

    def move(self, start: int, on_bytes: OnBytes) -> None:
        with self._lock:
            files = self._open = self._open or _OpenFiles(self._file, self._create, self._closing)
        if start < files.body_bytes:
            with self._buffers.borrowed() as buffer:
                on_bytes(files.move(start, buffer))
        with self._lock:
            self._left -= 1
            if self._left:
                return
        files.check()
        on_bytes(files.finish())
        self.close()

    def close(self) -> None:
        self._open = None
        self._closing.close()


class _OpenFiles:
    def __init__(self, file: FileCopy, create: Create, stack: ExitStack) -> None:
        self._path = file.source
        with reading():
            self._reader = stack.enter_context(closing(file.source.open()))
            self._header = read_header(self._reader, file.source, file.digest) if file.digest else None
        self._data_start = self._header.data_start if self._header else 0
        self.body_bytes = file.nbytes - self._data_start
        self._sums = checksums.BlockSums(_block_edges(self._header)) if self._header else None
        self._upload = stack.enter_context(closing(create(file.target, self.body_bytes, self._data_start)))
        self._turns, self._digest = threading.Semaphore(self._upload.threads), file.digest

    def move(self, start: int, buffer: Array) -> int:
        end = min(start + len(buffer), self.body_bytes)
        with reading():
            data = _read(self._reader, buffer, self._data_start + start, self._data_start + end)
        if len(data) < end - start:
            raise DamagedCheckpointError(f"{self._path} is truncated", file=self._path)
        if self._sums:
            self._sums.add(start, data)
        with self._turns:
            self._upload.write(data, start)
        return len(data)

    def check(self) -> None:
        if self._header and self._sums:
            found, position = self._sums.all().hex(), 0
            for name in _in_file_order(self._header):
                if not found.startswith(expected := self._header.sums[name], position):
                    raise DamagedCheckpointError(
                        f"{name!r} in {self._path} is damaged: its checksum does not match",
                        file=self._path,
                        tensor=name,
                    )
                position += len(expected)

    def finish(self) -> int:
        header = aligned_buffer(self._data_start)
        with reading():
            self._reader.read_into([header], 0)
        if self._digest and checksums.digest(header) != self._digest:
            raise DamagedCheckpointError(f"the header of {self._path} has changed", file=self._path)
        self._upload.finish(header)
        return len(header)


def _in_file_order(header: Header) -> list[str]:
    return sorted(header.entries, key=lambda name: header.entries[name].data_offsets)


def _block_edges(header: Header) -> Array:
    """Where each checksum's block starts within the data, and where the last ends."""
    edges: list[int] = []
    end = 0
    for name in _in_file_order(header):
        start, end = header.entries[name].data_offsets
        count = len(header.sums[name]) // (2 * checksums.SUM_BYTES)
        edges += range(start, end, checksums.block_bytes(end - start, count) or 1)
    return np.array([*edges, end], np.int64)
