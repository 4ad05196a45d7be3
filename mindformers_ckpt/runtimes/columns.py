"""Reading one property of many tensors at a time.

A loop that runs within `map` takes a third of the time of one in Python. With thousands of small tensors, such loops
are the whole stall of a save. Nothing here outlasts a save or a load, so no change to a tensor can go unseen.
"""

from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import Any, TypeVar

_T = TypeVar("_T")


def column(items: Iterable[Any], attribute: str) -> list[Any]:
    return list(map(attrgetter(attribute), items))


class ByClass:
    """Sorts some objects into groups of one class each, and puts the groups' results back in the objects' order."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._classes = list(map(type, items))
        self._masks = {kind: list(map(is_, self._classes, repeat(kind))) for kind in dict.fromkeys(self._classes)}

    def split(self, values: Sequence[_T]) -> list[list[_T]]:
        """`values` has one entry for each object. No group is empty."""
        return [list(compress(values, mask)) for mask in self._masks.values()]

    def join(self, groups: Sequence[list[_T]]) -> list[_T]:
        if len(groups) == 1:
            return groups[0]
        iterators = dict(zip(self._masks, map(iter, groups), strict=True))
        return list(map(next, map(iterators.__getitem__, self._classes)))
