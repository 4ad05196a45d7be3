"""The training thread's side of saving: agree, plan if needed, copy, and hand over."""

import logging
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import xxhash

from mindformers_ckpt.engine.base_weights import BaseWeights
from mindformers_ckpt.engine.collector import collector_paused
from mindformers_ckpt.engine.committer import Committer
from mindformers_ckpt.engine.extra import encode_extra, encode_random_state
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.handle import SaveHandle
from mindformers_ckpt.engine.live import LiveTensors
from mindformers_ckpt.engine.meeting import agree, together
from mindformers_ckpt.engine.plan import Description, RankPlan, merge_ranks
from mindformers_ckpt.engine.protocol import Follower, Outcome
from mindformers_ckpt.engine.rank_files import Payload, RankFiles
from mindformers_ckpt.engine.savable import check_savable, savable_part
from mindformers_ckpt.engine.settings import SaveRequest, SaveSettings
from mindformers_ckpt.engine.snapshot import Snapshot
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.engine.visibility import preflight
from mindformers_ckpt.engine.worker import Worker
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, SaveFailedError
from mindformers_ckpt.planning.balance import assign_writers
from mindformers_ckpt.storage import image_writer, paths
from mindformers_ckpt.storage.attempt import Attempt
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.manifest import Lineage, Progress

logger = logging.getLogger("mindformers_ckpt")

_DISAGREEMENT = (
    "passed a different step, consumed_samples, global_batch_size or option than rank 0; all ranks must pass the same"
)

# Called inside the meeting, so that one rank's bad argument is raised on all.
Collect = Callable[[], tuple[SaveRequest, LocalState]]


class _Agreed(NamedTuple):
    request: SaveRequest
    state: LocalState
    extra: dict[str, bytes]
    random_state: bytes


