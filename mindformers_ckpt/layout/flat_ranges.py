"""Joining the flat ranges that ranks hold, each knowing only its own, into whole copies of a tensor."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mindformers_ckpt.errors import LayoutError
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.sharding import Flat, Sharding


class FlatRange(NamedTuple):
    start: int
    length: int
    rank: int


def join_ranges(name: str, size: int, order: Sharding, ranges: Sequence[FlatRange]) -> Iterator[tuple[Sharding, Shape]]:
    """Chain ranges that are not empty from the first element to the last. Give each chain's sharding and ranks."""
    by_start: dict[int, list[FlatRange]] = defaultdict(list)
    for one in sorted(ranges, key=lambda one: -one.rank):
        by_start[one.start].append(one)
    left = len(ranges)
    while True:
        chain, reached = [], 0
        while reached < size:
            if not by_start[reached]:
                raise _gap(name, size, reached, ranges)
            chain.append(by_start[reached].pop())
            reached += chain[-1].length
        flat = Flat(order, tuple(one.length for one in chain))
        yield Sharding((len(chain),), ((0,),), flat=flat), tuple(one.rank for one in chain)
        left -= len(chain)
        if not left:
            return


def _gap(name: str, size: int, position: int, ranges: Sequence[FlatRange]) -> LayoutError:
    nearest = sorted(sorted(ranges, key=lambda one: abs(one.start - position))[:4])
    held = "".join(f"; rank {one.rank} has ({one.start}, {one.start + one.length})" for one in nearest)
    return LayoutError(
        f"the flat ranges of {name!r} leave a gap or overlap at element {position} of {size}{held}. Each flat_range "
        "must start where another stops, and together they must cover the tensor.",
        tensor=name,
    )
