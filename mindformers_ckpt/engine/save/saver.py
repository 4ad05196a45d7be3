"""The training thread's side of a root: it takes one snapshot for each save, and hands that to its destinations."""

import os
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from mindformers_ckpt.engine.collectives import gather, together
from mindformers_ckpt.engine.deferred import Deferred
from mindformers_ckpt.engine.events import Events, Listeners
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.link import Link
from mindformers_ckpt.engine.load.fallback import load
from mindformers_ckpt.engine.load.loader import Loaded, LoadRequest
from mindformers_ckpt.engine.save.base_weights import BaseWeights
from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.engine.save.copy_check import warn_of_differing_copies
from mindformers_ckpt.engine.save.destination import Destination, RootDestination, Write
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.planner import AgreedSave, Planner
from mindformers_ckpt.engine.save.rank_files import Payload
from mindformers_ckpt.engine.save.settings import SaveRequest, SaveSettings
from mindformers_ckpt.engine.save.staging import Stager
from mindformers_ckpt.engine.save.streaming import StreamedTensors
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.engine.visibility import preflight
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, SaveFailedError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Lineage, Progress, Summary
from mindformers_ckpt.formats.native.rank_writer import stamp
from mindformers_ckpt.layout.dtypes import count_bytes
from mindformers_ckpt.store.location import Location, PathLike, locate
from mindformers_ckpt.threads import BackgroundLog, Pool

if TYPE_CHECKING:
    from mindformers_ckpt.engine.tiers.destination import LocalDestination


class SaveCall(Deferred[tuple[SaveRequest, LocalState]]):
    """What one rank has passed to `save` or `prepare`. It is filled in a `with` block, where the call is made."""

    def __init__(self, step: object, *, local_only: bool) -> None:
        super().__init__()
        self.step, self.local_only = step if type(step) is int else None, local_only
        self.started = time.perf_counter()