class Saver:
    def __init__(
        self, fs: FileSystem, root: Path, group: Group, settings: SaveSettings, base: BaseWeights | None
    ) -> None:
        self.settings = settings
        self.committer = Committer(fs, root) if group.rank == 0 else None
        self.latest: SaveHandle | None = None
        self._fs, self._root, self._group, self._base = fs, root, group, base
        self._description: Description | None = None
        self._plan: RankPlan | None = None
        self._plan_key = b""
        self._is_closed = False
        self._snapshot: Snapshot | None = None
        try:
            together(group, self.committer.claim if self.committer else lambda: None)
            preflight(fs, root, group, settings.timeout)
        except BaseException:
            if self.committer:
                self.committer.release()
            raise
        self._writer, self._helper = Worker("mfckpt-save"), Worker("mfckpt-write", image_writer.THREADS)

    @property
    def pending(self) -> SaveHandle | None:
        return self.latest if self.latest and not self.latest.is_settled else None

    def check_open(self) -> None:
        if self._is_closed:
            raise InvalidArgumentError(f"the Checkpointer of {self._root} is closed")

    def continue_from(self, folder: Path, lineage: Lineage | None) -> None:
        if self.committer:
            self.committer.continue_from(folder, lineage)

    @collector_paused()
    def prepare(self, collect: Collect) -> None:
        """All that a first save would have to do besides copying."""
        agreed, plan, _ = self._meet(collect)
        if not agreed.request.blocking:
            together(self._group, lambda: self._buffers(plan, agreed.state).warm())

    @collector_paused()
    def save(self, collect: Collect) -> SaveHandle:
        started = time.perf_counter()
        (request, state, extra, random_state), plan, attempt_id = self._meet(collect)
        payload: Payload | Exception
        try:
            payload = LiveTensors(plan, state) if request.blocking else self._take_snapshot(plan, state)
        except Exception as error:
            payload = error  # the other ranks have moved on, so this has to go through the folder
        settings = self.settings
        attempt = Attempt(self._fs, self._root, attempt_id, settings.timeout)
        own = RankFiles(
            self._fs,
            attempt,
            self._group.rank,
            settings.prefix,
            plan,
            payload,
            extra,
            random_state,
            {**request.metrics},
        )
        handle = SaveHandle(request.step, self._root / paths.step_folder(request.step), self._group, attempt_id)
        if request.blocking:
            self._carry_out(own, request, settings, handle, started)
            self.latest = handle
            handle.wait()
        else:
            handle.stall_seconds = time.perf_counter() - started
            self._writer.submit(lambda: self._carry_out(own, request, settings, handle, started))
            self.latest = handle
        return handle

    def fence(self) -> None:
        if self._snapshot and self.latest:
            started = time.perf_counter()
            if self._snapshot.wait_until_copied():
                self.latest.stall_seconds += time.perf_counter() - started

    def close(self, *, meet: bool) -> None:
        """Finish the save under way. Without `meet`, use no collective: the others may not come."""
        if self._is_closed:
            return
        self._is_closed = True
        pending = self.pending
        try:
            if pending and meet:
                pending.wait()
            elif pending:
                pending.raise_if_failed()
        finally:
            self._writer.close()
            self._helper.close()
            self._snapshot = None
            if self.committer:
                # Unless all ranks have met since, some may not have read the last outcome yet.
                last = self.latest
                is_unread = last and self._group.size > 1 and not (last.is_settled and last.is_safe_to_meet())
                self.committer.release(keep=(last.attempt_id,) if last and is_unread else ())

    def _meet(self, collect: Collect) -> tuple[_Agreed, RankPlan, str]:
        """One collective while the layout stays the same. It also carries the end of the last save."""
        self.check_open()
        pending = self.pending
        if pending and not pending.is_safe_to_meet():
            pending.wait()

        def contribute() -> tuple[_Agreed, list[int]]:
            if pending:
                pending.raise_if_failed()
            request, state = collect()
            state = savable_part(state, request, self._base)
            if self._description is None or self._description.shards != state.shards:
                self._description = Description(state.shards)
            check_savable(state, overlap=self.settings.overlap and not request.blocking)
            if self.committer:
                self.committer.check_ownership(overwrite=self.settings.overwrite)
            transfer = state.transfer
            extra = encode_extra({**state.notes, **request.extra}, transfer)
            arguments = repr((request.agreed, self.settings.prefix, self.settings.remove_redundancy)).encode()
            numbers = [xxhash.xxh3_64_intdigest(arguments), self._description.digest, secrets.randbits(64)]
            return _Agreed(request, state, extra, encode_random_state(transfer)), numbers

        try:
            agreed, table = agree(self._group, contribute, 3, _DISAGREEMENT)
        except CheckpointError as error:
            if pending:
                pending.settle(error if isinstance(error, SaveFailedError) or pending.failed() else None)
            raise
        if pending:
            pending.settle(None)
        return agreed, self._current_plan(table[:, 1].tobytes()), f"{int(table[0, 2]):016x}"

    def _current_plan(self, digests: bytes) -> RankPlan:
        assert self._description is not None
        write_all = not self.settings.remove_redundancy
        key = digests + bytes([write_all])
        if self._plan is None or key != self._plan_key:
            self._plan = self._snapshot = None  # so that two snapshots never exist together
            job = merge_ranks(self._group, self._description.blobs)
            if not job.tensors:
                raise InvalidArgumentError("no rank has a tensor to save")
            self._plan = RankPlan(assign_writers(job, write_all=write_all), self._group.rank, self._description.shards)
            self._plan_key = key
        return self._plan

    def _buffers(self, plan: RankPlan, state: LocalState) -> Snapshot:
        self._snapshot = self._snapshot or Snapshot(plan, state.transfer, self._helper)
        return self._snapshot

    def _take_snapshot(self, plan: RankPlan, state: LocalState) -> Snapshot:
        snapshot = self._buffers(plan, state)
        (snapshot.start if self.settings.overlap else snapshot.take)(state)
        return snapshot

    def _carry_out(
        self, own: RankFiles, request: SaveRequest, settings: SaveSettings, handle: SaveHandle, started: float
    ) -> None:
        own.complete_payload()
        try:
            if self.committer:
                base = self._base.record if self._base and request.trainable_only else None
                progress = Progress(
                    *(request.step, request.consumed_samples, request.global_batch_size, {}, request.pin, base),
                    skipped_samples=request.skipped_samples,
                )
                outcome = self.committer.lead(own, progress, request.common, settings)
            else:
                outcome = Follower(own, settings.timeout).run()
        except Exception as error:
            own.cause, outcome = error, Outcome(f"{type(error).__name__}: {error}", silence=True)
        seconds = time.perf_counter() - started
        handle.cause = own.cause
        if request.blocking:
            handle.stall_seconds = seconds
        if not outcome.failure:
            handle.commit_seconds, handle.nbytes = seconds, outcome.nbytes
        try:
            _log_end(handle, outcome, self._group.rank)
        finally:
            handle.outcome.set_result(outcome)


def _log_end(handle: SaveHandle, outcome: Outcome, rank: int) -> None:
    if outcome.failure:
        logger.error("Saving step %d failed: %s", handle.step, outcome.failure)
    elif rank == 0 and handle.commit_seconds:
        megabytes = outcome.nbytes / 1e6
        logger.info(
            "Saved step %d to %s: stall %.3f s, committed after %.3f s, %.1f MB at %.1f MB/s",
            *(handle.step, handle.path, handle.stall_seconds, handle.commit_seconds),
            *(megabytes, megabytes / handle.commit_seconds),
        )
