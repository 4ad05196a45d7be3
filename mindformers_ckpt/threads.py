"""Threads that still take work while the interpreter exits, which the standard executors do not."""

import logging
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")


class Worker:
    def __init__(self, name: str, threads: int = 1) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._threads = [threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        self._jobs.put((job, future))
        return future

    def close(self, patience: float | None = None) -> None:
        """Returns once the jobs that were submitted have ended. It may be called again."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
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
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        return True


class Announcer(Worker):
    """Logs for the thread that saves, which must never wait long for a log handler.

    A signal handler that waits for a save may have interrupted the main thread while that holds the log's lock.
    """

    PATIENCE = 1.0

    def __init__(self) -> None:
        super().__init__("mfckpt-log")

    def say(self, level: int, message: str) -> None:
        logger = logging.getLogger("mindformers_ckpt")
        if logger.getEffectiveLevel() <= level:
            futures.wait([self.submit(lambda: logger.log(level, "%s", message))], self.PATIENCE)
