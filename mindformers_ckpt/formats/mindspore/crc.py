"""The CRC-32 that `crc_check=True` adds to a file. Its chunks are hashed side by side, and their CRCs are combined."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from mindformers_ckpt.store.buffers import ReadBuffers
from mindformers_ckpt.store.interface import RangeReader, reading
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import run_ahead, thread_count

_ALL_BITS = (1 << 32) - 1

Part = bytes | range | int  # some bytes, a range of the file, or that many zeros


class StoredCrc(NamedTuple):
    value: int
    covers: list[list[Part]]  # what was hashed, in turn; there may be several possibilities

    def matches(self, path: Location) -> bool:
        return any(crc_of(path, parts) == self.value for parts in self.covers)


def crc_of(path: Location, parts: list[Part]) -> int:
    limits, buffers, value = path.store.limits, ReadBuffers(), 0

    def of_range(file: RangeReader, start: int, nbytes: int) -> tuple[int, int]:
        with buffers.borrowed(nbytes) as buffer:
            return crc32(buffer.data[: file.read_into([buffer], start)]), nbytes

    def tasks(file: RangeReader) -> Iterator[Callable[[], tuple[int, int]]]:
        for part in parts:
            if isinstance(part, range):
                for start in part[:: limits.read_bytes]:
                    yield partial(of_range, file, start, min(limits.read_bytes, part.stop - start))
            else:
                yield partial(_of_constant, part)

    threads = thread_count(limits.requests)
    with (
        reading(),
        closing(path.open()) as file,
        closing(run_ahead(tasks(file), threads=threads, ahead=2 * threads)) as crcs,
    ):
        for crc, nbytes in crcs:
            value = crc32_combine(value, crc, nbytes)
    return value


def _of_constant(part: bytes | int) -> tuple[int, int]:
    if isinstance(part, bytes):
        return crc32(part), len(part)
    # Zeros only shift the register, which starts and ends inverted.
    return crc32_combine(_ALL_BITS, _ALL_BITS, part), part
