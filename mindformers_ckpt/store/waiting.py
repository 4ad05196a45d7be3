"""Outlasting errors that pass, and waiting for what another host has written."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from mindformers_ckpt import interrupts
from mindformers_ckpt.store.interface import NotFoundError

_T = TypeVar("_T")

PAUSES = (0.01, 0.1, 0.5, 1, 2, 4, 8)  # seconds between tries
_jitter = random.SystemRandom()  # ranks that were throttled together must not come back together


def retried(request: Callable[[], _T], passes: Callable[[Exception], bool], retries: int = len(PAUSES)) -> _T:
    """Make a request until it gives no error of a passing kind, or the retries are used up."""
    for number in range(retries):
        try:
            return request()
        except Exception as error:
            if not passes(error):
                raise
        interrupts.allow()
        time.sleep(PAUSES[min(number, len(PAUSES) - 1)] * _jitter.uniform(0.5, 1.5))
    return request()


def polls(timeout: float, longest_pause: float = 0.25, shortest_pause: float = 0.001) -> Iterator[None]:
    """Yields at once, then at growing intervals, and once more when the time is up."""
    start = time.monotonic()
    yield
    while (elapsed := time.monotonic() - start) < timeout:
        time.sleep(min(shortest_pause + elapsed / 16, longest_pause, timeout - elapsed))
        yield


def once_visible(action: Callable[[], _T], timeout: float) -> _T:
    """On NFS a folder that another host has just made can stay unseen for a while."""
    for _ in polls(timeout):
        with suppress(NotFoundError):
            return action()
    return action()
