"""Writing safetensors files durably: the one writer, and the ways to feed it.

A file's data is cut into chunks. Each chunk is written, hashed and checked by one thread, beside the other chunks,
and while later ones are still being copied. The header comes last, because it holds the checksums.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from mindformers_ckpt import interrupts
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.header import ATTEMPT, FileLayout
from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.store.buffers import BUFFER_BYTES, align_up, aligned_buffer, spare_buffers, take_buffer
from mindformers_ckpt.store.interface import Upload
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import run_ahead, run_all, run_at_once, thread_count


class WrittenFile(NamedTuple):
    """What is known of a file once it is durable."""

    digest: str  # of the header, which holds the checksums of the data
    nbytes: int
    sums: list[bytes]  # of each tensor's blocks
    non_finite: str | None  # one of the watched tensors that holds NaN or infinity


class Chunk(NamedTuple):
    """A range of the data of one of the files that are written together."""

    file: int
    start: int
    end: int


class FileWriter:
    """One open file. It takes each byte of its data once, in any order and from any thread."""

    def __init__(self, upload: Upload, layout: FileLayout, metadata: dict[str, str]) -> None:
        self.layout, self.requests = layout, upload.threads
        self._upload, self._metadata = upload, metadata
        self._turns = threading.Semaphore(upload.threads)
        self._sums = checksums.BlockSums(layout.block_edges)
        self._non_finite: str | None = None
        self._lengths: list[int] = []
        self._unchecked, self._is_header_wanted = layout.data_bytes, upload.wants_header_early
        self._header: tuple[Array, list[bytes]] | None = None  # with the tensors' checksums
        self._lock = threading.Lock()

    def write(self, start: int, data: Array) -> None:
        """Nothing may change `data` during the call, or its checksums would not be those of the bytes written."""
        halves = (self.check, self.send) if self._upload.wants_header_early else (self.send, self.check)
        for half in halves:
            half(start, data)

    def send(self, start: int, data: Array) -> None:
        """One half of `write`. Once all checksums are known, a bucket gets the header beside the last parts."""
        with self._turns:
            if self._takes_header_along():
                run_at_once([lambda: self._upload.write(data, start), self._offer_header], 2)
            else:
                self._upload.write(data, start)
        self._lengths.append(len(data))

    def check(self, start: int, data: Array) -> None:
        """The other half, which takes the checksums and looks for values that are not finite."""
        if ATTEMPT in self._metadata:
            self._sums.add(start, data)
        if name := self.layout.finite_check.first_non_finite(data, start):
            self._non_finite = name
        with self._lock:
            self._unchecked -= len(data)

    def finish(self) -> WrittenFile:
        if sum(self._lengths) != self.layout.data_bytes:
            raise ValueError(f"a file of {self.layout.data_bytes} bytes was given {sum(self._lengths)}")
        header, sums = self._header or self._make_header()
        self._upload.finish(header)
        return WrittenFile(checksums.digest(header), len(header) + self.layout.data_bytes, sums, self._non_finite)

    def _takes_header_along(self) -> bool:
        """True for one caller at most."""
        with self._lock:
            is_due = self._is_header_wanted and not self._unchecked
            self._is_header_wanted &= not is_due
            return is_due

    def _offer_header(self) -> None:
        self._header = self._make_header()
        self._upload.offer_header(self._header[0])

    def _make_header(self) -> tuple[Array, list[bytes]]:
        sums = self.layout.by_tensor(self._sums.all())
        return self.layout.header(self._metadata, sums), sums


Feed = Callable[[Sequence[FileWriter]], None]  # hands every byte of the files' data to their writers


def write_files(layouts: Mapping[Location, FileLayout], metadata: dict[str, str], feed: Feed) -> list[WrittenFile]:
    """Create the files, let `feed` fill them, and make them durable."""
    with ExitStack() as stack:
        writers = []
        for path, layout in layouts.items():
            upload = stack.enter_context(closing(path.create(layout.data_bytes, layout.data_start(metadata))))
            writers.append(FileWriter(upload, layout, metadata))
        feed(writers)
        return run_all((writer.finish for writer in writers), partial(threads_for, writers))


def threads_for(writers: Sequence[FileWriter], spare_cores: int = 0) -> int:
    return thread_count(max((writer.requests for writer in writers), default=1), spare_cores=spare_cores)


def chunks_of(sizes: Sequence[int], chunk_bytes: int) -> list[Chunk]:
    """The files advance in step and end together, since a file may take only one write at a time."""
    chunks = [
        Chunk(file, start, min(start + chunk_bytes, size))
        for file, size in enumerate(sizes)
        for start in range(0, size, chunk_bytes)
    ]
    return sorted(chunks, key=lambda chunk: chunk.start / sizes[chunk.file])


def feed_through_buffers(
    writers: Sequence[FileWriter], fill: Callable[[Chunk, Array], None], allocate: Callable[[int], Array] | None = None
) -> None:
    """Pass any amount of data through a few buffers. `fill` runs on the calling thread, ahead of those that write.

    `allocate` gives the buffers' memory, if plain memory will not do.
    """
    chunks = chunks_of([writer.layout.data_bytes for writer in writers], BUFFER_BYTES)
    if len(chunks) <= 1:
        for chunk in chunks:
            fill(chunk, data := (allocate or aligned_buffer)(chunk.end))
            interrupts.allow()
            writers[chunk.file].write(0, data)
        return
    threads = threads_for(writers)
    count = min(len(chunks), max(threads + 2, 2 * thread_count()))
    size = align_up(max(chunk.end - chunk.start for chunk in chunks))
    buffers = np.split(allocate(count * size), count) if allocate else [take_buffer() for _ in range(count)]
    # With few cores, bytes are best hashed by the one that has just copied them and has them in its cache.
    checks_here = not allocate and thread_count() <= 2

    def filled() -> Iterator[Callable[[], None]]:
        for chunk, buffer in zip(chunks, cycle(buffers)):
            fill(chunk, data := buffer[: chunk.end - chunk.start])
            writer = writers[chunk.file]
            if checks_here:
                writer.check(chunk.start, data)
            yield partial(writer.send if checks_here else writer.write, chunk.start, data)

    try:
        with closing(run_ahead(filled(), threads=threads, ahead=count - 1)) as writes:
            for _ in writes:
                pass
        spare_buffers.extend([] if allocate else buffers)
    finally:
        buffers.clear()  # the traceback of a failed save would keep them


def feed_arrays(arrays: Iterable[Array], writers: Sequence[FileWriter]) -> None:
    """Fill one file after the other with tensors, or parts of them, that each last until the next is asked for."""
    parts, rest = map(as_bytes, arrays), np.empty(0, np.uint8)

    def fill(_: Chunk, buffer: Array) -> None:
        nonlocal rest
        while len(rest) < len(buffer):
            buffer[: len(rest)] = rest
            buffer, following = buffer[len(rest) :], next(parts, None)
            if following is None:
                raise ValueError("fewer bytes were given than the files' tensors hold")
            rest = following
        buffer[:], rest = rest[: len(buffer)], rest[len(buffer) :]

    for writer in writers:
        feed_through_buffers([writer], fill)
    if len(rest) or any(map(len, parts)):
        raise ValueError("more bytes were given than the files' tensors hold")