class Saver:
    """Saves one rank's share of a job to the root, the local tier or both, and resumes from them.

    Only the training thread calls it, and every rank makes the same calls in the same order:

    1. `open` locks the root and connects the ranks.
    2. `resume` loads the best step of any destination, after `wait_before_load`.
    3. `new_call` waits for the last save, and the call is then filled and passed to `save` or `prepare`.
    4. `fence` waits until the tensors may change again, and `wait` until the saves have ended.
    5. `close` finishes them and unlocks the root. Call it even if `open` has failed.

    An interrupt may strike anywhere in here, so what belongs together is assigned in one statement.
    """

    def __init__(self, root: Location, group: Group, settings: SaveSettings, base: BaseWeights | None = None) -> None:
        self.root, self.group, self.settings = root, group, settings
        self.local: LocalDestination | None = None
        self._base = base
        self._log, self._link = BackgroundLog(), Link(group)
        self._events = Events(root, settings.listeners if group.rank == 0 else Listeners())
        self._committer = Committer(root, self._log, self._events) if group.rank == 0 else None
        self._planner = Planner(group, base, self._committer)
        self._to_root = RootDestination(root, group, self._committer, self._link, self._log)
        self._helpers = Pool("write", settings.threads, group.size)
        self._stager = Stager(self._helpers, root.store.limits.part_bytes)
        self._process = os.getpid()
        self._is_closed = self._has_shut_down = False

    @property
    def latest(self) -> SaveHandle | None:
        """The last save to the root."""
        return self._to_root.latest

    @property
    def pending(self) -> SaveHandle | None:
        """The same, until every rank knows how it has ended."""
        return self._to_root.pending if os.getpid() == self._process else None

    @property
    def position(self) -> Lineage | None:
        """On rank 0, the commit that the next one descends from. A later `Saver` of the root may take it up."""
        return self._committer.run.parent if self._committer else None

    def open(self, local: Location | None = None, position: Lineage | None = None) -> None:
        """Collective. `local` is the folder of the local tier, if there is one."""

        def claim() -> None:
            self._events.open()
            if self._committer:
                self._committer.open()
                self._committer.run.parent = position or self._committer.run.parent

        together(self.group, claim)
        preflight(self.root, self.group, self.settings.timeout)
        self._link.open()
        if local is not None:
            from mindformers_ckpt.engine.tiers.destination import LocalDestination  # which few jobs need

            self.local = LocalDestination(
                local, self.root, self.group, self.settings, self._committer, self._link, self._helpers, self._log
            )

    def use_settings(self, settings: SaveSettings) -> None:
        """Change how later saves are made. The threads and the listeners stay as they are."""
        self.settings = settings

    def continue_from(self, folder: Location, summary: Summary | None) -> None:
        """Make the next save the child of a step that was loaded in full."""
        if self._committer:
            with self._committer.turn:
                self._committer.run.continue_from(folder, summary)

    def wait_before_load(self) -> None:
        """Collective. Finish the saves under way. A local one that has failed is no reason not to load."""
        self._check_open()
        if self.pending:
            self.pending.wait()
        self.wait_for_local(raises=False)

    def resume(self, request: Deferred[LoadRequest], path: PathLike | None) -> Loaded | None:
        """Collective. Load the best step of `path`, or of the job's own destinations, and carry on from it."""
        local = self.local if self.local and (path is None or self._is_own_root(path)) else None
        try:
            loaded = load(self.group, request, local)
        except CheckpointError as error:
            self._events.emit_failure("resume_failed", error)
            raise
        continued = loaded if loaded and loaded.continues_run else None
        is_local = continued is not None and continued.report.tier != "root"
        if continued and continued.summary and is_local:
            self.continue_from(self.root / paths.step_folder(continued.summary.progress.step), continued.summary)
        elif continued:
            self.continue_from(locate(continued.report.path), continued.summary)
        elif loaded is None and self._committer:
            with self._committer.turn:
                self._committer.run.start_fresh()

        if local and (continued or loaded is None):
            local.carry_on(continued.summary if continued and is_local else None)
        elif self.local and continued and self._is_own_root(locate(continued.report.path).parent):
            self.local.go_back()
        if self._base:
            self._base.follow(continued.summary.progress.base if continued and continued.summary else None)
        if loaded:
            self._events.emit_resume(loaded.report)
        return loaded

    def new_call(self, step: object = None, *, local_only: bool = False) -> SaveCall:
        """Wait for the last save to the root to end, unless the new one goes only to the local tier."""
        call = SaveCall(step, local_only=local_only and self.local is not None)
        self._check_open()
        if self.pending and not call.local_only and not self.pending.all_ranks_answered():
            self.pending.wait()  # which raises, before the caller can come to a collective
        return call

    def save(self, call: SaveCall) -> SaveHandle:
        """Collective. Return the handle of the last destination that the save goes to."""
        try:
            return self._helpers.lend(partial(self._save, call))
        except CheckpointError as error:
            if not isinstance(error, SaveFailedError):  # which was reported when that save ended
                self._events.emit_failure("save_failed", error, call.step)
            raise
        finally:
            call.clear()

    def prepare(self, call: SaveCall) -> None:
        """Collective. Do all that a first save has to do besides copying, and raise whatever would make it fail."""
        try:
            self._helpers.lend(partial(self._prepare, call))
        finally:
            call.clear()

    def fence(self) -> None:
        self._stager.wait_until_copied()

    def has_failed(self) -> bool:
        return os.getpid() == self._process and any(one.has_failed() for one in self._destinations())

    def wait(self) -> None:
        """Collective. Return once every save is committed, and the last local one is copied."""
        if self.pending:
            self.pending.wait()
        self.wait_for_local(raises=True)

    def wait_for_local(self, *, raises: bool) -> None:
        if self.local and self.local.is_busy and not self._has_shut_down and os.getpid() == self._process:
            self._await_silent_ranks()
            self.local.wait(raises=raises)

    def close(self, *, with_others: bool) -> None:
        """Finish the saves under way. Unless `with_others`, use no collective: the others may not come.

        Only a job whose ranks all come here, with every save committed, clears its local folder. If this is
        interrupted, calling it again does the rest.
        """
        if self._has_shut_down or os.getpid() != self._process:
            return
        self._is_closed = True
        can_meet = with_others and (self.latest is None or self.latest.all_ranks_answered())
        failures: list[CheckpointError] = []
        for destination in self._destinations():
            try:
                destination.finish(with_others=can_meet and not failures)
            except CheckpointError as error:
                failures.append(error)
        try:
            if self.local and can_meet and not failures:
                self._to_root.wait_until_idle()
                self._stager.forget_last()
                self.local.clear_up()
        except CheckpointError as error:
            failures.append(error)
        self._shut_down()
        if failures:
            raise failures.pop()

    def _destinations(self, *, local_only: bool = False) -> list[Destination]:
        """List the destinations, the nearest first."""
        nearer: list[Destination] = [self.local] if self.local else []
        return nearer if local_only else [*nearer, self._to_root]

    def _check_open(self) -> None:
        if self._is_closed:
            raise InvalidArgumentError(f"the Checkpointer of {self.root} is closed")
        if os.getpid() != self._process:
            raise InvalidArgumentError(f"the Checkpointer of {self.root} belongs to the process that forked this one")
        self._await_silent_ranks()

    def _await_silent_ranks(self) -> None:
        """Raise unless a rank that gave no word in the last save is back, since a collective would wait for it."""
        if self.latest and self.latest.is_settled and not self.latest.all_ranks_answered():
            self._link.roll_call(self.latest.attempt_id, self.settings.timeout)

    def _is_own_root(self, path: PathLike) -> bool:
        """Collective, so that all ranks take the same way."""
        answers = gather(self.group, lambda: [self.root.locate(path).resolve() == self.root.resolve()], 1)
        return bool(answers.all())

    def _agree(self, call: SaveCall, *, compare_replicas: bool) -> tuple[AgreedSave, LocalState]:
        pending = None if call.local_only else self.pending
        save, state = self._planner.agree(call.get, self.settings, pending, compare_replicas=compare_replicas)
        self._stager.make_way(save.plan, is_buffer_idle=not call.local_only)
        return save, state

    def _save(self, call: SaveCall) -> SaveHandle:
        save, state = self._agree(call, compare_replicas=True)
        if self.local:
            self.local.make_way(save.attempt_id, raises=call.local_only)
        destinations, progress = self._destinations(local_only=call.local_only), self._progress(save)
        writes = [destination.new_write(save, progress, call.started) for destination in destinations]
        handle = writes[-1].handle
        if save.request.blocking and not self.local:
            self._to_root.write(writes[0], StreamedTensors(save.plan, state))
            self._to_root.latest = handle
            return _waited_for(handle)

        hand_over = partial(_submit, destinations, writes)
        try:
            for destination, write in zip(destinations, writes, strict=True):
                destination.reserve(write, state.transfer, handle)
            payload = self._stager.stage(writes, state, hand_over)
            handle.stall_seconds = time.perf_counter() - call.started
            hand_over(payload)
        except BaseException:
            hand_over(InterruptedError("the save was interrupted"))  # the other ranks await a receipt
            self.fence()
            raise
        if save.request.blocking:
            handle.wait()
            handle.stall_seconds = time.perf_counter() - call.started
        return handle

    def _prepare(self, call: SaveCall) -> None:
        save, state = self._agree(call, compare_replicas=False)
        reported = warn_of_differing_copies(self.group, save.plan, state)
        largest_file = together(self.group, partial(self._rehearse, save, state, reported))
        preflight(self.root, self.group, self.settings.timeout, largest_file)
        if self.local:
            self.local.make_way(None, raises=False)
            self.local.prepare(save, state)

    def _rehearse(self, save: AgreedSave, state: LocalState, reported: list[str]) -> int:
        """Returns the size of this rank's largest file."""
        plan, metadata = save.plan, stamp(save.attempt_id, self.group.rank)
        largest = max((file.data_start(metadata) + file.data_bytes for file in plan.layouts.values()), default=0)
        if self._committer:
            self._committer.note_reported(reported)
            self._committer.index_writer(plan.assignment, self.settings)
            self._committer.check_room(sum(count_bytes(t.dtype, t.shape) for t in plan.assignment.job.tensors))
        if not (save.request.blocking or self.local):
            snapshot, settings = self._stager.buffer_for(plan, state), self.settings
            snapshot.rehearse(state, overlap=settings.overlap, in_background=settings.prepares_in_background)
        return largest

    def _progress(self, save: AgreedSave) -> Progress:
        request = save.request
        return Progress(
            step=request.step,
            consumed_samples=request.consumed_samples,
            global_batch_size=request.global_batch_size,
            pinned=request.pin,
            base=self._base.record if self._base and request.trainable_only else None,
            runtime=save.runtime,
            skipped_samples=request.skipped_samples,
        )

    def _shut_down(self) -> None:
        for destination in self._destinations():
            destination.shut_down()
        self._stager.release()
        if self.local:
            self.local.release()
        self._link.close()
        self._helpers.close()
        if self._committer:
            self._committer.release(keep=self._to_root.unread_attempts())
        self._log.close(BackgroundLog.PATIENCE)
        self._events.close(self.settings.timeout)  # with the root unlocked, so that no hook keeps a restart waiting
        self._has_shut_down = True


def _submit(destinations: list[Destination], writes: list[Write], payload: Payload | Exception) -> None:
    for destination, write in zip(destinations, writes, strict=True):
        destination.submit(write, payload)


def _waited_for(handle: SaveHandle) -> SaveHandle:
    """An interrupt that the save turned into a receipt is raised once all ranks know of it."""
    if isinstance(handle.cause, Exception | None):
        handle.wait()
        return handle
    with suppress(CheckpointError):
        handle.wait()
    raise handle.cause
