"""The library's one way to use threads, and its one rule for how many.

`run_all` shares tasks between the caller and helpers, and `run_ahead` runs tasks that only the caller can make. Both
rest on `Pool`, whose threads still take work while the interpreter exits, which the standard executors' do not.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from mindformers_ckpt import interrupts
from mindformers_ckpt.cores import cores_per_rank

_T = TypeVar("_T")


class Pool:
    """Threads that take jobs in order. Close it when it is no longer needed."""

    def __init__(self, name: str, threads: int | None = None, world_size: int = 1) -> None:
        """`threads` is the user's setting, which takes the place of every count that `thread_count` would choose."""
        self.setting, self.cores = threads, cores_per_rank(world_size)
        self._name = f"mfckpt-{name}"
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def grow(self, threads: int) -> bool:
        """Have this many threads, and return whether there is any. None can start while Python 3.12 exits."""
        while len(self._threads) < threads:
            self._threads.append(thread := threading.Thread(target=self._serve, name=self._name, daemon=True))
            try:
                thread.start()
            except RuntimeError:
                self._threads.remove(thread)
                break
        return bool(self._threads)

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        """Queue the job, or run it at once if no thread can start."""
        future: Future[_T] = Future()
        if self.grow(1):
            self._jobs.put((partial(copy_context().run, job), future))
        else:
            future.set_result(job())
        return future

    def lend(self, call: Callable[[], _T]) -> _T:
        """Make a call, within which `run_all` and `thread_count` use this pool, on whichever thread they run."""
        context = copy_context()
        context.run(_lent.set, self)
        return context.run(call)

    def close(self, patience: float | None = None) -> None:
        """Return once the jobs that were submitted have ended. It may be called again."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            if thread.is_alive():
                thread.join(patience)

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A call of its own, so that a finished job's buffers are not kept alive while idle."""
        if (item := self._jobs.get()) is None:
            return False
        job, future = item
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
            del item, future  # the error's traceback holds this frame, and a cycle would keep the job's buffers
        return True


_lent: ContextVar[Pool | None] = ContextVar("pool", default=None)
_awaited: list[Future[Any]] = []  # the last thing that training has stopped for


def lend_core_until(end: Future[Any]) -> None:
    """Say that training waits for this, so that background work may use the cores that it leaves to training."""
    _awaited[:] = [end]


def thread_count(requests: int = 1, *, spare_cores: int = 0) -> int:
    """One thread for each core, or for each of the `requests` that a store wants in flight if those are more.

    `spare_cores` are left to training, except while that waits.
    """
    pool = _lent.get()
    if spare_cores and not all(map(Future.done, _awaited[:])):
        spare_cores = 0
    return (pool and pool.setting) or max(requests, (pool.cores if pool else cores_per_rank()) - spare_cores)


def run_all(tasks: Iterable[Callable[[], _T]], threads: Callable[[], int] = thread_count) -> list[_T]:
    """Run the tasks on this thread and on helpers, and return their results in order. The first error ends the run.

    `threads` is asked again after each task. However the call ends, even by an interrupt, no task runs afterwards.
    """
    return _run(_Team(tasks, threads, _lent.get() or Pool("work")))


def run_at_once(tasks: Sequence[Callable[[], _T]], most: int) -> list[_T]:
    """Like `run_all`, for a few tasks that wait for a server. They take no helper away from a pool that is lent."""
    return _run(_Team(tasks, lambda: most, Pool("requests")))


def _run(team: "_Team[_T]") -> list[_T]:
    try:
        team.work()
        team.end()
    except BaseException:
        team.end()
        team.errors.clear()
        raise
    del team.errors[1:]
    if team.errors:
        raise team.errors.pop()
    return [result for _, result in sorted(team.results.items())]


def run_ahead(tasks: Iterable[Callable[[], _T]], *, threads: int, ahead: int) -> Generator[_T, None, None]:
    """Yield results in order, with at most `ahead` tasks begun beyond the one whose result is in use.

    Only the calling thread takes tasks from `tasks`. Closing the generator waits for those that have begun.
    """
    running: deque[Future[_T]] = deque()
    pool = Pool("ahead")
    try:
        for task in tasks:
            pool.grow(min(threads, len(running) + 1))
            running.append(pool.submit(task))
            if len(running) > ahead:
                yield running.popleft().result()
            interrupts.allow()
        while running:
            yield running.popleft().result()
    finally:
        while running:
            running.pop().cancel()
        pool.close()


class _Team(Generic[_T]):
    """The threads of one `run_all`. Each takes its own next task, and calls in helpers while there are more."""

    def __init__(self, tasks: Iterable[Callable[[], _T]], threads: Callable[[], int], pool: Pool) -> None:
        self.results: dict[int, _T] = {}
        self.errors: list[BaseException] = []
        self._tasks, self._threads = enumerate(tasks), threads
        self._pool = pool
        self._taken: deque[tuple[int, Callable[[], _T]]] = deque()
        self._turn = threading.RLock()
        self._called = 0
        self._departures: list[threading.Event] = []  # of the helpers that have come
        self._has_ended = False

    def work(self) -> None:
        while item := self._next_task():
            self.results[item[0]] = item[1]()

    def end(self) -> None:
        """A helper that has not come yet is not awaited, so a pool that is busy elsewhere holds nobody up."""
        self._has_ended = True
        with suppress(RuntimeError):
            self._turn.release()  # in case an interrupt has skipped that
        for departure in self._departures:
            departure.wait()
        if self._pool is not _lent.get():
            self._pool.close()

    def _help(self) -> None:
        self._departures.append(departure := threading.Event())
        try:
            self.work()
        except BaseException as error:
            self._has_ended = True
            self.errors.append(error)
        finally:
            departure.set()

    def _next_task(self) -> tuple[int, Callable[[], _T]] | None:
        with self._turn:
            if self._has_ended:
                return None
            item = self._taken.popleft() if self._taken else next(self._tasks, None)
            while item and self._called + 1 < self._threads() and (following := next(self._tasks, None)):
                self._taken.append(following)
                self._called += 1
                if self._pool.grow(self._called):
                    self._pool.submit(self._help)
            return item


class BackgroundLog(Pool):
    """Logs for the thread that saves, which must never wait long for a log handler.

    A signal handler that waits for a save may have interrupted the main thread while that holds the log's lock.
    """

    PATIENCE = 1.0

    def __init__(self) -> None:
        super().__init__("log")
        self.grow(1)

    def say(self, level: int, message: str) -> None:
        logger = logging.getLogger("mindformers_ckpt")
        if logger.getEffectiveLevel() <= level:
            futures.wait([self.submit(lambda: logger.log(level, "%s", message))], self.PATIENCE)
