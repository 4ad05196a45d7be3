"""The training thread's side of saving: it owns the threads and the snapshot, and hands each save over."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from mindformers_ckpt.engine.collectives import together
from mindformers_ckpt.engine.events import Events, Listeners
from mindformers_ckpt.engine.gc_pause import collector_paused
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.link import Link
from mindformers_ckpt.engine.save.base_weights import BaseWeights
from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.engine.save.copy_check import warn_of_differing_copies
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.plan import RankPlan
from mindformers_ckpt.engine.save.planner import AgreedSave, Collect, Planner
from mindformers_ckpt.engine.save.rank_files import Payload
from mindformers_ckpt.engine.save.settings import SaveSettings
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.engine.save.streaming import StreamedTensors
from mindformers_ckpt.engine.save.writing import StepWriter
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.engine.visibility import preflight
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Summary
from mindformers_ckpt.formats.native.rank_writer import stamp
from mindformers_ckpt.layout.dtypes import count_bytes
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import BackgroundLog, Pool


class Saver:
    """An interrupt may strike anywhere in here, so what belongs together is assigned in one statement."""

    def __init__(self, root: Location, group: Group, settings: SaveSettings, base: BaseWeights | None) -> None:
        """Call `open` next, and `close` in the end, even if `open` fails."""
        self.settings = settings
        self._background_log = BackgroundLog()
        self.events = Events(root, settings.listeners if group.rank == 0 else Listeners())
        self.committer = Committer(root, self._background_log, self.events) if group.rank == 0 else None
        self.latest: SaveHandle | None = None
        self._root, self._group = root, group
        self._planner = Planner(group, base, self.committer)
        self._link = Link(group)
        self._writer = StepWriter(root, group.rank, self.committer, base, self._background_log, self._link)
        self._process = os.getpid()
        self._is_closed = self._has_shut_down = False
        self._snapshot: Snapshot | None = None
        self._background, self._helpers = Pool("save"), Pool("write", settings.threads, group.size)
        self._background.grow(1)

    def open(self) -> None:
        def claim() -> None:
            self.events.open()
            if self.committer:
                self.committer.open()

        together(self._group, claim)
        preflight(self._root, self._group, self.settings.timeout)
        self._link.open()

    @property
    def pending(self) -> SaveHandle | None:
        is_pending = self.latest and not self.latest.is_settled and os.getpid() == self._process
        return self.latest if is_pending else None

    def check_open(self) -> None:
        if self._is_closed:
            raise InvalidArgumentError(f"the Checkpointer of {self._root} is closed")
        if os.getpid() != self._process:
            raise InvalidArgumentError(f"the Checkpointer of {self._root} belongs to the process that forked this one")
        if self.latest and self.latest.is_settled and not self.latest.all_ranks_answered():
            self._link.roll_call(self.latest.attempt_id, self.settings.timeout)

    def continue_from(self, folder: Location, summary: Summary | None) -> None:
        if self.committer:
            self.committer.continue_from(folder, summary)

    @collector_paused()
    def prepare(self, collect: Collect) -> None:
        """Do all that a first save would have to do besides copying, and raise whatever would make it fail."""
        save, state = self._helpers.lend(partial(self._agree, collect, compare_replicas=False))
        plan = save.plan
        reported = warn_of_differing_copies(self._group, plan, state)

        def check() -> int:
            metadata = stamp(save.attempt_id, self._group.rank)
            largest = max((file.data_start(metadata) + file.data_bytes for file in plan.layouts.values()), default=0)
            if self.committer:
                self.committer.note_reported(reported)
                self.committer.index_writer(plan.assignment, self.settings)
                self.committer.check_room(sum(count_bytes(t.dtype, t.shape) for t in plan.assignment.job.tensors))
            if not save.request.blocking:
                self._helpers.lend(
                    partial(self._snapshot_for(plan, state).rehearse, state, overlap=self.settings.overlap)
                )
            return largest

        preflight(self._root, self._group, self.settings.timeout, together(self._group, check))

    @collector_paused()
    def save(self, collect: Collect) -> SaveHandle:
        return self._helpers.lend(partial(self._save, collect))

    def fence(self) -> None:
        if self._snapshot and self.latest:
            started = time.perf_counter()
            if self._snapshot.wait_until_copied():
                self.latest.stall_seconds += time.perf_counter() - started

    def close(self, *, with_others: bool) -> None:
        """Finish the save under way. Unless `with_others`, use no collective: the others may not come.

        If this is interrupted, calling it again does the rest.
        """
        if self._has_shut_down or os.getpid() != self._process:
            return
        self._is_closed = True
        pending = self.pending
        try:
            if pending and with_others:
                pending.wait()
            elif pending:
                pending.all_ranks_answered()
                pending.raise_if_failed()
        except CheckpointError as error:
            self._shut_down()
            if pending:
                pending.settle(error)
            raise
        self._shut_down()

    def _shut_down(self) -> None:
        self._background.close()
        self._link.close()
        self._helpers.close()
        self._background_log.close(BackgroundLog.PATIENCE)
        self._drop_snapshot()
        if self.committer:
            # Unless all ranks have met since, some may not have read the last outcome yet.
            last = self.latest
            is_unread = last and self._group.size > 1 and not (last.is_settled and last.all_ranks_answered())
            self.committer.release(keep=(last.attempt_id,) if last and is_unread else ())
        self.events.close(self.settings.timeout)  # with the root unlocked, so that no hook keeps a restart waiting
        self._has_shut_down = True

    def _agree(self, collect: Collect, *, compare_replicas: bool = True) -> tuple[AgreedSave, LocalState]:
        self.check_open()
        save, state = self._planner.agree(collect, self.settings, self.pending, compare_replicas=compare_replicas)
        if self._snapshot and self._snapshot.plan is not save.plan:
            self._drop_snapshot()  # so that two never exist together
        return save, state

    def _save(self, collect: Collect) -> SaveHandle:
        started = time.perf_counter()
        save, state = self._agree(collect)
        step = save.request.step
        handle = SaveHandle(step, self._root / paths.step_folder(step), self._group, save.attempt_id)
        write = partial(self._writer.write, save, handle, started)
        if save.request.blocking:
            write(StreamedTensors(save.plan, state))
            self.latest = handle
            return _waited_for(handle)

        def hand_over(payload: Payload | Exception) -> None:
            """Only the first call counts."""
            self._background.submit(partial(write, payload))

        try:
            self.latest = handle
            payload = self._take_snapshot(save.plan, state, hand_over)
            handle.stall_seconds = time.perf_counter() - started
            hand_over(payload)
        except BaseException:
            hand_over(InterruptedError("the save was interrupted"))  # the other ranks await a receipt
            self.fence()
            raise
        return handle

    def _snapshot_for(self, plan: RankPlan, state: LocalState) -> Snapshot:
        chunk_bytes = self._root.store.limits.part_bytes
        self._snapshot = self._snapshot or Snapshot(plan, state.transfer, self._helpers, chunk_bytes)
        return self._snapshot

    def _drop_snapshot(self) -> None:
        if self._snapshot:
            self._snapshot.forget_last_copy()
        self._snapshot = None

    def _take_snapshot(
        self, plan: RankPlan, state: LocalState, hand_over: Callable[[Payload], None]
    ) -> Snapshot | Exception:
        try:
            snapshot = self._snapshot_for(plan, state)
            if self.settings.overlap:
                snapshot.start(state)
            else:
                snapshot.take(state, partial(hand_over, snapshot))
            return snapshot
        except Exception as error:
            return error  # the other ranks have moved on, so this has to go through the folder


def _waited_for(handle: SaveHandle) -> SaveHandle:
    """An interrupt that the save turned into a receipt is raised once all ranks know of it."""
    if isinstance(handle.cause, Exception | None):
        handle.wait()
        return handle
    with suppress(CheckpointError):
        handle.wait()
    raise handle.cause
