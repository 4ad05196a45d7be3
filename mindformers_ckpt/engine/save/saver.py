"""The training thread's side of saving: agree, plan if needed, copy, and hand over."""

import logging
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import xxhash

from mindformers_ckpt.engine.attempt import Attempt
from mindformers_ckpt.engine.collectives import agree, together
from mindformers_ckpt.engine.collector import collector_paused
from mindformers_ckpt.engine.extra import encode_extra, encode_random_state
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.half_loaded import refuse_half_loaded
from mindformers_ckpt.engine.save.base_weights import BaseWeights
from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.health import trained_weights
from mindformers_ckpt.engine.save.plan import Description, RankPlan, merge_ranks
from mindformers_ckpt.engine.save.protocol import Follower, Outcome
from mindformers_ckpt.engine.save.rank_files import Payload, RankFiles
from mindformers_ckpt.engine.save.replicas import (
    Fingerprints,
    Replica,
    declared_replicas,
    fingerprints,
    unequal_tensors,
)
from mindformers_ckpt.engine.save.savable import check_savable, savable_part
from mindformers_ckpt.engine.save.settings import SaveRequest, SaveSettings
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.engine.save.streaming import LiveTensors
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.engine.visibility import preflight
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, SaveFailedError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Progress, Summary
from mindformers_ckpt.formats.tensor_file import image_writer
from mindformers_ckpt.formats.tensor_file.tensor_writer import stamp
from mindformers_ckpt.layout.balancing import assign_writers
from mindformers_ckpt.layout.dtypes import count_bytes
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import Announcer, Worker

_DISAGREEMENT = (
    "passed a different step, consumed_samples, global_batch_size or option than rank 0; all ranks must pass the same"
)

# Called inside the meeting, so that one rank's bad argument is raised on all.
Collect = Callable[[], tuple[SaveRequest, LocalState]]


class _Agreed(NamedTuple):
    """What a save writes besides the tensors."""

    request: SaveRequest
    extra: dict[str, bytes]
    random_state: bytes
    runtime: str


class _Known(NamedTuple):
    """What follows from a rank's shards alone, and so lasts from save to save."""

    description: Description
    trained: dict[str, bool]
    replicas: list[Replica]


