"""Writing a safetensors file durably and past the page cache, from tensors that come one after another."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import NamedTuple

from mindformers_ckpt import interrupts
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import ATTEMPT, FileLayout
from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.store.buffers import BUFFER_BYTES, align_up, aligned_buffer, spare_buffers, take_buffer
from mindformers_ckpt.store.interface import Upload
from mindformers_ckpt.store.location import Location

_BUFFERS = 3


class WrittenFile(NamedTuple):
    digest: str  # of the header, which holds the checksums of the data
    content: str  # equal for files with equal tensors
    nbytes: int
    sums: list[bytes]  # of each tensor's blocks
    non_finite: str | None  # one of the watched tensors that holds NaN or infinity


def stamp(attempt: str, rank: int) -> dict[str, str]:
    """The metadata of a checkpoint's tensor file. Only files that have it carry checksums."""
    return {"format": "ms", ATTEMPT: f"{attempt}/{rank}"}


class StreamWriter:
    """Writes a file of any size through a few small buffers. Call `append` in file order, then `finish`."""

    def __init__(self, path: Location, layout: FileLayout, metadata: dict[str, str], *, threaded: bool = True) -> None:
        """Without `threaded` it also works while the interpreter exits, when no thread can start."""
        self._threaded = threaded
        self._layout = layout
        self._metadata = metadata
        self._offset = 0
        self._non_finite: str | None = None
        self._is_small = layout.data_bytes < BUFFER_BYTES
        self._buffer = aligned_buffer(align_up(layout.data_bytes + 1)) if self._is_small else take_buffer()
        self._filled = 0
        self._in_flight: deque[tuple[Future[None], Array]] = deque()
        self._sums: list[list[bytes]] = [[] for _ in layout.sizes]
        self._tensor, self._remaining = -1, 0
        self._in_block, self._partial_sum = 0, checksums.running_sum()  # of a block that is not complete yet
        self._file = path.create(layout.data_bytes, layout.data_start(metadata))
        self._threads = ThreadPoolExecutor(min(_BUFFERS - 1, self._file.threads), "mfckpt-write")

    def __enter__(self) -> "StreamWriter":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._file.close()
        if error is None and not self._is_small:  # after an error, one buffer may be in both places
            spare_buffers.extend([self._buffer, *(buffer for _, buffer in self._in_flight)])

    def append(self, array: Array) -> None:
        """The next tensor, or the next part of one. The array may be reused on return."""
        data = as_bytes(array)
        while len(data):
            while not self._remaining:
                self._tensor += 1
                self._remaining = self._layout.sizes[self._tensor]
            count = min(len(data), self._remaining, len(self._buffer) - self._filled)
            staged = self._buffer[self._filled : self._filled + count]
            staged[:] = data[:count]
            data = data[count:]
            self._filled += count
            self._remaining -= count
            if ATTEMPT in self._metadata:
                self._hash(staged.data)
            if self._filled == len(self._buffer):
                self._flush()

    def finish(self) -> WrittenFile:
        if self._remaining or any(self._layout.sizes[self._tensor + 1 :]):
            raise ValueError("fewer bytes were appended than the file's tensors hold")
        if self._filled:
            self._flush()
        for writing, _ in self._in_flight:
            writing.result()
        sums = [b"".join(parts) for parts in self._sums]
        return finish_file(self._file, self._layout, self._metadata, sums, self._non_finite)

    def _hash(self, data: memoryview) -> None:
        """Always the staged copy: a tensor that changes meanwhile must not spoil the whole checkpoint."""
        block, sums = self._layout.blocks[self._tensor], self._sums[self._tensor]
        if self._in_block:
            missing = block - self._in_block
            self._partial_sum.update(data[:missing])
            if len(data) < missing and self._remaining:
                self._in_block += len(data)
                return
            data = data[missing:]
            sums.append(self._partial_sum.digest())
        self._in_block = len(data) % block if self._remaining else 0
        complete = len(data) - self._in_block
        sums.append(checksums.block_sums(data[:complete], block))
        if self._in_block:
            self._partial_sum = checksums.running_sum(data[complete:])

    def _flush(self) -> None:
        interrupts.allow()
        data = self._buffer[: self._filled]
        offset, self._offset, self._filled = self._offset, self._offset + self._filled, 0
        if self._is_small or not self._threaded:
            self._write(data, offset)
            return
        self._in_flight.append((self._threads.submit(self._write, data, offset), self._buffer))
        if len(self._in_flight) < _BUFFERS:
            self._buffer = take_buffer()
        else:
            writing, self._buffer = self._in_flight.popleft()
            writing.result()

    def _write(self, data: Array, offset: int) -> None:
        if name := self._layout.finite_check.first_non_finite(data, offset):
            self._non_finite = name
        self._file.write(data, offset)


def finish_file(
    file: Upload, layout: FileLayout, metadata: dict[str, str], sums: list[bytes], non_finite: str | None
) -> WrittenFile:
    header, content = layout.header(metadata, sums)
    file.finish(header)
    size = len(header) + layout.data_bytes
    return WrittenFile(checksums.digest(header), content, size, sums, non_finite)
