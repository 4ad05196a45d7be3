"""The local tier as a destination of saves, and as the first place that a resume looks."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from mindformers_ckpt.engine.collectives import from_first_rank, gather, together
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.link import Link
from mindformers_ckpt.engine.load.fallback import LocalResult
from mindformers_ckpt.engine.load.loader import Loader
from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.engine.save.destination import Destination, Write
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.planner import AgreedSave
from mindformers_ckpt.engine.save.protocol import Outcome
from mindformers_ckpt.engine.save.rank_files import Payload
from mindformers_ckpt.engine.save.settings import SaveSettings
from mindformers_ckpt.engine.state import LocalState, Transfer
from mindformers_ckpt.engine.tiers import discovery, reading
from mindformers_ckpt.engine.tiers.committing import LocalCommitter
from mindformers_ckpt.engine.tiers.hosts import Hosts
from mindformers_ckpt.engine.tiers.kept import KeptStep, KeptSteps
from mindformers_ckpt.engine.tiers.replication import Copies
from mindformers_ckpt.engine.tiers.room import check_room
from mindformers_ckpt.engine.tiers.slot import Slot, file_sizes
from mindformers_ckpt.engine.tiers.slots import Slots
from mindformers_ckpt.errors import CheckpointError, RootInUseError, SaveFailedError, StorageError
from mindformers_ckpt.formats.native.index_writer import holds_optimizer
from mindformers_ckpt.formats.native.manifest import Progress, Summary
from mindformers_ckpt.interrupts import holding_signals
from mindformers_ckpt.root.local_folder import LocalFolder, place_of_root
from mindformers_ckpt.store.addresses import ADDRESS_VARIABLE
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import BackgroundLog, Pool


@dataclass(kw_only=True)
class _LocalWrite(Write):
    step: KeptStep
    kept: set[str] = field(default_factory=set)  # the saves whose parts this one leaves alone
    slot: Slot | None = None
    is_copied: bool = False  # this rank has fetched all the copies that it keeps


class LocalDestination(Destination):
    """Commits each save in the hosts' own folders, and then fetches a copy of another host's part.

    Construction is collective. Beyond the calls of any destination, the training thread makes these:

    1. `load`, then `carry_on` or `go_back`, for a resume.
    2. `make_way` before each save, and before `prepare`.
    3. `clear_up` between `finish` and `shut_down`, if every rank has come so far, and `release` last.
    """

    def __init__(
        self,
        local: Location,
        root: Location,
        group: Group,
        settings: SaveSettings,
        committer: Committer | None,
        link: Link,
        helpers: Pool,
        background_log: BackgroundLog,
    ) -> None:
        if link.refusal:
            raise StorageError(
                f"with `local`, rank 0 has to carry the ranks' messages, but {link.refusal}. {ADDRESS_VARIABLE} sets "
                "the address that the other hosts use."
            )
        place = from_first_rank(group, partial(place_of_root, root), str)
        folder = together(group, partial(LocalFolder.of, local, root, place))
        self.hosts = Hosts(group, folder, root, settings.timeout)
        super().__init__("local", folder.path, group, background_log)
        self._root, self._committer = root, committer
        self._slots, self._kept = Slots(self.hosts, helpers), KeptSteps(committer, place)
        self._copies = Copies(self.hosts)
        self._protocol = LocalCommitter(folder.path, group.rank, link)
        self._may_replace_steps = settings.overwrite  # those of an earlier job, which this one has not resumed from
        self._last: _LocalWrite | None = None  # until all ranks know how it has ended
        self._upload: SaveHandle | None = None  # the last save that went on to the root
        self._stop_copying = threading.Event()

    @property
    def is_busy(self) -> bool:
        return self._last is not None

    def survey(self, *, needs_optimizer: bool = False) -> discovery.Survey:
        """Collective. Find the local steps that carry the root on."""
        return discovery.survey(self.hosts, self._root, needs_optimizer=needs_optimizer)

    def load(self, loader: Loader) -> LocalResult:
        """Collective. Load the best local step, unless the root has a better one."""
        return reading.load_best(self.survey(needs_optimizer=loader.needs_optimizer), self.hosts, loader)

    def carry_on(self, resumed: Summary | None) -> None:
        """After a resume of this root. From now on, no other local step counts than the one that was `resumed`."""
        self._kept.begin(resumed)
        self._kept.admit(None, may_branch=False)

    def go_back(self) -> None:
        """After a resume of a step of this root by its folder. The local steps count until it prepares or saves."""
        self._kept.has_begun, self._may_replace_steps = False, True

    def make_way(self, save_id: str | None, *, raises: bool) -> None:
        """Collective. Wait for the last local save. Afterwards any part that is not kept may be overwritten."""
        self.wait(raises=raises)
        if not self._kept.has_begun:
            if not self._may_replace_steps and self.survey().has_work:
                raise RootInUseError(
                    f"{self._folder.parent} holds steps of {self._root} that this job did not resume from. Call "
                    "resume() first, choose another root, or pass overwrite=True.",
                    file=self._root,
                )
            self._kept.begin(None)
        self._kept.admit(save_id, may_branch=True)
        if self._upload and self._upload.is_settled:
            self._kept.end_upload()
        with suppress(StorageError):
            self._copies.sweep(self._kept.attempts)
            self._slots.sweep(self._kept.attempts)

    def prepare(self, save: AgreedSave, state: LocalState) -> None:
        """Collective. Raise unless every host has room, and make the slots that later saves would have to."""
        own = sum(map(sum, file_sizes(save, self._group.rank).values()))
        check_room(self.hosts, self._root, own)
        together(self._group, partial(self._rehearse, save, state))

    def new_write(self, save: AgreedSave, progress: Progress, started: float) -> Write:
        handle = super().new_write(save, progress, started).handle
        has_optimizer, is_uploaded = holds_optimizer(save.plan.assignment), not save.request.local_only
        step = self._kept.next_step(save.attempt_id, has_optimizer=has_optimizer, is_uploaded=is_uploaded)
        return _LocalWrite(save, progress, handle, started, step=step, kept=self._kept.make_room_for(step))

    def reserve(self, write: Write, transfer: Transfer, last_reader: SaveHandle) -> None:
        assert isinstance(write, _LocalWrite)
        if write.step.is_uploaded:
            self._upload = last_reader
        try:
            slot = self._slots.take(write.save, transfer, write.kept)
            slot.last_reader, write.slot, write.snapshot = last_reader, slot, slot.snapshot
        except Exception as error:
            write.error = error

    def submit(self, write: Write, payload: Payload | Exception) -> None:
        assert isinstance(write, _LocalWrite)
        self._last = write
        super().submit(write, payload)

    def write(self, write: Write, payload: Payload | Exception) -> None:
        assert isinstance(write, _LocalWrite)
        handle, slot = write.handle, write.slot
        if handle.done():
            return
        try:
            lineage = write.step.lineage
            outcome, handle.cause = self._protocol.commit(write.save, slot, payload, write.progress, lineage)
        except Exception as error:
            outcome, handle.cause = Outcome(f"{type(error).__name__}: {error}", rank=self._group.rank), error
        handle.was_interrupted = isinstance(handle.cause, InterruptedError)
        if not outcome.failure:
            handle.commit_seconds, handle.nbytes = time.perf_counter() - write.started, outcome.nbytes
            handle.divergence, handle.path = outcome.divergence, self._folder.public
        try:
            if self._committer:
                self._committer.report(handle, outcome, "local")
            self._log_end(handle, outcome)
        finally:
            handle.outcome.set_result(outcome)
        if outcome.summary and not outcome.divergence:
            copied = [self._copy(peer, outcome.summary, write.kept) for peer in self.hosts.replica_peers]
            write.is_copied = len(self.hosts.ranks_on) > 1 and all(copied)

    def has_failed(self) -> bool:
        last = self._last
        return bool(last and last.save.request.local_only and not last.handle.is_settled and last.handle.failed())

    @holding_signals
    def wait(self, *, raises: bool) -> None:
        """Collective. Return once the last local step is committed and copied, so that older ones may go.

        Only the failure of a save that went nowhere else is raised, and only once.
        """
        last = self._last
        if last is None:
            return
        self.wait_until_idle()
        handle, was_settled = last.handle, last.handle.is_settled
        is_whole = handle.done() and not handle.outcome.result().failure
        is_healthy = is_whole and not handle.divergence
        own = [is_whole, last.is_copied, self._upload is None or self._upload.done(), not is_healthy]
        is_committed, is_copied, has_upload_ended, is_useless = gather(self._group, lambda: own, 4).all(axis=0).tolist()
        # Ranks that heard of the commit have overwritten their copies of a step that made way, even if others did not.
        if not is_useless and (is_committed or self._kept.has_newest_made_way):
            self._kept.keep(last.step._replace(is_copied=is_copied))
        if has_upload_ended:
            self._kept.end_upload()
        if is_committed:
            handle.settle(None)
            self._last = None
            return
        self._last = None
        try:
            handle.wait()
        except SaveFailedError:
            if raises and last.save.request.local_only and not was_settled:
                raise

    def finish(self, *, with_others: bool) -> None:
        last = self._last
        if with_others:
            self.wait(raises=True)
        elif last and last.save.request.local_only and not last.handle.is_settled:
            last.handle.raise_if_failed()

    def clear_up(self) -> None:
        """Collective. Remove all but the local steps that have something which the root lacks."""
        self._slots.release()
        self._copies.release()
        wanted = from_first_rank(self._group, self._kept.close_record, list[str])
        folder = self.hosts.folder
        with suppress(CheckpointError):  # every step is safe, and `mfckpt local` can remove the rest
            if self.hosts.is_first_on_host:
                for part in folder.part_names() if self._kept.has_begun else ():
                    if part.attempt not in wanted:
                        folder.discard(part)
                if not folder.part_names():
                    folder.path.delete()

    def shut_down(self) -> None:
        self._stop_copying.set()
        super().shut_down()

    def release(self) -> None:
        """Unmap the slots and hang up, once no destination reads a snapshot any more."""
        self._slots.release()
        self._copies.release()
        self.hosts.close()

    def _rehearse(self, save: AgreedSave, state: LocalState) -> None:
        for slot in self._slots.reserve(save, state.transfer, self._kept.attempts):
            slot.snapshot.rehearse(
                state,
                overlap=save.settings.overlap and not save.request.blocking,
                in_background=save.settings.prepares_in_background,
            )

    def _copy(self, peer: int, summary: Summary, kept: set[str]) -> bool:
        try:
            self._copies.fetch(peer, summary, kept, self._stop_copying)
        except CheckpointError as error:
            if not self._stop_copying.is_set():
                message = f"Local step {summary.progress.step} has no second copy of the part of rank {peer}: {error}"
                self._say(logging.WARNING, message)
            return False
        return True

    def _log_end(self, handle: SaveHandle, outcome: Outcome) -> None:
        is_first = self._group.rank == 0
        if outcome.failure:
            self._say(logging.ERROR, f"Saving local step {handle.step} failed: {outcome.failure}")
        elif is_first and outcome.divergence:
            where = f"in local step {handle.step}, {outcome.divergence}"
            self._say(logging.ERROR, f"THE RUN HAS DIVERGED: {where}. A resume passes over it.")
        elif is_first:
            times = f"stall {handle.stall_seconds:.3f} s, committed after {handle.commit_seconds:.3f} s"
            self._say(logging.INFO, f"Saved local step {handle.step}: {times}")
