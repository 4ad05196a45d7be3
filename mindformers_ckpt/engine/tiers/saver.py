"""Saving with a local tier. Every snapshot becomes a local step, and a full save goes on from it to the root.

The two have a thread each, and neither waits for the other or fails with it.
"""

import dataclasses
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from mindformers_ckpt.engine.collectives import gather, together
from mindformers_ckpt.engine.gc_pause import collector_paused
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.load.fallback import NearerResult
from mindformers_ckpt.engine.load.loader import Loaded, Loader
from mindformers_ckpt.engine.save.base_weights import BaseWeights
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.planner import AgreedSave, Collect
from mindformers_ckpt.engine.save.rank_files import Payload
from mindformers_ckpt.engine.save.saver import Saver
from mindformers_ckpt.engine.save.settings import SaveRequest, SaveSettings
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.engine.tiers.finding import load_newest, survey
from mindformers_ckpt.engine.tiers.hosts import Hosts
from mindformers_ckpt.engine.tiers.kept import KeptStep, KeptSteps
from mindformers_ckpt.engine.tiers.shared_snapshot import SharedSnapshot
from mindformers_ckpt.engine.tiers.slot import Slot, file_sizes
from mindformers_ckpt.engine.tiers.slots import Slots
from mindformers_ckpt.engine.tiers.writing import LocalWriter
from mindformers_ckpt.errors import CheckpointError, RootInUseError, SaveFailedError, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import holds_optimizer
from mindformers_ckpt.formats.native.manifest import Summary
from mindformers_ckpt.interrupts import holding_signals
from mindformers_ckpt.root.local_folder import LocalFolder
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import Pool


class _LocalSave(NamedTuple):
    handle: SaveHandle
    step: KeptStep
    is_only_local: bool


class TieredSaver(Saver):
    """`latest` and `pending` are the saves to the root, as in any `Saver`."""

    hosts: Hosts  # once it is open, as are the next two
    _slots: Slots
    _local_writer: LocalWriter

    def __init__(
        self, root: Location, local: Location, group: Group, settings: SaveSettings, base: BaseWeights | None
    ) -> None:
        super().__init__(root, group, settings, base)
        self._local_path, self._has_hosts = local, False
        self._local_thread, self._stop_copying = Pool("local"), threading.Event()
        self._local_thread.grow(1)
        self._kept = KeptSteps(root, self.committer, self._background_log)
        self._has_resumed = False
        self._local: _LocalSave | None = None  # the last, until all ranks know how it has ended
        self._taken: tuple[SharedSnapshot, SaveHandle] | None = None
        self._may_overlap = True

    def open(self) -> None:
        super().open()
        folder = together(self._group, lambda: LocalFolder.of(self._local_path, self._root))
        self.hosts = hosts = Hosts(self._group, folder, self._root, self.settings.timeout)
        slots = Slots(hosts, self._helpers)
        writer = LocalWriter(hosts, slots, self._kept, self._writer, self._stop_copying)
        self._slots, self._local_writer, self._has_hosts = slots, writer, True

    def has_local_steps(self) -> bool:
        """Collective. Whether some host has a local step that carries the root on."""
        return survey(self.hosts, self._root).has_work

    def step_beyond_root(self) -> int | None:
        """Collective. The newest healthy local step that the root lacks, if there is one."""
        return survey(self.hosts, self._root).step_beyond_root

    def load_newest(self, loader: Loader, overwritten: set[str]) -> NearerResult:
        self._wait_for_root()
        return load_newest(self.hosts, loader, overwritten)

    def carry_on(self, loaded: Loaded | None) -> None:
        """After a resume of this root. From now on, no other local step counts than the one that was loaded."""
        summary = loaded.summary if loaded and loaded.report.tier != "root" else None
        if summary:
            self.continue_from(self._root / paths.step_folder(summary.progress.step), summary)
        elif not loaded and self.committer:
            with suppress(CheckpointError):  # the first save finds this out again
                self.committer.check_ownership(overwrite=False)
        self._begin(summary)

    def go_back(self) -> None:
        """After a resume of a step of this root by its folder. The local steps count until it prepares or saves."""
        self._kept.has_begun, self._has_resumed = False, True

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
        together(self._group, lambda: self._slots.check_room(sizes, self._root))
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
            if not handle.divergence:
                self._kept.keep(local.step)
            self._local = None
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
        self._is_closed, local, pending, latest = True, self._local, self.pending, self.latest
        try:
            if with_others and self._has_hosts and (latest is None or latest.all_ranks_answered()):
                self.wait_for_local()
                if pending:
                    pending.wait()
                self._wait_for_root()
                self._taken = None
                self._slots.release()
                self._kept.clear_up(self.hosts)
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
        step = self._kept.next_step(save.attempt_id, has_optimizer=holds_optimizer(save.plan.assignment))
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
                partial(self._local_writer.write, save, local, step, started, slot, no_slot or payload)
            )
            if full:
                self._background.submit(partial(self._upload, save, full, step, started, payload))

        try:
            self._local, self.latest = _LocalSave(local, step, full is None), full or self.latest
            try:
                slot = self._slots.take(save, state.transfer, self._kept.attempts)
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
            shared = SharedSnapshot(slot.snapshot if slot else self._snapshot_for(save.plan, state))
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
        if not self._kept.has_begun:
            if not (self.settings.overwrite or self._has_resumed) and self.has_local_steps():
                raise RootInUseError(
                    f"{self._local_path} holds steps of {self._root} that this job did not resume from. Call resume() "
                    "first, choose another root, or pass overwrite=True.",
                    file=self._root,
                )
            self._begin(None)
        with suppress(StorageError):
            self._slots.sweep(self._kept.attempts)

    def _begin(self, resumed: Summary | None) -> None:
        self._wait_for_root()  # or the note of an earlier upload might replace the new record
        self._kept.begin(resumed)

    def _reserve(self, save: AgreedSave, state: LocalState) -> None:
        for slot in self._slots.reserve(save, state.transfer, self._kept.attempts):
            slot.snapshot.rehearse(state, overlap=self.settings.overlap and not save.request.blocking)

    def _upload(
        self, save: AgreedSave, handle: SaveHandle, step: KeptStep, started: float, payload: Payload | Exception
    ) -> None:
        if not handle.done():
            self._kept.before_upload(step)
            self._writer.write(save, handle, started, payload)
            self._kept.after_upload(step, handle)

    def _wait_for_root(self) -> None:
        """Return once the thread that uploads is idle. This is not a collective."""
        self._background.submit(lambda: None).result()
