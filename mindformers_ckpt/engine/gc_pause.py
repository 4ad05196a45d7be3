"""Keeping Python's garbage collector out of saves and loads."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A few objects per tensor would set off full collections, which take 0.1 s once MindSpore is imported.

    Put it around a call that frees those objects before it returns, or they are all visited on the way out.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
