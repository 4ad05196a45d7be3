"""Saving with a local tier. Every snapshot becomes a local step, and a full save goes on from it to the root.

The two have a thread each, and neither waits for the other or fails with it.
"""

import dataclasses
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from mindformers_ckpt.engine.collectives import from_first_rank, gather, together
from mindformers_ckpt.engine.gc_pause import collector_paused
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.load.fallback import NearerResult
from mindformers_ckpt.engine.load.loader import Loaded, Loader
from mindformers_ckpt.engine.save.base_weights import BaseWeights
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.planner import AgreedSave, Collect
from mindformers_ckpt.engine.save.protocol import Outcome
from mindformers_ckpt.engine.save.rank_files import Payload
from mindformers_ckpt.engine.save.saver import Saver
from mindformers_ckpt.engine.save.settings import SaveRequest, SaveSettings
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.engine.tiers.committing import LocalCommitter
from mindformers_ckpt.engine.tiers.copying import copy_part
from mindformers_ckpt.engine.tiers.finding import load_newest, survey
from mindformers_ckpt.engine.tiers.hosts import Hosts, wards_of
from mindformers_ckpt.engine.tiers.slot import Slot, file_sizes
from mindformers_ckpt.engine.tiers.slots import COPIED_PARTS, OWN_PARTS, Slots
from mindformers_ckpt.errors import CheckpointError, RootInUseError, SaveFailedError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Lineage
from mindformers_ckpt.formats.tensor_file.writer import FileWriter
from mindformers_ckpt.interrupts import holding_signals
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.shard import OPTIMIZER
from mindformers_ckpt.root.local_folder import LocalFolder, PartName
from mindformers_ckpt.root.local_line import LocalLine, read_standing
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import Pool


class _Kept(NamedTuple):
    """A local step that training could carry on from."""

    attempt: str
    number: int  # among this job's saves; 0 for the step that it resumed from
    has_optimizer: bool


class _LocalSave(NamedTuple):
    handle: SaveHandle
    step: _Kept
    is_only_local: bool


