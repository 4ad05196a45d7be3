"""The interface through which a `Saver` writes, and its implementation for the root."""

import logging
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

from mindformers_ckpt.engine.attempt import Attempt
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.link import Link
from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.planner import AgreedSave
from mindformers_ckpt.engine.save.protocol import Follower, Outcome
from mindformers_ckpt.engine.save.rank_files import Payload, RankFiles
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.engine.state import Transfer
from mindformers_ckpt.errors import CheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Progress
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import BackgroundLog, Pool, lend_core_until


@dataclass
class Write:
    """One save on its way to one destination."""

    save: AgreedSave
    progress: Progress
    handle: SaveHandle
    started: float  # by `time.perf_counter`, when the user called `save`
    snapshot: Snapshot | None = None  # if the destination has memory of its own for that
    error: Exception | None = None  # why the destination cannot take this save


class Destination(ABC):
    """A place that saves go to. The training thread makes these calls, and each destination has a thread that writes.

    1. `new_write` and `reserve`, once the ranks have agreed on a save.
    2. `submit`, once its snapshot has begun. Destinations neither wait for each other nor fail together.
    3. `finish` and `shut_down`, at the end.
    """

    def __init__(self, name: str, folder: Location, group: Group, background_log: BackgroundLog) -> None:
        self._folder, self._group, self._say = folder, group, background_log.say
        self._thread = Pool(name)
        self._thread.grow(1)

    def new_write(self, save: AgreedSave, progress: Progress, started: float) -> Write:
        path = self._folder / paths.step_folder(progress.step)
        return Write(save, progress, SaveHandle(progress.step, path, self._group, save.attempt_id), started)

    def reserve(self, write: Write, transfer: Transfer, last_reader: SaveHandle) -> None:
        """Give the write a `snapshot` or an `error`, if the destination has its own memory."""
        return

    def submit(self, write: Write, payload: Payload | Exception) -> None:
        """Have the destination's thread carry the save out. Only the first call for a write counts."""
        self._thread.submit(partial(self.write, write, write.error or payload))

    @abstractmethod
    def write(self, write: Write, payload: Payload | Exception) -> None:
        """Carry a save out to its end, unless that has been done. An error as the payload makes it fail."""

    @abstractmethod
    def has_failed(self) -> bool:
        """Whether this rank knows of a failure that is still to be raised. Never blocks."""

    @abstractmethod
    def finish(self, *, with_others: bool) -> None:
        """Wait for the save under way, and raise if it has failed. This is a collective only `with_others`."""

    def wait_until_idle(self) -> None:
        lend_core_until(idle := self._thread.submit(lambda: None))
        idle.result()

    def shut_down(self) -> None:
        self._thread.close()


class RootDestination(Destination):
    """Writes this rank's share of each step to the root. Only rank 0 has a committer.

    Attributes:
        latest: The last save that was handed over.
    """

    def __init__(
        self, root: Location, group: Group, committer: Committer | None, link: Link, background_log: BackgroundLog
    ) -> None:
        super().__init__("save", root, group, background_log)
        self.latest: SaveHandle | None = None
        self._committer, self._link = committer, link
        self._is_outcome_unread = False  # the last save was settled with no collective

    @property
    def pending(self) -> SaveHandle | None:
        return self.latest if self.latest and not self.latest.is_settled else None

    def submit(self, write: Write, payload: Payload | Exception) -> None:
        self.latest = write.handle
        super().submit(write, payload)

    def write(self, write: Write, payload: Payload | Exception) -> None:
        save, handle, rank = write.save, write.handle, self._group.rank
        if handle.done():
            return
        own = RankFiles(
            attempt=Attempt(self._folder, save.attempt_id, save.settings.timeout, self._link),
            rank=rank,
            prefix=save.settings.prefix,
            plan=save.plan,
            payload=payload,
            extra=save.extra,
            random_state=save.random_state,
            metrics={**save.request.metrics},
        )
        own.complete_payload()
        try:
            if self._committer:
                outcome = self._committer.lead(own, write.progress, save.request.common, save.settings)
            else:
                outcome = Follower(own, save.settings.timeout).run()
        except Exception as error:  # a fault in the protocol itself, after which the others may wait for this rank
            own.cause, outcome = error, Outcome(f"{type(error).__name__}: {error}", silence=True, rank=rank)
        seconds = time.perf_counter() - write.started
        handle.cause = own.cause
        # After a silence no collective passes the failure on, so this rank has to raise it where the others do.
        handle.was_interrupted = isinstance(own.cause, InterruptedError) and not outcome.silence
        if save.request.blocking:
            handle.stall_seconds = seconds
        if not outcome.failure:
            handle.commit_seconds, handle.nbytes = seconds, outcome.nbytes
            handle.path, handle.divergence = (self._folder / outcome.folder).public, outcome.divergence
        try:
            if self._committer:
                self._committer.report(handle, outcome)
            self._log_end(handle, outcome)
        finally:
            handle.outcome.set_result(outcome)

    def has_failed(self) -> bool:
        return self.pending is not None and self.pending.failed()

    def finish(self, *, with_others: bool) -> None:
        pending = self.pending
        if pending and with_others:
            pending.wait()
        elif pending:
            pending.all_ranks_answered()
            try:
                pending.raise_if_failed()
            except CheckpointError as error:
                self._is_outcome_unread = True
                pending.settle(error)
                raise

    def unread_attempts(self) -> tuple[str, ...]:
        """The save whose outcome some rank may not have read yet, unless all ranks have met since."""
        last = self.latest
        if last is None or self._group.size == 1:
            return ()
        have_met = last.is_settled and last.all_ranks_answered() and not self._is_outcome_unread
        return () if have_met else (last.attempt_id,)

    def _log_end(self, handle: SaveHandle, outcome: Outcome) -> None:
        if outcome.failure:
            self._say(logging.ERROR, f"Saving step {handle.step} failed: {outcome.failure}")
        elif self._group.rank == 0 and handle.commit_seconds:
            megabytes, seconds = outcome.nbytes / 1e6, handle.commit_seconds
            self._say(
                logging.INFO,
                f"Saved step {handle.step} to {handle.path}: stall {handle.stall_seconds:.3f} s, committed after "
                f"{seconds:.3f} s, {megabytes:.1f} MB at {megabytes / seconds:.1f} MB/s",
            )
            if outcome.divergence:
                self._say(
                    logging.ERROR,
                    f"THE RUN HAS DIVERGED: in step {handle.step}, {outcome.divergence}. {handle.path} is marked, "
                    "and displaces no healthy step. A resume passes over it.",
                )