class Saver:
    """An interrupt may strike anywhere in here, so what belongs together is assigned in one statement."""

    def __init__(self, root: Location, group: Group, settings: SaveSettings, base: BaseWeights | None) -> None:
        """Call `open` next, and `close` in the end, even if `open` fails."""
        self.settings = settings
        self._announcer = Announcer()
        self.committer = Committer(root, self._announcer) if group.rank == 0 else None
        self.latest: SaveHandle | None = None
        self._root, self._group, self._base = root, group, base
        self._known: _Known | None = None
        self._plan: tuple[object, RankPlan] | None = None
        self._unequal: frozenset[str] = frozenset()  # tensors whose declared replicas have differed
        self._seed = ""  # the same on all ranks, and another at every save
        self._process = os.getpid()
        self._is_closed = self._has_shut_down = False
        self._snapshot: Snapshot | None = None
        self._writer, self._helper = Worker("mfckpt-save"), Worker("mfckpt-write", image_writer.THREADS)

    def open(self) -> None:
        together(self._group, self.committer.open if self.committer else lambda: None)
        preflight(self._root, self._group, self.settings.timeout)

    @property
    def pending(self) -> SaveHandle | None:
        is_pending = self.latest and not self.latest.is_settled and os.getpid() == self._process
        return self.latest if is_pending else None

    def check_open(self) -> None:
        if self._is_closed:
            raise InvalidArgumentError(f"the Checkpointer of {self._root} is closed")
        if os.getpid() != self._process:
            raise InvalidArgumentError(f"the Checkpointer of {self._root} belongs to the process that forked this one")

    def continue_from(self, folder: Location, summary: Summary | None) -> None:
        if self.committer:
            self.committer.continue_from(folder, summary)

    @collector_paused()
    def prepare(self, collect: Collect) -> None:
        """All that a first save would have to do besides copying, and whatever would make it fail."""
        agreed, state, plan, attempt_id = self._meet(collect, compare_replicas=False)

        def check() -> int:
            starts = [layout.data_start(stamp(attempt_id, self._group.rank)) for layout in plan.layouts.values()]
            if self.committer:
                self.committer.index_writer(plan.assignment, self.settings)
                self.committer.check_room(_step_bytes(plan))
            if not agreed.request.blocking:
                self._buffers(plan, state).warm()
            return max(starts, default=0) + max((layout.data_bytes for layout in plan.layouts.values()), default=0)

        preflight(self._root, self._group, self.settings.timeout, together(self._group, check))

    @collector_paused()
    def save(self, collect: Collect) -> SaveHandle:
        started = time.perf_counter()
        agreed, state, plan, attempt_id = self._meet(collect)
        request = agreed.request
        handle = SaveHandle(request.step, self._root / paths.step_folder(request.step), self._group, attempt_id)
        carry_out = partial(self._carry_out, agreed, plan, self.settings, handle, started)
        if request.blocking:
            return self._save_now(handle, partial(carry_out, LiveTensors(plan, state)))
        try:
            self.latest = handle
            payload = self._take_snapshot(plan, state)
            handle.stall_seconds = time.perf_counter() - started
            self._writer.submit(partial(carry_out, payload))
        except BaseException:
            # The other ranks have moved on and await a receipt. If the save was handed over already, this does nothing.
            self._writer.submit(partial(carry_out, None))
            self.fence()
            raise
        return handle

    def fence(self) -> None:
        if self._snapshot and self.latest:
            started = time.perf_counter()
            if self._snapshot.wait_until_copied():
                self.latest.stall_seconds += time.perf_counter() - started

    def close(self, *, meet: bool) -> None:
        """Finish the save under way. Without `meet`, use no collective: the others may not come.

        If this is interrupted, calling it again does the rest.
        """
        if self._has_shut_down or os.getpid() != self._process:
            return
        self._is_closed = True
        pending = self.pending
        try:
            if pending and meet:
                pending.wait()
            elif pending:
                pending.is_safe_to_meet()
                pending.raise_if_failed()
        except CheckpointError as error:
            self._shut_down()
            if pending:
                pending.settle(error)
            raise
        self._shut_down()

    def _shut_down(self) -> None:
        self._writer.close()
        self._helper.close()
        self._announcer.close(Announcer.PATIENCE)
        self._snapshot = None
        if self.committer:
            # Unless all ranks have met since, some may not have read the last outcome yet.
            last = self.latest
            is_unread = last and self._group.size > 1 and not (last.is_settled and last.is_safe_to_meet())
            self.committer.release(keep=(last.attempt_id,) if last and is_unread else ())
        self._has_shut_down = True

    def _save_now(self, handle: SaveHandle, carry_out: Callable[[], None]) -> SaveHandle:
        carry_out()
        self.latest = handle
        if isinstance(handle.cause, Exception | None):
            handle.wait()
            return handle
        with suppress(CheckpointError):
            handle.wait()
        raise handle.cause

    def _meet(self, collect: Collect, *, compare_replicas: bool = True) -> tuple[_Agreed, LocalState, RankPlan, str]:
        """One collective while the layout stays the same. It also carries the end of the last save."""
        self.check_open()
        pending, settings = self.pending, self.settings
        if pending and not pending.is_safe_to_meet():
            pending.wait()

        def contribute() -> tuple[tuple[_Agreed, LocalState, _Known, Fingerprints], list[int]]:
            if pending:
                pending.raise_if_failed()
            request, state = collect()
            refuse_half_loaded(state)
            state = savable_part(state, request, self._base)
            known = self._know(state)
            check_savable(state, overlap=settings.overlap and not request.blocking)
            if self.committer:
                self.committer.check_ownership(overwrite=settings.overwrite)
                self.committer.make_room(settings.keep)
            extra = encode_extra({**state.notes, **request.extra}, state.transfer)
            replicas = known.replicas if compare_replicas and settings.remove_redundancy else []
            own = fingerprints(state, replicas, self._unequal, f"{request.step} {self._seed}")
            arguments = repr((request.agreed, settings.prefix, settings.remove_redundancy)).encode()
            must_settle = bool(request.trainable_only and self._base and self._base.must_settle)
            numbers = [xxhash.xxh3_64_intdigest(arguments), known.description.digest, secrets.randbits(64)]
            agreed = _Agreed(request, extra, encode_random_state(state.transfer), state.runtime)
            return (agreed, state, known, own), [*numbers, must_settle, own.total]

        try:
            (agreed, state, known, own), table = agree(self._group, contribute, 5, _DISAGREEMENT)
        except CheckpointError as error:
            if pending:
                pending.settle(error if isinstance(error, SaveFailedError) or pending.failed() else None)
            raise
        if pending:
            pending.settle(None)
        _, digests, chances, must_settle, fingerprint_totals = table.T
        if self._base and must_settle.any():
            self._base.settle()
            return self._meet(collect, compare_replicas=compare_replicas)
        attempt_id = self._seed = f"{int(chances[0]):016x}"
        plan = self._current_plan(known, digests.tobytes())
        if fingerprint_totals.sum():
            self._unequal |= unequal_tensors(self._group, plan.assignment.job, own)
            plan = self._current_plan(known, digests.tobytes())
        return agreed, state, plan, attempt_id

    def _know(self, state: LocalState) -> _Known:
        if self._known is None or self._known.description.shards != state.shards:
            trained = trained_weights(state, self.settings.allow_non_finite)
            self._known = _Known(Description(state.shards), trained, declared_replicas(state.shards, self._group.rank))
        return self._known

    def _current_plan(self, known: _Known, digests: bytes) -> RankPlan:
        write_all = not self.settings.remove_redundancy
        key = digests, write_all, self._unequal
        if self._plan is None or key != self._plan[0]:
            self._snapshot = self._plan = None  # so that two snapshots never exist together
            job = merge_ranks(self._group, known.description.blobs).with_unequal(self._unequal)
            if not job.tensors:
                raise InvalidArgumentError("no rank has a tensor to save")
            assignment = assign_writers(job, write_all=write_all)
            self._plan = key, RankPlan(assignment, self._group.rank, known.description.shards)
        self._plan[1].watch(known.trained)
        return self._plan[1]

    def _buffers(self, plan: RankPlan, state: LocalState) -> Snapshot:
        self._snapshot = self._snapshot or Snapshot(plan, state.transfer, self._helper)
        return self._snapshot

    def _take_snapshot(self, plan: RankPlan, state: LocalState) -> Snapshot | Exception:
        try:
            snapshot = self._buffers(plan, state)
            (snapshot.start if self.settings.overlap else snapshot.take)(state)
            return snapshot
        except Exception as error:
            return error  # the other ranks have moved on, so this has to go through the folder

    def _carry_out(
        self,
        agreed: _Agreed,
        plan: RankPlan,
        settings: SaveSettings,
        handle: SaveHandle,
        started: float,
        payload: Payload | Exception | None,
    ) -> None:
        """This rank's part in the save, up to its end. There is no payload if the call of `save` was interrupted."""
        if handle.done():
            return
        if payload is None:
            handle.was_interrupted, payload = True, InterruptedError("the save was interrupted")
        request, attempt = agreed.request, Attempt(self._root, handle.attempt_id, settings.timeout)
        own = RankFiles(
            *(attempt, self._group.rank, settings.prefix, plan, payload),
            *(agreed.extra, agreed.random_state, {**request.metrics}),
        )
        own.complete_payload()
        try:
            if self.committer:
                base = self._base.record if self._base and request.trainable_only else None
                progress = Progress(
                    *(request.step, request.consumed_samples, request.global_batch_size, {}, request.pin, base),
                    skipped_samples=request.skipped_samples,
                    runtime=agreed.runtime,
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
            handle.path, handle.divergence = (self._root / outcome.folder).public, outcome.divergence
        try:
            self._log_end(handle, outcome)
        finally:
            handle.outcome.set_result(outcome)

    def _log_end(self, handle: SaveHandle, outcome: Outcome) -> None:
        if outcome.failure:
            self._announcer.say(logging.ERROR, f"Saving step {handle.step} failed: {outcome.failure}")
        elif self._group.rank == 0 and handle.commit_seconds:
            megabytes, seconds = outcome.nbytes / 1e6, handle.commit_seconds
            self._announcer.say(
                logging.INFO,
                f"Saved step {handle.step} to {handle.path}: stall {handle.stall_seconds:.3f} s, committed after "
                f"{seconds:.3f} s, {megabytes:.1f} MB at {megabytes / seconds:.1f} MB/s",
            )
            if outcome.divergence:
                self._announcer.say(
                    logging.ERROR,
                    f"THE RUN HAS DIVERGED: in step {handle.step}, {outcome.divergence}. {handle.path} is marked, "
                    "and displaces no healthy step. A resume passes over it.",
                )


def _step_bytes(plan: RankPlan) -> int:
    return sum(count_bytes(tensor.dtype, tensor.shape) for tensor in plan.assignment.job.tensors)
