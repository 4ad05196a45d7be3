"""The one operation behind every load: intersecting the boxes wanted with the boxes stored."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from mindformers_ckpt.layout.box import Box, Grid, Shape
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.shard import Shard


class Request(Struct, frozen=True, gc=False):
    """Fill `out` with a box of a global tensor.

    `out` has the box's shape and may be any writable view, so a transpose or an interleave is a
    view of the destination. If its dtype differs from the stored one, values are cast.
    """

    name: str
    box: Box
    out: Array
    rank: int | None = None  # whose copy, where copies differ

    def part(self, box: Box, renamed: str | None = None, at: Box | None = None) -> "Request":
        """The request for `box`, which lies within this one, to be read from `renamed` at `at`."""
        return Request(renamed or self.name, at or box, self.out[box.relative_to(self.box).slices], self.rank)


class ReadItem(Struct, frozen=True, gc=False):
    """Fill `out` from one stored piece."""

    name: str
    dtype: str
    piece_shape: Shape
    region: Box  # within the piece, or within its `window`
    out: Array
    window: tuple[int, Shape] | None = None  # of a flat piece: the elements from this one on, seen in this shape


class SmallReads(NamedTuple):
    """Shards that may be read, under their own names, straight to contiguous host memory, if they are small."""

    shards: Sequence[Shard]
    addresses: Array
    shared: Array  # whether another rank reads the same bytes
    is_filled: Array  # which the reader sets


def plan_reads(request: Request, dtype: str, grid: Grid) -> Iterator[tuple[int, ReadItem]]:
    """The pieces that a request needs, each with its number."""
    if grid.flattens is not None:
        yield from _plan_flat_reads(request, dtype, grid, grid.flattens)
        return
    for piece in grid.pieces_touching(request.box):
        stored = grid.box(piece)
        if overlap := stored.intersect(request.box):
            out = request.out[overlap.relative_to(request.box).slices]
            yield piece, ReadItem(request.name, dtype, stored.shape, overlap.relative_to(stored), out)


def _plan_flat_reads(request: Request, dtype: str, grid: Grid, order: Grid) -> Iterator[tuple[int, ReadItem]]:
    for piece in grid.pieces_touching(order.flat_span(request.box)):
        stored = grid.box(piece)
        for start, box in order.unflattened(stored):
            if overlap := box.intersect(request.box):
                out = request.out[overlap.relative_to(request.box).slices]
                window = start, box.shape
                yield piece, ReadItem(request.name, dtype, stored.shape, overlap.relative_to(box), out, window)


def unflattened(order: Grid, flat: Box, values: Array) -> Iterator[tuple[Box, Array]]:
    """The boxes of the tensor that a flat range consists of, each with its view of the range's `values`."""
    for start, box in order.unflattened(flat):
        yield box, values.reshape(-1)[start : start + box.size].reshape(box.shape)


def to_plain(request: Request, packing: Packing) -> Iterator[Request]:
    """Restate a request for packed rows as requests for plain ones. Padding is left unfilled."""
    for run in packing.runs(repeats=True):
        yield from _shifted(request, packing.dim, run.packed, run.plain, run.length)


def to_packed(request: Request, packing: Packing) -> Iterator[Request]:
    for run in packing.runs(repeats=False):
        yield from _shifted(request, packing.dim, run.plain, run.packed, run.length)


def _shifted(request: Request, dim: int, start: int, new_start: int, length: int) -> Iterator[Request]:
    if overlap := request.box.intersect(request.box.along(dim, start, length)):
        yield request.part(overlap, at=overlap.along(dim, overlap.offset[dim] - start + new_start, overlap.shape[dim]))
