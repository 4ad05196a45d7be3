"""What the tasks of one read have in common: threads, scratch memory, and where they all write to."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np

from mindformers_ckpt import interrupts
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.reads import ReadItem
from mindformers_ckpt.store.buffers import Scratch

_CACHE_THREADS = len(os.sched_getaffinity(0))  # more would stall each other on the GIL

_byte_bounds = getattr(np, "byte_bounds", None) or vars(np.lib)["array_utils"].byte_bounds  # NumPy 2 has moved it

Task = Callable[[], int]  # returns the bytes that it has read


class ReadJob:
    def __init__(self, threads: int, items: Iterable[Sequence[ReadItem]] = (), *, shared: bool = False) -> None:
        self.threads = threads  # for when reads have to wait
        self.shared = shared  # other processes read the same bytes, so they are worth a place in the page cache
        self.scratch = Scratch()
        self.needs_disk = False  # for some task so far
        self._items = items

    def is_only_destination(self, out: Array) -> bool:
        """Whether just one item is read into this memory. A tensor may be a view into another."""
        starts, ends = self._bounds
        start, end = _byte_bounds(out)
        return bool(starts.searchsorted(end) - ends.searchsorted(start, "right") == 1)

    def run(self, tasks: Iterator[Task]) -> int:
        threads = ThreadPoolExecutor(self.threads, "mfckpt-read")
        crew = _Crew(self, tasks, threads)
        try:
            with threads:
                return crew.work() + sum(other.result() for other in crew.others)
        except BaseException:
            threads.shutdown()  # the wait itself may have been interrupted, and the tasks write to the user's tensors
            raise

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        starts, ends = np.sort([_byte_bounds(item.out) for items in self._items for item in items], axis=0).T.copy()
        return starts, ends


class _Crew:
    """Each thread plans its own next task, and calls in more threads if they would help."""

    def __init__(self, job: ReadJob, tasks: Iterator[Task], threads: ThreadPoolExecutor) -> None:
        self.others: list[Future[int]] = []
        self._job, self._tasks, self._threads = job, tasks, threads
        self._turn = threading.Lock()
        self._has_ended = False

    def work(self, task: Task | None = None) -> int:
        try:
            nbytes = task() if task else 0
            while task := self._next_task():
                nbytes += task()
                interrupts.allow()
            return nbytes
        finally:
            self._has_ended = True

    def _next_task(self) -> Task | None:
        with self._turn:
            task = None if self._has_ended else next(self._tasks, None)
            wanted = self._job.threads if self._job.needs_disk else min(self._job.threads, _CACHE_THREADS)
            while task and 1 + len(self.others) < wanted and (following := next(self._tasks, None)):
                self.others.append(self._threads.submit(self.work, task))
                task = following
            return task
