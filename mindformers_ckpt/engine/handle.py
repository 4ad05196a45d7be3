"""A save under way."""

from concurrent.futures import Future
from pathlib import Path

from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.meeting import together
from mindformers_ckpt.engine.protocol import Outcome
from mindformers_ckpt.errors import CheckpointError, SaveFailedError


class SaveHandle:
    def __init__(self, step: int, path: Path, group: Group, attempt_id: str) -> None:
        self.step = step
        self.path = path
        self.attempt_id = attempt_id
        self.stall_seconds = 0.0  # how long training has waited for this save
        self.commit_seconds: float | None = None  # from the call of `save`
        self.nbytes: int | None = None  # of all ranks
        self.outcome: Future[Outcome] = Future()
        self.cause: Exception | None = None
        self.is_settled = False  # every rank knows how it ended
        self._group = group
        self._error: CheckpointError | None = None

    def done(self) -> bool:
        """Whether the save has ended, either way. Never blocks, and is not a collective."""
        return self.outcome.done()

    def failed(self) -> bool:
        """Whether this rank knows by now that the save failed. Never blocks, and is not a collective."""
        return self.done() and self.outcome.result().failure is not None

    def wait(self) -> Path:
        """Return the step's folder once it is committed, or raise. Every rank must call this."""
        if not self.is_settled:
            try:
                if self.is_safe_to_meet():
                    together(self._group, self.raise_if_failed)
                self.raise_if_failed()
            except CheckpointError as error:
                self.settle(error)
            else:
                self.settle(None)
        if self._error:
            raise self._error
        return self.path

    def is_safe_to_meet(self) -> bool:
        """Blocks until the end. After a rank's silence a collective could hang, so all ranks skip it."""
        return not self.outcome.result().silence

    def raise_if_failed(self) -> None:
        if failure := self.outcome.result().failure:
            raise SaveFailedError(f"saving step {self.step} to {self.path.parent} failed: {failure}") from self.cause

    def settle(self, error: CheckpointError | None) -> None:
        self.is_settled, self._error = True, error
