"""The ranks' agreement on what a save writes. It takes one collective while the layout stays the same."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

import xxhash

from mindformers_ckpt.engine.collectives import agree
from mindformers_ckpt.engine.deferred import Deferred
from mindformers_ckpt.engine.extra import encode_extra, encode_random_state
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.half_loaded import refuse_half_loaded
from mindformers_ckpt.engine.save.base_weights import BaseWeights
from mindformers_ckpt.engine.save.committer import Committer
from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.health import trained_weights
from mindformers_ckpt.engine.save.plan import Description, RankPlan, merge_ranks
from mindformers_ckpt.engine.save.replicas import (
    Replica,
    declared_replicas,
    fingerprints,
    unequal_tensors,
)
from mindformers_ckpt.engine.save.savable import check_savable, savable_part
from mindformers_ckpt.engine.save.settings import SaveRequest, SaveSettings
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, SaveFailedError
from mindformers_ckpt.layout.balancing import assign_writers
from mindformers_ckpt.layout.writes import divide_into_parts
from mindformers_ckpt.threads import thread_count

_DISAGREEMENT = (
    "passed a different step, consumed_samples, global_batch_size or option than rank 0; all ranks must pass the same"
)
_FILES_PER_THREAD = 2  # so that a thread seldom finds the next chunk's file busy

# Its error goes into the collective, so that one rank's bad argument is raised on all.
Collect = Callable[[], tuple[SaveRequest, LocalState]]


class AgreedSave(NamedTuple):
    """All that a rank needs to write a step, but for the bytes of its tensors."""

    request: SaveRequest
    settings: SaveSettings
    plan: RankPlan
    attempt_id: str
    extra: dict[str, bytes]
    random_state: bytes
    runtime: str


class _Known(NamedTuple):
    """What follows from a rank's shards alone, and so lasts from save to save."""

    description: Description
    trained: dict[str, bool]
    replicas: list[Replica]


class Planner:
    """An interrupt may strike anywhere in here, so what belongs together is assigned in one statement."""

    def __init__(self, group: Group, base: BaseWeights | None, committer: Committer | None) -> None:
        self._group, self._base, self._committer = group, base, committer
        self._known: _Known | None = None
        self._plan: tuple[object, RankPlan] | None = None
        self._unequal: frozenset[str] = frozenset()  # tensors whose declared replicas have differed
        self._seed = ""  # the same on all ranks, and another at every save

    def agree(
        self, collect: Collect, settings: SaveSettings, pending: SaveHandle | None, *, compare_replicas: bool
    ) -> tuple[AgreedSave, LocalState]:
        """The collective also carries the end of the `pending` save."""
        if pending and not pending.all_ranks_answered():
            pending.wait()

        with (contribution := Deferred[tuple[None, list[int]]]()):
            if pending:
                pending.raise_if_failed()
            request, state = self._checked(*collect(), settings)
            known = self._know(state, settings)
            extra = encode_extra(state.notes, state.transfer) | state.extra
            replicas = known.replicas if compare_replicas and settings.remove_redundancy else []
            own = fingerprints(state, replicas, self._unequal, f"{request.step} {self._seed}")
            arguments = repr((request.agreed, settings.prefix, settings.remove_redundancy)).encode()
            is_unsettled = bool(request.trainable_only and self._base and self._base.must_settle)
            numbers = [xxhash.xxh3_64_intdigest(arguments), known.description.digest, secrets.randbits(64)]
            random_state = encode_random_state(state.transfer)
            contribution.set((None, [*numbers, is_unsettled, own.total, thread_count()]))
        try:
            _, table = agree(self._group, contribution.get, 6, _DISAGREEMENT)
        except CheckpointError as error:
            if pending:
                pending.settle(error if isinstance(error, SaveFailedError) or pending.failed() else None)
            raise
        if pending:
            pending.settle(None)
        _, digests, chances, must_settle, fingerprint_totals, threads = table.T
        if self._base and must_settle.any():
            self._base.settle(self._committer)
            return self.agree(collect, settings, None, compare_replicas=compare_replicas)
        attempt_id = self._seed = f"{int(chances[0]):016x}"
        files = _FILES_PER_THREAD * int(threads.max())
        plan = self._current_plan(known, digests.tobytes(), files, settings)
        if fingerprint_totals.sum():
            self._unequal |= unequal_tensors(self._group, plan.assignment.job, own)
            plan = self._current_plan(known, digests.tobytes(), files, settings)
        return AgreedSave(request, settings, plan, attempt_id, extra, random_state, state.runtime), state

    def _checked(
        self, request: SaveRequest, state: LocalState, settings: SaveSettings
    ) -> tuple[SaveRequest, LocalState]:
        refuse_half_loaded(state)
        state = savable_part(state, request, self._base)
        check_savable(state, overlap=settings.overlap and not request.blocking)
        if self._committer:
            self._committer.check_ownership(overwrite=settings.overwrite)
            if not request.local_only:
                self._committer.make_room(settings.keep)
        return request, state

    def _know(self, state: LocalState, settings: SaveSettings) -> _Known:
        known = self._known
        if known is None or (known.description.shards is not state.shards and known.description.shards != state.shards):
            trained = trained_weights(state, settings.allow_non_finite)
            known = _Known(Description(state.shards), trained, declared_replicas(state.shards, self._group.rank))
        self._known = known
        return known

    def _current_plan(self, known: _Known, digests: bytes, files: int, settings: SaveSettings) -> RankPlan:
        key = digests, files, settings.remove_redundancy, self._unequal
        if self._plan is None or key != self._plan[0]:
            earlier, self._plan = self._plan and self._plan[1], None
            job = merge_ranks(self._group, known.description.blobs).with_unequal(self._unequal)
            if not job.tensors:
                raise InvalidArgumentError("no rank has a tensor to save")
            assignment = divide_into_parts(assign_writers(job, write_all=not settings.remove_redundancy), files)
            shards = known.description.shards
            is_same = earlier and earlier.assignment == assignment and list(earlier.indexes) == [s.name for s in shards]
            # The same plan keeps its snapshot. Otherwise it goes first, so that two never take memory together.
            earlier = earlier if is_same else None
            self._plan = key, earlier or RankPlan(assignment, self._group.rank, shards)
        self._plan[1].watch(known.trained)
        return self._plan[1]
