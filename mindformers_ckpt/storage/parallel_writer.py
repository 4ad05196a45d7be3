"""Writing several safetensors files at once, from tensors that all lie in host memory.

Each file is cut into chunks, and a few threads each hash and write one chunk at a time.
"""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from itertools import accumulate, pairwise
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
    # Each tensor's flat bytes in file order, or an image: all of them end to end, aligned and padded.
    data: list[Array] | Array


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
        self._layout, self._data = contents
        total, step = self._layout.data_bytes, BUFFER_BYTES if isinstance(self._data, list) else _IMAGE_CHUNK_BYTES
        self.todo = deque((low, min(low + step, total)) for low in range(0, total, step))
        # Writes through the page cache take a lock on the file, so a second thread would only spin.
        self.useful_threads = min(len(self.todo), THREADS if file.is_direct else 1)
        self._sums: dict[int, tuple[int, list[bytes]]] = {}  # by chunk: its first tensor, and each one's sums

    def work(self) -> None:
        try:
            while chunk := self._next_chunk():
                self._write_chunk(*chunk)
        finally:
            self.todo.clear()

    def finish(self, metadata: dict[str, str]) -> WrittenFile:
        sums = [b""] * len(self._layout.sizes)
        for _, (first, parts) in sorted(self._sums.items()):
            sums[first : first + len(parts)] = [sums[first] + parts[0], *parts[1:]]
        return finish_file(self._file, self._layout, metadata, sums)

    def _next_chunk(self) -> tuple[int, int] | None:
        try:
            return self.todo.popleft()
        except IndexError:
            return None

    def _write_chunk(self, low: int, high: int) -> None:
        data, starts, sizes = self._data, self._layout.starts, self._layout.sizes
        first, end = bisect_right(starts, low) - 1, bisect_left(starts, high)
        start_in_first, end_in_last = low - starts[first], high - starts[end - 1]
        if isinstance(data, list):
            tensors = data[first:end]
            self._write_parts(_cut(tensors, start_in_first, end_in_last), self._start + low)
        else:
            tensors = [data[starts[number] : starts[number] + sizes[number]] for number in range(first, end)]
            self._file.write(data[low : align_up(high)], self._start + low)
        # A block belongs to the chunk in which it starts.
        blocks = self._layout.blocks[first:end]
        whole_blocks = _cut(tensors, _round_up(start_in_first, blocks[0]), _round_up(end_in_last, blocks[-1]))
        self._sums[low] = first, list(map(checksums.block_sums, whole_blocks, blocks))

    def _write_parts(self, parts: list[Array], offset: int) -> None:
        offsets = list(accumulate(map(len, parts), initial=0))
        if not self._file.is_direct and len(parts) <= _MOST_CALLS_PER_CHUNK:
            for part, start in zip(parts, offsets, strict=False):
                self._file.write(part, offset + start)
            return
        buffer = staging.take()
        view = buffer.data
        for part, (start, end) in zip(parts, pairwise(offsets), strict=True):
            view[start:end] = part.data
        self._file.write(view[: align_up(offsets[-1])], offset)
        staging.give_back(buffer)


def _cut(tensors: Sequence[Array], start_in_first: int, end_in_last: int) -> list[Array]:
    parts = [*tensors[:-1], tensors[-1][:end_in_last]]
    parts[0] = parts[0][start_in_first:]
    return parts


def _round_up(offset: int, block: int) -> int:
    return offset + -offset % block
