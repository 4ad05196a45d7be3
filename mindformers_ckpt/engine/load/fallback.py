"""A whole load: the ranks introduce themselves, then try the best step, and for a resume the next ones."""

import gc
import logging
from contextlib import closing
from functools import partial
from typing import NamedTuple, Protocol

import msgspec
from msgspec import Struct

from mindformers_ckpt.engine.collectives import from_first_rank, share_with
from mindformers_ckpt.engine.deferred import Deferred
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.load.candidates import Candidates, all_fallbacks, best_only, with_fallbacks
from mindformers_ckpt.engine.load.loader import Loaded, Loader, LoadRequest
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.errors import CheckpointError, CheckpointPrunedError, DamagedCheckpointError, some_of
from mindformers_ckpt.formats.identity import MOST_TRIES_IF_PRUNED
from mindformers_ckpt.formats.paths import step_of
from mindformers_ckpt.layout.merge import describe, merge
from mindformers_ckpt.threads import Pool

logger = logging.getLogger("mindformers_ckpt")

_REASONS_SHOWN = 4


class LocalResult(NamedTuple):
    """What came of trying the local tier's steps."""

    loaded: Loaded | None
    skipped: dict[str, str]  # the steps that were passed over, and why
    error: CheckpointError | None = None  # to raise if the root has no step either


class LocalTier(Protocol):
    def load(self, loader: Loader) -> LocalResult:
        """Collective. Load the best local step, unless the root has a better one."""


class _Introduction(Struct):
    """What a rank tells the others along with its shards."""

    needs_optimizer: bool
    candidates: Candidates | None = None  # from rank 0, which saves a collective


def load(group: Group, request: Deferred[LoadRequest], local: LocalTier | None = None) -> Loaded | None:
    """Collective. Load the best step of the local tier or else of the root. None if the root may be empty, and is."""
    with (introduced := Deferred[tuple[LoadRequest, list[bytes]]]()):
        own = request.get()
        candidates = _candidates(own, own.needs_optimizer) if group.rank == 0 and local is None else None
        introduction = msgspec.msgpack.encode(_Introduction(own.needs_optimizer, candidates))
        introduced.set((own, [*describe(own.state.shards), introduction]))
    request.clear()
    own, (blobs, by_rank) = share_with(group, introduced.get)
    said = {index: msgspec.msgpack.decode(blobs[index], type=_Introduction) for index in {r[-1] for r in by_rank}}
    first_rank = said[by_rank[0][-1]]
    needs_optimizer = any(one.needs_optimizer for one in said.values())
    loader = Loader(group, own, merge(blobs, [indexes[:-1] for indexes in by_rank]), needs_optimizer=needs_optimizer)
    candidates = first_rank.candidates if first_rank.needs_optimizer == needs_optimizer else None
    try:
        with closing(Pool("read", own.options.threads, group.size)) as helpers:
            return helpers.lend(partial(_load_best, loader, local, candidates))
    except CheckpointError as error:
        if loader.overwritten:
            error.args = (f"{str(error).rstrip('.')}. The parameters are now undefined.",)
        raise


def _candidates(request: LoadRequest, needs_optimizer: bool) -> Candidates:
    if not request.resuming:
        return best_only(request.path, needs_optimizer=needs_optimizer)
    return with_fallbacks(
        request.path,
        may_be_empty=request.may_be_empty,
        needs_optimizer=needs_optimizer,
        ignored=[request.base] if request.base else [],
    )


def _load_best(loader: Loader, local: LocalTier | None, candidates: Candidates | None) -> Loaded | None:
    near = local.load(loader) if local else LocalResult(None, {})
    loaded = near.loaded
    for tries_left in () if loaded else reversed(range(MOST_TRIES_IF_PRUNED)):
        try:
            choose = partial(_candidates, loader.request, loader.needs_optimizer)
            loaded = _load_first_intact(loader, candidates or from_first_rank(loader.group, choose, Candidates))
            break
        except CheckpointPrunedError:
            if not tries_left:
                raise
            candidates = None
    if loaded is None and near.error:
        raise near.error
    if loaded and (near.loaded or near.skipped):
        _note_local(loaded.report, near.skipped, loader.group.rank)
    return loaded


def _load_first_intact(loader: Loader, candidates: Candidates) -> Loaded | None:
    path, group = loader.request.path, loader.group
    if not candidates.folders and not candidates.tracker_problem:
        return None
    skipped = {"tracker": candidates.tracker_problem} if candidates.tracker_problem else {}
    while name := next((name for name in candidates.folders if name not in skipped), None):
        try:
            if name in candidates.known_damage:
                raise DamagedCheckpointError(candidates.known_damage[name])
            seen = candidates.first if name == candidates.folders[0] else None
            loaded = loader.fill(loader.check(path / name, seen))
        except CheckpointError as error:
            error.step = step_of((path / name).name) if error.step is None else error.step
            if not (loader.request.resuming and isinstance(error, DamagedCheckpointError)):
                raise
            skipped[name] = str(error)
        else:
            loaded.report.skipped = candidates.passed_over | skipped
            _log_choice(loaded.report, candidates, group.rank, resuming=loader.request.resuming)
            return loaded
        if name not in candidates.known_damage:
            gc.collect()  # the failure's traceback holds that load's buffers, in a cycle
        if candidates.has_more:
            choose = partial(all_fallbacks, path, may_be_empty=False, needs_optimizer=loader.needs_optimizer)
            candidates = from_first_rank(group, choose, Candidates)
    message = f"{path} has no intact checkpoint to resume from: {'; '.join(list(skipped.values())[:_REASONS_SHOWN])}"
    if candidates.other_steps:
        steps = some_of(candidates.other_steps)
        message += f". Step {steps} is not an ancestor of the latest; `mfckpt rollback` can choose it"
    raise DamagedCheckpointError(message, file=path)


def _note_local(report: LoadReport, skipped: dict[str, str], rank: int) -> None:
    report.skipped = skipped | report.skipped
    if rank == 0 and skipped:
        logger.warning("FALLING BACK to step %s: %s", report.saved_step, "; ".join(skipped.values()))
    elif rank == 0:
        logger.info("Resumed from step %s in the %s tier", report.saved_step, report.tier)


def _log_choice(report: LoadReport, candidates: Candidates, rank: int, *, resuming: bool) -> None:
    if report.skipped:
        reasons = "; ".join(report.skipped.values())
        logger.warning("FALLING BACK to step %s, the newest intact checkpoint: %s", report.saved_step, reasons)
    elif rank == 0 and resuming and candidates.has_later_commits:
        logger.warning(
            "Resumed from step %s, the run's latest checkpoint. The directory also holds later saves that were rolled "
            "back or never committed (see step %s).",
            *(report.saved_step, some_of(candidates.other_steps)),
        )
    elif rank == 0 and resuming:
        logger.info("Resumed from %s", report.path)
