"""Spaces out the writes of a large job's ranks, so that together they stay within a bucket's request rate."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from mindformers_ckpt.store.interface import IOLimits

_MULTIPART_REQUESTS = 3  # to begin an upload, send its header and complete it


class Pace:
    """One rank's turns to write, which all its threads share."""

    def __init__(self, delay: float, interval: float) -> None:
        self._next_turn, self._interval = time.monotonic() + delay, interval
        self._lock = threading.Lock()

    def wait(self) -> None:
        with self._lock:
            now = time.monotonic()
            turn = max(now, self._next_turn)
            self._next_turn = turn + self._interval
        time.sleep(turn - now)


_current: ContextVar[Pace | None] = ContextVar("pace", default=None)


@contextmanager
def paced(pace: Pace | None) -> Iterator[None]:
    """Apply a pace to the writes that this thread and its helpers make."""
    token = _current.set(pace)
    try:
        yield
    finally:
        _current.reset(token)


def wait_for_turn() -> None:
    if pace := _current.get():
        pace.wait()


def needs_pace(limits: IOLimits, ranks: int) -> bool:
    """Whether the requests that the ranks send first could exceed the rate. Later ones have to wait for their bytes."""
    return 2 * ranks * limits.requests > limits.writes_per_second


def write_interval(limits: IOLimits, ranks: int, job_bytes: int, own_files: Sequence[int]) -> float:
    """The seconds between the writes of a rank whose files have these sizes.

    A rank gets as large a share of the rate as it has of the job's requests, so one that writes much is not the last.
    """
    overhead = sum(_MULTIPART_REQUESTS if nbytes > limits.part_bytes else 1 for nbytes in own_files)
    own = overhead + sum(own_files) / limits.part_bytes
    total = ranks * overhead + job_bytes / limits.part_bytes
    return total / own / limits.writes_per_second
