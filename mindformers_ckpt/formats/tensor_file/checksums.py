"""Block checksums: each tensor is cut into equal blocks, so a ranged read can verify what it reads."""

import sys
import threading
import time
from collections.abc import Iterable
from itertools import pairwise

from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_hexdigest

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.store.interface import Buffer, reading
from mindformers_ckpt.store.location import Location

SUM_BYTES = 8
MAX_BLOCK_BYTES = 16 << 20

_SMALLEST_BLOCK = 16 << 10
_LARGEST_BLOCK = 2 << 20
_HASHED_WITH_THE_GIL = 64 << 10  # xxhash lets other threads run while it hashes more than this
_WORTH_A_WAIT = 1 << 20  # for the GIL to come back


def block_count(nbytes: int) -> int:
    """The writer's choice, which puts the usual cuts of a tensor on block edges. Readers take it from the file."""
    fewest = 32 if nbytes % 3 else 48
    if nbytes < fewest * _SMALLEST_BLOCK:
        return min(nbytes, 1 << max(0, (nbytes // _SMALLEST_BLOCK).bit_length() - 1))
    return fewest << ((nbytes - 1) // (fewest * _LARGEST_BLOCK)).bit_length()


def block_bytes(nbytes: int, count: int) -> int:
    return -(-nbytes // count) if count else 1


def block_sums(data: Buffer, block: int) -> bytes:
    if 0 < len(data) <= block:
        return xxh3_64_digest(data)  # type: ignore[arg-type]
    return _sums_between(data, [*range(0, len(data), block), len(data)] if len(data) else [])


def _sums_between(data: Buffer, edges: Iterable[int]) -> bytes:
    """Blocks are hashed without the GIL, unless a trainer turns out to keep it for its whole turn each time."""
    view, sums, is_gil_kept = memoryview(data), [], False  # type: ignore[arg-type]
    for start, end in pairwise(edges):
        if not _HASHED_WITH_THE_GIL < end - start < _WORTH_A_WAIT:
            sums.append(xxh3_64_digest(view[start:end]))
        elif is_gil_kept:
            sums.append(
                _sum_of(
                    view[low : min(low + _HASHED_WITH_THE_GIL, end)] for low in range(start, end, _HASHED_WITH_THE_GIL)
                ).digest()
            )
        else:
            began = time.perf_counter()
            sums.append(xxh3_64_digest(view[start:end]))
            is_gil_kept = time.perf_counter() - began > sys.getswitchinterval()
    return b"".join(sums)


class BlockSums:
    """The checksums of a file's blocks, taken from chunks that come in any order and may end within a block."""

    def __init__(self, edges: Array) -> None:
        self._edges = edges
        self._sums = bytearray(SUM_BYTES * (len(edges) - 1))
        self._split: dict[int, _SplitBlock] = {}

    def add(self, start: int, data: Array) -> None:
        first, last = (
            int(self._edges.searchsorted(start)),
            int(self._edges.searchsorted(start + len(data), "right")) - 1,
        )
        edges = (self._edges[first : last + 1] - start).tolist() or [len(data)]
        for block, low, high in ((last, edges[-1], len(data)), (first - 1, 0, edges[0])):
            if low < high:
                split = self._split.setdefault(block, _SplitBlock(int(self._edges[block])))
                split.add(start + low, data[low:high])
        self._sums[SUM_BYTES * first : SUM_BYTES * last] = _sums_between(data, edges)

    def all(self) -> bytes:
        for block, split in self._split.items():
            self._sums[SUM_BYTES * block : SUM_BYTES * (block + 1)] = split.running.digest()
        return bytes(self._sums)


class _SplitBlock:
    """A block that lies in several chunks. A part that comes before its turn is copied, so that no thread waits."""

    def __init__(self, start: int) -> None:
        self.running, self._reached = running_sum(), start
        self._parts: dict[int, Array] = {}
        self._lock = threading.Lock()

    def add(self, start: int, data: Array) -> None:
        with self._lock:
            self._parts[start] = data if start == self._reached else data.copy()
            while (part := self._parts.pop(self._reached, None)) is not None:
                self.running.update(part.data)
                self._reached += len(part)


def running_sum() -> xxh3_64:
    """For bytes that come in parts."""
    return xxh3_64()


def tensor_sums(data: Buffer) -> bytes:
    return block_sums(data, block_bytes(len(data), block_count(len(data))))


def digest(data: Buffer) -> str:
    return xxh3_64_hexdigest(data)  # type: ignore[arg-type]


def digest_files(paths: Iterable[Location]) -> str:
    """Of their bytes, one file after the other."""
    with reading():
        return _sum_of(chunk for path in paths for chunk in path.chunks()).hexdigest()


def _sum_of(parts: Iterable[bytearray | memoryview]) -> xxh3_64:
    running = running_sum()
    for part in parts:
        running.update(part)
    return running
