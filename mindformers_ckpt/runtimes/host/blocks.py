"""Cutting a strided tensor of either framework into views that are small enough to be made contiguous."""

import math
from collections.abc import Iterator
from typing import Any

BLOCK_BYTES = 8 << 20


def strided_blocks(tensor: Any, first: int, end: int) -> Iterator[Any]:
    """Views of at most `BLOCK_BYTES` that hold the row-major elements from `first` to `end`, in order."""
    row_size = math.prod(tensor.shape[1:])
    while first < end:
        row, offset = divmod(first, row_size)
        whole_rows = min(end - first, BLOCK_BYTES // tensor.itemsize) // row_size
        if whole_rows and not offset:
            yield tensor[row : row + whole_rows]
            first += whole_rows * row_size
        else:
            count = min(end - first, row_size - offset)
            yield from strided_blocks(tensor[row], offset, offset + count)
            first += count
