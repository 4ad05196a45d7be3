"""Writing several safetensors files at once, from tensors that all lie in host memory.

Each file is cut into chunks, and a few threads each hash and write one chunk at a time.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.storage import checksums
from mindformers_ckpt.storage.buffers import align_up
from mindformers_ckpt.storage.filesystem import File, FileSystem
from mindformers_ckpt.storage.header import FileLayout
from mindformers_ckpt.storage.tensor_writer import (
    BUFFER_BYTES,
    BUFFERS,
    WrittenFile,
    create_file,
    finish_file,
    staging,
)

THREADS = BUFFERS
# Beside a busy trainer, each system call is followed by a wait of 5 ms for the GIL.
_IMAGE_CHUNK_BYTES = 64 << 20
_MOST_CALLS_PER_CHUNK = 16  # more parts than this are quicker to copy together


class Contents(NamedTuple):
    layout: FileLayout
    tensors: Sequence[Array]  # flat bytes, in file order
    image: Array | None = None  # if the tensors lie end to end in aligned and padded memory


def write_files(
    fs: FileSystem,
    contents: dict[Path, Contents],
    metadata: dict[str, str],
    submit: Callable[[Callable[[], None]], Future[None]],
) -> list[WrittenFile]:
    """`submit` lends one of `THREADS` threads. On return, or on an error, none of them is still at work."""
    with ExitStack() as stack:
        files = []
        for path, own in contents.items():
            start = own.layout.data_start(metadata)
            file = stack.enter_context(closing(create_file(fs, path, start + align_up(own.layout.data_bytes))))
            files.append(_ChunkedFile(file, start, own))

        def give_up() -> None:
            for chunked in files:
                chunked.todo.clear()

        writing: list[Future[None]] = []
        stack.callback(wait, writing)
        stack.callback(give_up)
        for turn in range(THREADS):
            writing += [submit(chunked.work) for chunked in files if turn < chunked.useful_threads]
        for future in writing:
            future.result()
        return [chunked.finish(metadata) for chunked in files]


class _ChunkedFile:
    def __init__(self, file: File, start: int, contents: Contents) -> None:
        self._file, self._start = file, start
        self._layout, self._tensors, self._image = contents
        self._chunk_bytes = BUFFER_BYTES if self._image is None else _IMAGE_CHUNK_BYTES
        self.todo = deque(range(0, self._layout.data_bytes, self._chunk_bytes))
        # Writes through the page cache take a lock on the file, so a second thread would only spin.
        self.useful_threads = min(len(self.todo), THREADS if file.is_direct else 1)
        self._sums: dict[int, tuple[int, list[bytes]]] = {}  # by chunk: its first tensor, and each one's sums

    def work(self) -> None:
        buffer = staging.take() if self._image is None else self._image
        try:
            while (low := self._next_chunk()) is not None:
                self._write_chunk(low, min(low + self._chunk_bytes, self._layout.data_bytes), buffer)
        except BaseException:
            self.todo.clear()
            raise
        finally:
            if self._image is None:
                staging.give_back(buffer)

    def finish(self, metadata: dict[str, str]) -> WrittenFile:
        sums = [b""] * len(self._tensors)
        for _, (first, parts) in sorted(self._sums.items()):
            sums[first : first + len(parts)] = [sums[first] + parts[0], *parts[1:]]
        return finish_file(self._file, self._layout, metadata, sums)

    def _next_chunk(self) -> int | None:
        try:
            return self.todo.popleft()
        except IndexError:
            return None

    def _write_chunk(self, low: int, high: int, buffer: Array) -> None:
        starts = self._layout.starts
        first, end = bisect_right(starts, low) - 1, bisect_left(starts, high)
        if self._image is not None:
            outgoing = [self._image[low : align_up(high)]]
        else:
            outgoing = _cut(self._tensors[first:end], low - starts[first], high - starts[end - 1])
            if self._file.is_direct or len(outgoing) > _MOST_CALLS_PER_CHUNK:
                _gather(outgoing, buffer)
                outgoing = [buffer[: align_up(high - low)]]
        # A block belongs to the chunk in which it starts.
        blocks = self._layout.blocks[first:end]
        whole_blocks = _cut(
            self._tensors[first:end],
            _round_up(low - starts[first], blocks[0]),
            _round_up(high - starts[end - 1], blocks[-1]),
        )
        self._sums[low] = first, list(map(checksums.block_sums, whole_blocks, blocks))
        offset = self._start + low
        for part in outgoing:
            self._file.write(part, offset)
            offset += len(part)


def _cut(tensors: Sequence[Array], start_in_first: int, end_in_last: int) -> list[Array]:
    parts = [*tensors[:-1], tensors[-1][:end_in_last]]
    parts[0] = parts[0][start_in_first:]
    return parts


def _round_up(offset: int, block: int) -> int:
    return offset + -offset % block


def _gather(parts: Sequence[Array], buffer: Array) -> None:
    view, end = buffer.data, 0
    for part in parts:
        start, end = end, end + len(part)
        view[start:end] = part.data
