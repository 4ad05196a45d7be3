"""Reading many small, whole pieces of one file with a few requests, and with little Python for each piece.

This only ever succeeds. A piece that is absent, odd or damaged is left to `FileReader`, which says what is wrong.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from operator import eq

import numpy as np
from xxhash import xxh3_64_hexdigest

from mindformers_ckpt.formats.tensor_file.header import Header
from mindformers_ckpt.formats.tensor_file.read_job import ReadJob, Task
from mindformers_ckpt.layout.dtypes import DTYPES, Array
from mindformers_ckpt.layout.reads import SmallReads
from mindformers_ckpt.layout.small_copies import copy_ranges
from mindformers_ckpt.store.buffers import ALIGNMENT, BUFFER_BYTES
from mindformers_ckpt.store.interface import RangeReader, reading

_LARGEST_PIECE_BYTES = (32 << 10) - 1  # such a piece has one checksum
_LARGEST_GAP = 32 << 10  # reading this much for nothing is quicker than another request
FEWEST_IN_A_REQUEST = 8  # fewer are quicker one by one
_MOST_REQUEST_BYTES = BUFFER_BYTES - 2 * ALIGNMENT  # it is widened to the blocks of direct I/O
_CODES = {name: dtype.safetensors for name, dtype in DTYPES.items()}


class SmallPieces:
    """Those `rows` of some reads that are pieces of one file. Each task marks the rows that it has filled."""

    def __init__(self, reads: SmallReads, rows: list[int], header: Header) -> None:
        self._reads, self._header = reads, header
        found: list[int] = []
        offsets: list[int] = []
        for row in rows:
            shard = reads.shards[row]
            entry = header.entries.get(shard.name)
            if entry and entry.shape == shard.box.shape and entry.dtype == _CODES[shard.dtype]:
                found.append(row)
                offsets += entry.data_offsets
        table = np.array(offsets, np.int64).reshape(-1, 2) + header.data_start
        order, sizes = table[:, 0].argsort(), table[:, 1] - table[:, 0]
        order = order[((sizes > 0) & (sizes <= _LARGEST_PIECE_BYTES))[order]]
        self._rows, self._starts, self._ends = np.array(found, np.int64)[order], table[order, 0], table[order, 1]

    def tasks(self, file: RangeReader, job: ReadJob, request_bytes: int) -> Iterator[Task]:
        gaps = np.flatnonzero(self._starts[1:] - self._ends[:-1] > _LARGEST_GAP) + 1
        most_bytes = min(request_bytes, _MOST_REQUEST_BYTES)
        for first, end in pairwise([0, *gaps.tolist(), len(self._rows)]):
            while end - first >= FEWEST_IN_A_REQUEST:
                fitting = int(self._ends[first:end].searchsorted(self._starts[first] + most_bytes, "right"))
                part = slice(first, first + max(1, fitting))
                start, stop = int(self._starts[first]), int(self._ends[part.stop - 1])
                with reading():
                    reader, waits = file.for_range(start, stop, shared=bool(self._reads.shared[self._rows[part]].any()))
                job.needs_disk |= waits
                yield partial(self._fill, reader, job, part)
                first = part.stop

    def _fill(self, file: RangeReader, job: ReadJob, part: slice) -> int:
        rows, first = self._rows[part], int(self._starts[part.start])
        origin = first - first % file.alignment
        starts, ends = self._starts[part] - origin, self._ends[part] - origin
        names, needed = [self._reads.shards[row].name for row in rows.tolist()], int(ends[-1])
        with job.scratch.borrowed(needed + -needed % file.alignment) as scratch:
            with reading(names[0]):
                if file.read_into([scratch.data], origin) < needed:
                    return 0
            is_intact = self._verified(names, scratch.data, starts, ends)
            rows, starts, ends = rows[is_intact], starts[is_intact], ends[is_intact]
            copy_ranges(scratch.ctypes.data + starts, self._reads.addresses[rows], ends - starts)
        self._reads.is_filled[rows] = True
        return origin + needed - first

    def _verified(self, names: list[str], data: memoryview, starts: Array, ends: Array) -> Array:
        """A piece that has several checksums does not pass."""
        pieces = map(data.__getitem__, map(slice, starts.tolist(), ends.tolist()))
        return np.fromiter(map(eq, map(xxh3_64_hexdigest, pieces), map(self._header.sums.get, names)), bool, len(names))
