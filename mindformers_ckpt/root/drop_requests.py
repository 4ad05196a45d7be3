"""How `prune` has the running job remove steps, so that only the holder of a root's lock ever changes its steps.

    prune      leaves an empty file for each step in the work folder, which a full disk still takes, and then rings
    the job    answers each ring by deleting it, and between two saves removes the steps and then those files

`prune` keeps ringing while it waits, and so learns if the job has died.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from mindformers_ckpt import interrupts
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.catalog import Entry
from mindformers_ckpt.root.holds import delete_notes, step_key
from mindformers_ckpt.store.interface import ConflictError, NotFoundError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.waiting import polls
from mindformers_ckpt.threads import Pool

DROP = "drop"  # the name of the ring, and the start of each request's
LISTENING_SECONDS = 5.0
ANSWER_SECONDS = 90.0  # an NFS client may remember for a minute that a name was missing


def request_for(entry: Entry) -> Location:
    return entry.folder.parent / paths.WORK / f"{DROP}~{step_key(entry.step, entry.summary)}"


def pending_requests(root: Location) -> list[Location]:
    with suppress(NotFoundError):
        return [root / paths.WORK / name for name in (root / paths.WORK).list() if name.startswith(f"{DROP}~")]
    return []


def ask_job(root: Location, entries: Iterable[Entry]) -> bool:
    """Wait until the job has dealt with the steps, or has ended. Returns False if nothing answers."""
    requests, ring = [request_for(entry) for entry in entries], root / paths.WORK / DROP
    try:
        with suppress(NotFoundError):  # a job that ends takes its work folder along
            root.store.each(_touch, requests)
            answered = time.monotonic()
            for _ in polls(float("inf"), longest_pause=1.0, shortest_pause=0.02):
                interrupts.allow()
                if not set(requests).intersection(pending_requests(root)):
                    break
                if not ring.exists():
                    _touch(ring)
                    answered = time.monotonic()
                elif time.monotonic() - answered > ANSWER_SECONDS:
                    return False
        return True
    finally:
        delete_notes([*set(requests).intersection(pending_requests(root)), ring])


class DropListener:
    """The job's side. It calls `serve` on a thread of its own, but never while the job is `busy` with the root.

    Each side sets a flag and then reads the other's. An interrupt could leave a lock taken, and so stop all saves.
    """

    def __init__(self, root: Location, serve: Callable[[], None], holds_lock: Callable[[], bool]) -> None:
        self._ring, self._serve, self._holds_lock = root / paths.WORK / DROP, serve, holds_lock
        self._listening, self._serving, self._stop = Pool("lease"), Pool("prune"), threading.Event()
        self._is_asked = self._is_busy = self._is_serving = False

    def start(self) -> None:
        if self._listening.grow(1):
            self._listening.submit(self._listen)

    def stop(self) -> None:
        self._stop.set()
        self._listening.close()
        self._serving.close()

    @contextmanager
    def busy(self) -> Iterator[None]:
        try:
            self._is_busy = True
            while self._is_serving:
                time.sleep(0.01)
            yield
        finally:
            self._is_busy = False

    def serve_if_asked(self) -> None:
        """A job that saves without a pause calls this while it is busy."""
        if self._is_asked:
            self._is_asked = False
            self._serve()

    def _listen(self) -> None:
        while not self._stop.wait(LISTENING_SECONDS):
            with suppress(StorageError):
                if self._ring.exists() and self._holds_lock():
                    delete_notes([self._ring])
                    self._is_asked = True
            if self._is_asked and not self._is_serving:
                self._serving.submit(self._serve_if_idle)

    def _serve_if_idle(self) -> None:
        try:
            self._is_serving = True
            if not self._is_busy:
                self.serve_if_asked()
        finally:
            self._is_serving = False


def _touch(file: Location) -> None:
    with suppress(ConflictError):
        file.put(b"", only_if_absent=True)
