"""Where each of a rank's tensors lies in a snapshot."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.formats.tensor_file.header import FileLayout
from mindformers_ckpt.formats.tensor_file.writer import Chunk
from mindformers_ckpt.layout.dtypes import Array


class Places:
    """A table with one row for each tensor, in the order of the chunks. Methods take an array of rows' numbers.

    It holds only numbers, since views that were kept would add much to the memory of small tensors.

    Attributes:
        indexes: Each tensor's position among the rank's shards.
        addresses: Where its place begins.
        sizes: Its bytes. Empty tensors have no row.
        chunk_edges: Each chunk's first row, and then the number of rows. A tensor goes with the chunk where it starts.
    """

    def __init__(
        self,
        layouts: Sequence[FileLayout],
        images: Sequence[Array],
        chunks: Sequence[Chunk],
        indexes: Mapping[str, int],
    ) -> None:
        """`images` are the memory for the files' data, and `indexes` the positions of the shards by name."""
        tables = [_table_of(number, layout, indexes) for number, layout in enumerate(layouts)]
        parts = [tables[file][:, slice(*tables[file][0].searchsorted((start, end)))] for file, start, end in chunks]
        self._starts, self.sizes, self.indexes, self._files = np.hstack([np.empty((4, 0), np.int64), *parts])
        self._images = images
        self.addresses = np.array([image.ctypes.data for image in images], np.int64)[self._files] + self._starts
        self.chunk_edges = list(accumulate((part.shape[1] for part in parts), initial=0))

    def tensors(self, state: LocalState, rows: Array) -> list[Any]:
        return list(map(state.tensors.__getitem__, self.indexes[rows].tolist()))

    def buffers(self, rows: Array) -> Iterator[Array]:
        columns = self._files[rows].tolist(), self._starts[rows].tolist(), self.sizes[rows].tolist()
        return (self._images[file][start : start + size] for file, start, size in zip(*columns, strict=True))


def _table_of(file: int, layout: FileLayout, indexes: Mapping[str, int]) -> Array:
    """The starts, sizes, positions and file of the tensors in one file that have bytes."""
    positions = list(map(indexes.__getitem__, layout.entries))
    table = np.array([layout.starts, layout.sizes, positions, [file] * len(positions)], np.int64)
    return table.compress(table[1] > 0, axis=1)
