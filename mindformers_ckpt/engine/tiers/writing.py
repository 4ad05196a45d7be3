"""A rank's part in a local save once it is agreed: committing it, reporting the end, and fetching its wards' parts."""

import logging
import threading
import time
from functools import partial

from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.planner import AgreedSave
from mindformers_ckpt.engine.save.protocol import Outcome
from mindformers_ckpt.engine.save.rank_files import Payload
from mindformers_ckpt.engine.save.writing import StepWriter
from mindformers_ckpt.engine.tiers.committing import LocalCommitter
from mindformers_ckpt.engine.tiers.copying import copy_part
from mindformers_ckpt.engine.tiers.hosts import Hosts
from mindformers_ckpt.engine.tiers.kept import KeptStep, KeptSteps
from mindformers_ckpt.engine.tiers.slot import Slot
from mindformers_ckpt.engine.tiers.slots import Slots
from mindformers_ckpt.errors import CheckpointError
from mindformers_ckpt.root.local_folder import PartName
from mindformers_ckpt.store.location import Location


class LocalWriter:
    """Runs on one background thread of each rank. Setting `stop` ends the copy that is under way."""

    def __init__(self, hosts: Hosts, slots: Slots, kept: KeptSteps, to_root: StepWriter, stop: threading.Event) -> None:
        self._hosts, self._slots, self._kept, self._to_root, self._stop = hosts, slots, kept, to_root, stop
        self._committer, self._say = LocalCommitter(hosts), to_root.background_log.say

    def write(
        self,
        save: AgreedSave,
        handle: SaveHandle,
        step: KeptStep,
        started: float,
        slot: Slot | None,
        payload: Payload | Exception,
    ) -> None:
        """Carry the save out to its end, unless that has been done. An error as the payload makes it fail."""
        if handle.done():
            return
        try:
            progress, lineage = self._to_root.progress(save), partial(self._kept.lineage, step)
            outcome, handle.cause = self._committer.commit(save, slot, payload, progress, lineage)
        except Exception as error:
            outcome, handle.cause = Outcome(f"{type(error).__name__}: {error}", rank=self._hosts.group.rank), error
        handle.was_interrupted = isinstance(handle.cause, InterruptedError)
        if not outcome.failure:
            handle.commit_seconds, handle.nbytes = time.perf_counter() - started, outcome.nbytes
            handle.divergence, handle.path = outcome.divergence, self._hosts.folder.path.public
        try:
            if self._to_root.committer:
                self._to_root.committer.report(handle, outcome, "local")
            self._log_end(handle, outcome)
        finally:
            handle.outcome.set_result(outcome)
        if slot and not outcome.failure and not outcome.divergence:
            for ward in self._hosts.wards:
                self._copy(PartName(handle.step, save.attempt_id, ward), slot.folder)

    def _copy(self, part: PartName, own_part: Location) -> None:
        hosts, stop = self._hosts, self._stop
        try:
            draft = self._slots.draft_for_copy(part.rank, self._kept.attempts)
            copy_part(part, hosts.at(part.rank, stop), own_part, draft, hosts.patience, stop)
        except CheckpointError as error:
            if not stop.is_set():
                message = f"Local step {part.step} has no second copy of the part of rank {part.rank}: {error}"
                self._say(logging.WARNING, message)

    def _log_end(self, handle: SaveHandle, outcome: Outcome) -> None:
        is_first = self._hosts.group.rank == 0
        if outcome.failure:
            self._say(logging.ERROR, f"Saving local step {handle.step} failed: {outcome.failure}")
        elif is_first and outcome.divergence:
            where = f"in local step {handle.step}, {outcome.divergence}"
            self._say(logging.ERROR, f"THE RUN HAS DIVERGED: {where}. A resume passes over it.")
        elif is_first:
            times = f"stall {handle.stall_seconds:.3f} s, committed after {handle.commit_seconds:.3f} s"
            self._say(logging.INFO, f"Saved local step {handle.step}: {times}")
