"""What the tasks of one read have in common: threads, scratch memory, and where they all write to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from mindformers_ckpt import interrupts
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.reads import ReadItem
from mindformers_ckpt.store.buffers import ReadBuffers
from mindformers_ckpt.threads import run_all, thread_count

_byte_bounds = getattr(np, "byte_bounds", None) or vars(np.lib)["array_utils"].byte_bounds  # NumPy 2 has moved it

Task = Callable[[], int]  # returns the bytes that it has read


class ReadJob:
    def __init__(self, requests: int, items: Iterable[Sequence[ReadItem]] = (), *, shared: bool = False) -> None:
        self._requests = requests  # how many the store wants in flight
        self.shared = shared  # other processes read the same bytes, so they are worth a place in the page cache
        self.scratch = ReadBuffers()
        self.needs_disk = False  # for some task so far
        self._items = items

    def is_only_destination(self, out: Array) -> bool:
        """Whether just one item is read into this memory. A tensor may be a view into another."""
        starts, ends = self._bounds
        start, end = _byte_bounds(out)
        return bool(starts.searchsorted(end) - ends.searchsorted(start, "right") == 1)

    def run(self, tasks: Iterator[Task]) -> int:
        def run_one(task: Task) -> int:
            interrupts.allow()
            return task()

        # Bytes that are in memory keep the cores busy, and more threads would only stall each other on the GIL.
        counts = thread_count(), thread_count(self._requests)
        return sum(run_all((partial(run_one, task) for task in tasks), lambda: counts[self.needs_disk]))

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        starts, ends = np.sort([_byte_bounds(item.out) for items in self._items for item in items], axis=0).T.copy()
        return starts, ends
