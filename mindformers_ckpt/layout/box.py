"""Boxes, and the grids that cut a tensor into them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, product
from math import prod
from operator import add, mul, sub
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor.

    Attributes:
        offset: The index of its first element on each dim.
        shape: Its length on each dim.

    Example:
        >>> first_two_rows = Box(offset=(0, 0), shape=(2, 4))
    """

    offset: Shape
    shape: Shape

    @staticmethod
    def whole(shape: Shape) -> "Box":
        return Box((0,) * len(shape), shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def intersect(self, other: "Box") -> "Box | None":
        offset, shape = [], []
        for start, length, other_start, other_length in zip(*self, *other, strict=True):
            low, high = max(start, other_start), min(start + length, other_start + other_length)
            if low >= high:
                return None
            offset.append(low)
            shape.append(high - low)
        return Box(tuple(offset), tuple(shape))

    def relative_to(self, outer: "Box") -> "Box":
        return Box(tuple(a - b for a, b in zip(self.offset, outer.offset, strict=True)), self.shape)

    def along(self, dim: int, start: int, length: int) -> "Box":
        """This box with another range on one dim."""
        return Box(with_dim(self.offset, dim, start), with_dim(self.shape, dim, length))

    @property
    def slices(self) -> tuple[Any, ...]:
        """For NumPy. The ellipsis keeps the result a view when the array is a scalar."""
        return (*(slice(start, start + length) for start, length in zip(*self, strict=True)), ...)

    def slabs(self, max_span: int, within: Shape | None = None) -> Iterator["Box"]:
        """Cut into consecutive parts that each span at most `max_span` elements.

        The span is measured in a row-major array of shape `within`, by default the box's own.
        """
        steps = strides(within or self.shape)
        if self.size <= 1 or span(self.shape, steps) <= max_span:
            yield self
            return
        dim = next(d for d, length in enumerate(self.shape) if length > 1)
        rows = max(1, max_span // steps[dim])
        for first in range(0, self.shape[dim], rows):
            part = self.along(dim, self.offset[dim] + first, min(rows, self.shape[dim] - first))
            yield from part.slabs(max_span, within or self.shape)


def with_dim(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def strides(shape: Shape) -> Shape:
    """Row-major, in elements."""
    return tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))


def span(shape: Shape, steps: Shape) -> int:
    """The distance from a non-empty box's first element to just past its last."""
    return 1 + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cut a range of an array's row-major elements into consecutive boxes, at most two for each dim."""
    steps = strides(shape)
    if not shape and start < stop:
        yield Box((), ())
    while shape and start < stop:
        offset = tuple(start // step % length for step, length in zip(steps, shape, strict=True))
        dim = next(dim for dim, step in enumerate(steps) if start % step == 0 and start + step <= stop)
        rows = min(shape[dim] - offset[dim], (stop - start) // steps[dim])
        yield Box(offset, (*[1] * dim, rows, *shape[dim + 1 :]))
        start += rows * steps[dim]


class Grid(NamedTuple):
    """Cuts along each dim, from 0 to its length. Pieces are numbered row-major.

    A grid covers every element exactly once, so a tensor is whole if each piece is stored. A *flat* grid has one dim,
    which runs over the elements of each piece of the grid that it `flattens`, one piece after the other.
    """

    edges: tuple[Shape, ...]
    flattens: "Grid | None" = None

    @property
    def fragments(self) -> Shape:
        return tuple(len(cuts) - 1 for cuts in self.edges)

    @property
    def is_even(self) -> bool:
        return self.flattens is None and all(cuts[-1] % (len(cuts) - 1) == 0 for cuts in self.edges)

    def box(self, piece: int) -> Box:
        offset: list[int] = []
        shape: list[int] = []
        for cuts in reversed(self.edges):
            piece, cell = divmod(piece, len(cuts) - 1)
            offset.insert(0, cuts[cell])
            shape.insert(0, cuts[cell + 1] - cuts[cell])
        return Box(tuple(offset), tuple(shape))

    def pieces_touching(self, box: Box) -> Iterator[int]:
        cells = [
            range((bisect_right(cuts, start) - 1) * step, bisect_left(cuts, start + length) * step, step)
            for cuts, start, length, step in zip(self.edges, *box, strides(self.fragments), strict=True)
        ]
        return map(sum, product(*cells))

    def flat_start(self, piece: int) -> int:
        """Where a piece begins once this grid is flattened."""
        return _flat_edges(self)[piece]

    def flat_span(self, box: Box) -> Box:
        """The shortest range that holds all of a non-empty box once this grid is flattened."""
        pieces = list(self.pieces_touching(box))
        last = tuple(start + length - 1 for start, length in zip(*box, strict=True))
        start, end = self._flat_position(pieces[0], box.offset), self._flat_position(pieces[-1], last)
        return Box((start,), (end + 1 - start,))

    def unflattened(self, flat: Box) -> Iterator[tuple[int, Box]]:
        """The boxes that a range of this grid, flattened, consists of, each with its position in that range."""
        (start,), (length,) = flat
        edges, position = _flat_edges(self), 0
        for piece in range(bisect_right(edges, start) - 1, bisect_left(edges, start + length)):
            outer = self.box(piece)
            low, high = max(0, start - edges[piece]), min(outer.size, start + length - edges[piece])
            for box in boxes_of_range(outer.shape, low, high):
                yield position, Box(tuple(map(add, outer.offset, box.offset)), box.shape)
                position += box.size

    def _flat_position(self, piece: int, index: Shape) -> int:
        outer = self.box(piece)
        return self.flat_start(piece) + sum(map(mul, map(sub, index, outer.offset), strides(outer.shape)))


@lru_cache(maxsize=256)
def _flat_edges(grid: Grid) -> Shape:
    return tuple(accumulate((grid.box(piece).size for piece in range(prod(grid.fragments))), initial=0))
