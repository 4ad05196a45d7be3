"""The thread that keeps a claim in storage alive: a root's lock, or a reader's hold."""

import threading
from collections.abc import Callable

from mindformers_ckpt.threads import Pool


class Heartbeat:
    """Calls `beat` at intervals on a thread of its own, until that returns False or the owner calls `stop`.

    The owner's thread calls `start` once, and `stop` any number of times. Each claim has its own heartbeat, so that a
    store that hangs cannot let the claims in another lapse.
    """

    def __init__(self, name: str, seconds: float, beat: Callable[[], bool]) -> None:
        self._seconds, self._beat = seconds, beat
        self._thread, self._stopped = Pool(name), threading.Event()

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def start(self) -> None:
        if self._thread.grow(1):
            self._thread.submit(self._run)

    def stop(self) -> None:
        """Return once no beat is under way."""
        self._stopped.set()
        self._thread.close()

    def _run(self) -> None:
        while not self._stopped.wait(self._seconds) and self._beat():
            pass
