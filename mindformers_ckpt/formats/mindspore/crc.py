"""The CRC-32 that `crc_check=True` adds to a file. Its chunks are hashed side by side, and their CRCs are combined."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import lru_cache, partial
from typing import NamedTuple

from mindformers_ckpt.store.buffers import ReadBuffers
from mindformers_ckpt.store.interface import RangeReader, reading
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import run_ahead, thread_count

# A CRC is a polynomial over the bits 0 and 1, with the lowest power in the highest bit.
_MODULUS, _ONE, _ALL_BITS = 0xEDB88320, 1 << 31, (1 << 32) - 1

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
            return zlib.crc32(buffer.data[: file.read_into([buffer], start)]), nbytes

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
            value = _times(value, _shift(nbytes)) ^ crc
    return value


def _of_constant(part: bytes | int) -> tuple[int, int]:
    if isinstance(part, bytes):
        return zlib.crc32(part), len(part)
    return _times(_ALL_BITS, _shift(part)) ^ _ALL_BITS, part


@lru_cache(maxsize=256)
def _shift(nbytes: int) -> int:
    """What a CRC is multiplied by when that many bytes follow: x to the power of their bits."""
    result, square = _ONE, _ONE >> 8
    while nbytes:
        result = _times(result, square) if nbytes & 1 else result
        square, nbytes = _times(square, square), nbytes >> 1
    return result


def _times(first: int, second: int) -> int:
    product = 0
    for power in range(32):
        product ^= second if first & _ONE >> power else 0
        second = second >> 1 ^ (_MODULUS if second & 1 else 0)
    return product
