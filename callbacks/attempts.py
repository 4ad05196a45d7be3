"""Which failed saves training outlives. Every rank learns of a failure in the same call, so all count alike."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mindformers_ckpt.checkpointer import Checkpointer
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.errors import CheckpointError, CommunicationError

logger = logging.getLogger("mindformers_ckpt")

MAX_FAILURES_IN_A_ROW = 3


class SaveAttempts:
    """Starts saves and follows each to its end. `on_failure` is told of those that training outlives."""

    def __init__(self, checkpointer: Checkpointer, first_step: int | None, on_failure: Callable[[], None]) -> None:
        """`first_step` is the step that needs no save, if there is one."""
        self._checkpointer, self._on_failure = checkpointer, on_failure
        self._committed_step = first_step
        self._pending: SaveHandle | None = None
        self._failures = 0

    def save(self, step: int, start: Callable[[], SaveHandle]) -> None:
        """Start a save during training. Only the third failure in a row is raised."""
        began = time.perf_counter()
        self.settle()
        waited = time.perf_counter() - began
        if step != self._committed_step:
            with self._counting_failure(MAX_FAILURES_IN_A_ROW):
                self._pending = start()
                self._pending.stall_seconds += waited

    def save_last(self, step: int, start: Callable[[], SaveHandle]) -> None:
        """Return once `step` is committed, or raise. It gets an attempt of its own, whatever failed before."""
        with self._counting_failure(limit=None):
            self._wait()
        if step != self._committed_step:
            self._pending = start()
            self._wait()

    def save_locally(self, start: Callable[[], SaveHandle], *, wait: bool = False) -> None:
        """Start a save to the local tier. Its failure is logged, and neither ends training nor counts for the root."""
        self._checkpointer.wait_for_local()
        try:
            start()
        except CommunicationError:
            raise
        except CheckpointError as error:
            logger.error("A local save could not start: %s", error)
        if wait:
            self._checkpointer.wait_for_local()

    def has_failed(self) -> bool:
        """Whether this rank knows by now that the save to the root has failed."""
        pending = self._checkpointer.pending
        return pending is not None and pending.failed()

    def settle(self) -> None:
        """Wait for the save under way, and count it if it failed."""
        with self._counting_failure(MAX_FAILURES_IN_A_ROW):
            self._wait()

    def _wait(self) -> None:
        if unknown := self._checkpointer.pending:  # after an interrupt, its handle may never have arrived here
            unknown.wait()
        if self._pending:
            self._pending.wait()
            self._committed_step, self._failures = self._pending.step, 0
            self._pending = None

    @contextmanager
    def _counting_failure(self, limit: int | None) -> Iterator[None]:
        try:
            yield
        except CommunicationError:
            raise  # the ranks can no longer agree on anything
        except CheckpointError as error:
            self._pending = None
            self._failures += 1
            if limit is not None and self._failures >= limit:
                error.args = (f"{self._failures} saves in a row have failed. The last one: {error}",)
                raise
            logger.error("A save failed (%d in a row), and will be tried again: %s", self._failures, error)
            self._on_failure()