class _SharedSnapshot:
    """A snapshot that two saves read. Its copy is completed once, and if that fails, it fails both."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.error: Exception | None = None
        self._is_complete, self._turn = False, threading.Lock()

    def complete(self) -> None:
        with self._turn:
            try:
                if not self._is_complete:
                    self.snapshot.complete()
            except Exception as error:
                self.error = error
            self._is_complete = True
        if self.error:
            raise self.error

    def feed(self, writers: Sequence[FileWriter]) -> None:
        self.snapshot.feed(writers)

    def bytes_of(self, name: str) -> Array:
        return self.snapshot.bytes_of(name)


class TieredSaver(Saver):
    """`latest` and `pending` are the saves to the root, as in any `Saver`."""

    hosts: Hosts  # once it is open, as are the next two
    _slots: Slots
    _local_committer: LocalCommitter

    def __init__(
        self, root: Location, local: Location, group: Group, settings: SaveSettings, base: BaseWeights | None
    ) -> None:
        super().__init__(root, group, settings, base)
        self._local_path, self._has_hosts = local, False
        self._local_thread, self._stop_copying = Pool("local"), threading.Event()
        self._local_thread.grow(1)
        self._line: LocalLine | None = None  # on rank 0, once the job has begun its line of local steps
        self._has_begun = self._has_resumed = False
        self._kept: tuple[_Kept, ...] = ()  # newest first
        self._saves = self._last_in_root = 0  # the number of the last save, and of the last healthy one in the root
        self._local: _LocalSave | None = None  # the last, until all ranks know how it has ended
        self._taken: tuple[_SharedSnapshot, SaveHandle] | None = None
        self._may_overlap = True

    def open(self) -> None:
        super().open()
        folder = together(self._group, lambda: LocalFolder.of(self._local_path, self._root))
        self.hosts = hosts = Hosts(self._group, folder, self._root, self.settings.timeout)
        self._slots, self._local_committer, self._has_hosts = (
            Slots(hosts, self._helpers),
            LocalCommitter(hosts),
            True,
        )

    def has_local_steps(self) -> bool:
        """Collective. Whether some host has a local step that carries the root on."""
        return survey(self.hosts, self._root).has_work

    def load_newest(self, loader: Loader, overwritten: set[str]) -> NearerResult:
        return load_newest(self.hosts, loader, overwritten)

    def carry_on(self, loaded: Loaded | None) -> None:
        """After a resume of this root. From now on, no other local step counts than the one that was loaded."""
        self.wait_for_root()
        summary = loaded.summary if loaded and loaded.report.tier != "root" else None
        if summary:
            self.continue_from(self._root / paths.step_folder(summary.progress.step), summary)
        elif not loaded and self.committer:
            with suppress(CheckpointError):  # the first save finds this out again
                self.committer.check_ownership(overwrite=False)
        self._begin(_Kept(summary.attempt, 0, summary.has_optimizer) if summary else None)

    def go_back(self) -> None:
        """After a resume of a step of this root by its folder. The local steps count until the job saves."""
        self._has_begun, self._has_resumed = False, True

    @collector_paused()
    def prepare(self, collect: Collect) -> None:
        def without_snapshot() -> tuple[SaveRequest, LocalState]:
            request, state = collect()
            return dataclasses.replace(request, blocking=True), state

        super().prepare(without_snapshot)
        save, state = self._helpers.lend(partial(self._agree, collect, compare_replicas=False))
        self._make_way(raises=False)
        own = sum(map(sum, file_sizes(save, self._group.rank).values()))
        sizes = gather(self._group, lambda: [own], 1)[:, 0].tolist()
        together(self._group, lambda: self._check_room(sizes))
        together(self._group, lambda: self._helpers.lend(partial(self._reserve, save, state)))

    @collector_paused()
    def save_locally(self, collect: Collect) -> SaveHandle:
        """As `save`, for a request with `local_only`. It does not wait for the save to the root that is under way."""
        started = time.perf_counter()

        def save() -> SaveHandle:
            self.check_open()
            return self._start(*self._planner.agree(collect, self.settings, None, compare_replicas=True), started)

        return self._helpers.lend(save)

    def local_save_failed(self) -> bool:
        local = self._local
        return bool(local and local.is_only_local and not local.handle.is_settled and local.handle.failed())

    @holding_signals
    def wait_for_local(self, *, raises: bool = True) -> None:
        """Collective. Return once the last local step is committed and copied, so that older ones may go.

        Only the failure of a save that went nowhere else is raised, and only once.
        """
        if (local := self._local) is None or self._has_shut_down or os.getpid() != self._process:
            return
        self._local_thread.submit(lambda: None).result()
        handle, was_settled = local.handle, local.handle.is_settled
        is_whole = handle.done() and not handle.outcome.result().failure
        if gather(self._group, lambda: [is_whole], 1).all():
            handle.settle(None)
            has_own = local.step.has_optimizer
            older = () if has_own else tuple(kept for kept in self._kept if kept.has_optimizer)
            self._kept, self._local = self._kept if handle.divergence else (local.step, *older), None
            return
        self._local = None
        try:
            handle.wait()
        except SaveFailedError:
            if raises and local.is_only_local and not was_settled:
                raise

    def fence(self) -> None:
        if self._taken:
            (shared, handle), started = self._taken, time.perf_counter()
            if shared.snapshot.wait_until_copied():
                handle.stall_seconds += time.perf_counter() - started

    def close(self, *, with_others: bool) -> None:
        """Only a job whose ranks all come here, with every save committed, clears its local folder."""
        if self._has_shut_down or os.getpid() != self._process:
            return
        self._is_closed, local, pending = True, self._local, self.pending
        try:
            if with_others and self._has_hosts and not (pending and not pending.all_ranks_answered()):
                self.wait_for_local()
                if pending:
                    pending.wait()
                self._clear_up()
            elif local and local.is_only_local and not local.handle.is_settled:
                local.handle.raise_if_failed()
        except CheckpointError:
            with suppress(CheckpointError):
                super().close(with_others=False)
            raise
        super().close(with_others=False)

    def _shut_down(self) -> None:
        self._stop_copying.set()
        self._local_thread.close()
        self._background.close()
        self._taken = None
        if self._has_hosts:
            self._slots.release()
            self.hosts.close()
        super()._shut_down()

    def _save(self, collect: Collect) -> SaveHandle:
        started = time.perf_counter()
        return self._start(*self._agree(collect), started)

    def _start(self, save: AgreedSave, state: LocalState, started: float) -> SaveHandle:
        request, folder = save.request, paths.step_folder(save.request.step)
        self._make_way(raises=request.local_only)
        number = self._saves = self._saves + 1
        step = _Kept(save.attempt_id, number, any(t.role == OPTIMIZER for t in save.plan.assignment.job.tensors))
        local = SaveHandle(request.step, self.hosts.folder.path / folder, self._group, save.attempt_id)
        full = (
            None if request.local_only else SaveHandle(request.step, self._root / folder, self._group, save.attempt_id)
        )
        handle = full or local
        slot: Slot | None = None
        no_slot: Exception | None = None

        def hand_over(payload: Payload | Exception) -> None:
            """Only the first call counts."""
            self._local_thread.submit(
                partial(self._write_locally, save, local, number, started, slot, no_slot or payload)
            )
            if full:
                self._background.submit(partial(self._upload, save, full, number, started, payload))

        try:
            self._local, self.latest = _LocalSave(local, step, full is None), full or self.latest
            try:
                slot = self._slots.take(save, state.transfer, self._kept_attempts())
                slot.upload = full
            except Exception as error:
                no_slot = error
            payload = no_slot if no_slot and not full else self._take(save, state, slot, handle, hand_over)
            handle.stall_seconds = time.perf_counter() - started
            hand_over(payload)
        except BaseException:
            hand_over(InterruptedError("the save was interrupted"))  # the other ranks await a receipt
            self.fence()
            raise
        if request.blocking:
            handle.wait()
            handle.stall_seconds = time.perf_counter() - started
        return handle

    def _take(
        self,
        save: AgreedSave,
        state: LocalState,
        slot: Slot | None,
        handle: SaveHandle,
        hand_over: Callable[[Payload], None],
    ) -> Payload | Exception:
        """A full save that has no slot takes an ordinary snapshot."""
        try:
            if slot:
                self._snapshot = None  # an upload that still reads it keeps it alive
            shared = _SharedSnapshot(slot.snapshot if slot else self._snapshot_for(save.plan, state))
            self._taken = shared, handle
            if self.settings.overlap and self._may_overlap and not save.request.blocking:
                shared.snapshot.start(state)
            else:
                shared.snapshot.take(state, partial(hand_over, shared))
            return shared
        except Exception as error:
            return error

    def _make_way(self, *, raises: bool) -> None:
        """Collective. Afterwards any part that is not kept may be overwritten."""
        self.fence()
        self.wait_for_local(raises=raises)
        if self._taken and isinstance(self._taken[0].error, SaveFailedError):
            self._may_overlap = False  # tensors changed under the copy, and may do so at every save
        if not self._has_begun:
            if not (self.settings.overwrite or self._has_resumed) and self.has_local_steps():
                raise RootInUseError(
                    f"{self._local_path} holds steps of {self._root} that this job did not resume from. Call resume() "
                    "first, choose another root, or pass overwrite=True.",
                    file=self._root,
                )
            self._begin(None)
        with suppress(StorageError):
            self._slots.sweep(self._kept_attempts())

    def _begin(self, inherited: _Kept | None) -> None:
        line = LocalLine(self._root, inherited.attempt if inherited else None) if self.committer else None
        self._line, self._kept, self._has_begun = line, (inherited,) if inherited else (), True
        self._saves, self._last_in_root = 0, -1
        if line and self.committer:
            with suppress(CheckpointError):  # the root may be full; a local save tries again, and fails without it
                line.ensure_stored(self.committer.parent)

    def _kept_attempts(self) -> set[str]:
        return {kept.attempt for kept in self._kept}

    def _check_room(self, sizes: list[int]) -> None:
        hosts, path = self.hosts, self.hosts.folder.path
        if not hosts.is_first_on_host:
            return
        ranks = hosts.ranks_on[hosts.host]
        copied = sum(sizes[ward] for rank in ranks for ward in wards_of(rank, hosts.ranks_on))
        needed = OWN_PARTS * sum(sizes[rank] for rank in ranks) + COPIED_PARTS * copied
        hosts.folder.make(self._root)
        if (free := path.store.free_bytes(path.key)) is not None and (room := free + hosts.folder.nbytes()) < needed:
            raise StorageError(
                f"the local tier takes {needed / 1e6:,.1f} MB on this host, but {self._local_path} has room for only "
                f"{room / 1e6:,.1f} MB. `mfckpt local {self._local_path}` shows what other jobs have left there.",
                file=self._local_path,
            )

    def _reserve(self, save: AgreedSave, state: LocalState) -> None:
        for slot in self._slots.reserve(save, state.transfer, self._kept_attempts()):
            slot.snapshot.rehearse(state, overlap=self.settings.overlap and not save.request.blocking)

    def _write_locally(
        self,
        save: AgreedSave,
        handle: SaveHandle,
        number: int,
        started: float,
        slot: Slot | None,
        payload: Payload | Exception,
    ) -> None:
        if handle.done():
            return
        try:
            progress, lineage = self._writer.progress(save), partial(self._lineage, number)
            outcome, handle.cause = self._local_committer.commit(save, slot, payload, progress, lineage)
        except Exception as error:
            outcome, handle.cause = Outcome(f"{type(error).__name__}: {error}", rank=self._group.rank), error
        handle.was_interrupted = isinstance(handle.cause, InterruptedError)
        if not outcome.failure:
            handle.commit_seconds, handle.nbytes = time.perf_counter() - started, outcome.nbytes
            handle.divergence, handle.path = outcome.divergence, self.hosts.folder.path.public
        try:
            if self.committer:
                self.committer.report(handle, outcome, "local")
            self._log_end(handle, outcome)
        finally:
            handle.outcome.set_result(outcome)
        if slot and not outcome.failure and not outcome.divergence:
            self._copy_wards(PartName(handle.step, save.attempt_id, 0), slot.folder)

    def _lineage(self, number: int) -> Lineage:
        assert self._line and self.committer
        self._line.ensure_stored(self.committer.parent)
        return Lineage(self._line.job, number)

    def _copy_wards(self, step: PartName, own_part: Location) -> None:
        hosts, stop = self.hosts, self._stop_copying
        for ward in hosts.wards:
            try:
                draft = self._slots.draft_for_copy(ward, self._kept_attempts())
                copy_part(
                    PartName(step.step, step.attempt, ward), hosts.at(ward, stop), own_part, draft, hosts.patience, stop
                )
            except CheckpointError as error:
                if not stop.is_set():
                    message = f"Local step {step.step} has no second copy of the part of rank {ward}: {error}"
                    self._background_log.say(logging.WARNING, message)

    def _upload(
        self, save: AgreedSave, handle: SaveHandle, number: int, started: float, payload: Payload | Exception
    ) -> None:
        if handle.done():
            return
        line, committer = self._line, self.committer
        if line and committer:
            self._note_in_root(lambda: line.before_upload(save.attempt_id, number, committer.parent))
        self._writer.write(save, handle, started, payload)
        if not handle.outcome.result().failure:
            self._last_in_root = self._last_in_root if handle.divergence else number
            if line and committer:
                self._note_in_root(
                    lambda: line.after_upload(number, committer.parent, is_healthy=not handle.divergence)
                )

    def _note_in_root(self, note: Callable[[], None]) -> None:
        try:
            note()
        except Exception as error:
            self._background_log.say(
                logging.WARNING, f"A restart may pass over the local steps until the next full save: {error}"
            )

    def _log_end(self, handle: SaveHandle, outcome: Outcome) -> None:
        if outcome.failure:
            self._background_log.say(logging.ERROR, f"Saving local step {handle.step} failed: {outcome.failure}")
        elif self._group.rank == 0 and outcome.divergence:
            message = (
                f"THE RUN HAS DIVERGED: in local step {handle.step}, {outcome.divergence}. A resume passes over it."
            )
            self._background_log.say(logging.ERROR, message)
        elif self._group.rank == 0:
            times = f"stall {handle.stall_seconds:.3f} s, committed after {handle.commit_seconds:.3f} s"
            self._background_log.say(logging.INFO, f"Saved local step {handle.step}: {times}")

    def _clear_up(self) -> None:
        """Collective. Remove all but the local steps that are newer than the root's latest."""
        self.wait_for_root()
        self._taken = None
        self._slots.release()
        last_in_root = from_first_rank(self._group, self._newest_in_root, int)
        newer = {kept.attempt for kept in self._kept if kept.number > last_in_root}
        with suppress(CheckpointError):  # every step is safe, and `mfckpt local` can remove the rest
            if self._line and not newer:
                self._line.remove()
        with suppress(CheckpointError):
            if self.hosts.is_first_on_host:
                folder = self.hosts.folder
                for part in folder.part_names() if self._has_begun else ():
                    if part.attempt not in newer:
                        folder.discard(part)
                if not folder.part_names():
                    folder.path.delete()

    def _newest_in_root(self) -> int:
        """The step that the job resumed from may be the root's latest too."""
        with suppress(CheckpointError):
            if self._last_in_root < 0 and self._kept and (standing := read_standing(self._root)):
                return 0 if standing.head_attempt == standing.inherited else -1
        return self._last_in_root

    def wait_for_root(self) -> None:
        """Return once the thread that uploads is idle. This is not a collective."""
        self._background.submit(lambda: None).result()
