"""Writing safetensors files whose data lies ready in memory, just as it goes to disk.

The files are cut into chunks, and a few threads each write and hash one chunk at a time.
"""

import os
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import FileLayout
from mindformers_ckpt.formats.tensor_file.tensor_writer import WrittenFile, finish_file
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.store.interface import Upload
from mindformers_ckpt.store.location import Location

THREADS = 4
# Without direct I/O a write is a copy, under a lock on the file. Training keeps at least half of the cores.
_COPYING_THREADS = max(1, len(os.sched_getaffinity(0)) // 2)


class Image(NamedTuple):
    layout: FileLayout
    data: Array  # aligned and padded; nothing may change it during the write


def write_images(
    images: dict[Location, Image],
    metadata: dict[str, str],
    submit: Callable[[Callable[[], None]], Future[None]],
) -> list[WrittenFile]:
    """`submit` lends one of `THREADS` threads. On return, or on an error, none of them is still at work."""
    with ExitStack() as stack:
        files = []
        for path, image in images.items():
            upload = path.create(image.layout.data_bytes, image.layout.data_start(metadata))
            files.append(_ChunkedFile(stack.enter_context(closing(upload)), path.store.limits.part_bytes, image))
        is_parallel = all(chunked.file.threads > 1 for chunked in files)
        threads = THREADS if is_parallel else min(len(files), _COPYING_THREADS)
        writing = [submit(partial(_work, files[first:] + files[:first])) for first in range(threads)]
        wait(writing)
        for future in writing:
            future.result()
        return [chunked.finish(metadata) for chunked in files]


def _work(files: list["_ChunkedFile"]) -> None:
    for chunked in files:
        chunked.work()


class _ChunkedFile:
    def __init__(self, file: Upload, chunk_bytes: int, image: Image) -> None:
        self.file, self._chunk_bytes = file, chunk_bytes
        self._layout, self._data = image
        self._todo = deque(range(0, self._layout.data_bytes, self._chunk_bytes))
        self._sums: dict[int, tuple[int, list[bytes]]] = {}  # by chunk: its first tensor, and each one's sums
        self._non_finite: str | None = None

    def work(self) -> None:
        try:
            while (low := self._next_chunk()) is not None:
                high = min(low + self._chunk_bytes, self._layout.data_bytes)
                self.file.write(self._data[low:high], low)
                self._sums[low] = self._hash(low, high)
                if name := self._layout.finite_check.first_non_finite(self._data[low:high], low):
                    self._non_finite = name
        finally:
            self._todo.clear()

    def finish(self, metadata: dict[str, str]) -> WrittenFile:
        sums = [b""] * len(self._layout.sizes)
        for _, (first, parts) in sorted(self._sums.items()):
            sums[first : first + len(parts)] = [sums[first] + parts[0], *parts[1:]]
        return finish_file(self.file, self._layout, metadata, sums, self._non_finite)

    def _next_chunk(self) -> int | None:
        try:
            return self._todo.popleft()
        except IndexError:
            return None

    def _hash(self, low: int, high: int) -> tuple[int, list[bytes]]:
        """A block belongs to the chunk in which it starts."""
        layout, view, sums = self._layout, self._data.data, []
        first, end = bisect_right(layout.starts, low) - 1, bisect_left(layout.starts, high)
        for number in range(first, end):
            start, block = layout.starts[number], layout.blocks[number]
            first_edge, last_edge = low + (start - low) % block, high + (start - high) % block
            blocks = view[max(start, first_edge) : min(start + layout.sizes[number], last_edge)]
            sums.append(checksums.block_sums(blocks, block))
        return first, sums
