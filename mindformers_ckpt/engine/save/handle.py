"""A save under way."""

from concurrent import futures
from contextlib import suppress

from mindformers_ckpt import interrupts
from mindformers_ckpt.engine.collectives import together
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.save.protocol import Outcome
from mindformers_ckpt.errors import CheckpointError, CommunicationError, SaveFailedError
from mindformers_ckpt.store.location import Location, PublicPath
from mindformers_ckpt.threads import lend_core_until


class SaveHandle:
    """A save that is under way or has ended, as `save` returns it. The attributes are final once it has ended.

    Attributes:
        step: The step that is being saved.
        path: The checkpoint's folder. A diverged checkpoint never replaces a healthy one of the same step, and gets a
            `kept_` folder instead.
        stall_seconds: How long training has waited for this save, in `save` and in `fence`.
        commit_seconds: The time from the call of `save` to the commit, or None if there has been none.
        nbytes: The size of all ranks' tensor files, or None if there has been no commit.
        divergence: What is not finite in the checkpoint, or None if it is healthy.

    Example:
        >>> with Checkpointer("ckpt") as ckpt:
        ...     handle = ckpt.save(200, stages, optimizer)
        ...     folder = handle.wait()
        >>> handle.done(), handle.failed()
        (True, False)
    """

    def __init__(self, step: int, path: Location, group: Group, attempt_id: str) -> None:
        self.step = step
        self.path = path.public
        self.attempt_id = attempt_id
        self.stall_seconds = 0.0
        self.commit_seconds: float | None = None
        self.nbytes: int | None = None
        self.divergence: str | None = None
        self.outcome: futures.Future[Outcome] = futures.Future()
        self.cause: BaseException | None = None
        self.was_interrupted = False  # `save` raised in place of returning this, so its failure is no news
        self.is_settled = False  # every rank knows how it ended
        self._group = group
        self._error: CheckpointError | None = None

    def done(self) -> bool:
        """Return whether the save has ended, either way. This never blocks, and one rank may call it alone."""
        return self.outcome.done()

    def failed(self) -> bool:
        """Return whether this rank knows that the save failed. This never blocks, and one rank may call it alone."""
        return self.done() and self.outcome.result().failure is not None and not self.was_interrupted

    @interrupts.holding_signals
    def wait(self) -> PublicPath:
        """Return the checkpoint's folder once it is committed. Every rank must call this.

        Raises:
            SaveFailedError: There was no commit. The error's `rank` is the lowest one that is known to be at fault.
        """
        if not self.is_settled:
            all_ranks_answered = self.all_ranks_answered()
            try:
                if all_ranks_answered:
                    together(self._group, self.raise_if_failed)
                self.raise_if_failed()
            except CheckpointError as error:
                self.settle(error)
            else:
                self.settle(None)
        if self._error:
            raise self._error
        return self.path

    def all_ranks_answered(self) -> bool:
        """Blocks until the end. After a rank's silence a collective could hang, so all ranks skip it."""
        lend_core_until(self.outcome)
        while self._group.size == 1 and not self.done():  # one of several would miss the meeting that follows
            interrupts.allow()
            with suppress(futures.TimeoutError):
                self.outcome.result(timeout=0.1)
        return not self.outcome.result().silence

    def raise_if_failed(self) -> None:
        if (outcome := self.outcome.result()).failure and not self.was_interrupted:
            message = f"saving step {self.step} to {self.path.parent} failed: {outcome.failure}"
            kind = CommunicationError if outcome.is_cut_off else SaveFailedError
            raise kind(message, step=self.step, rank=outcome.rank) from self.cause

    def settle(self, error: CheckpointError | None) -> None:
        self._error, self.is_settled = error, True
