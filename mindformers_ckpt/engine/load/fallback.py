"""A whole load: the ranks introduce themselves, then try the latest healthy step, and for a resume the earlier ones."""

import gc
import logging
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import msgspec

from mindformers_ckpt.engine.collectives import from_first_rank, share_with
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.load.candidates import Candidates, all_fallbacks, latest_only, with_fallbacks
from mindformers_ckpt.engine.load.loader import Loaded, Loader, LoadRequest
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.errors import CheckpointError, DamagedCheckpointError, some_of
from mindformers_ckpt.formats.identity import moving_on
from mindformers_ckpt.formats.paths import step_of
from mindformers_ckpt.layout.merge import describe, merge
from mindformers_ckpt.threads import Pool

logger = logging.getLogger("mindformers_ckpt")

_REASONS_SHOWN = 4


class NearerResult(NamedTuple):
    """What came of trying the steps in a tier that is nearer than the root."""

    loaded: Loaded | None
    skipped: dict[str, str]  # the steps that were passed over, and why
    error: CheckpointError | None = None  # to raise if the root has no step either


# Collective. It adds the tensors that it has written to to the set.
NearerTier = Callable[[Loader, set[str]], NearerResult]


def load(group: Group, make_request: Callable[[], LoadRequest], nearer: NearerTier | None = None) -> Loaded | None:
    """Collective. Returns None only if the root may be empty, and is."""

    def introduce() -> tuple[LoadRequest, list[bytes]]:
        request = make_request()
        # Rank 0 adds the steps to try, which saves a collective.
        steps = [] if group.rank or nearer else [msgspec.msgpack.encode(_candidates(request))]
        return request, describe(request.state.shards) + steps

    request, (blobs, by_rank) = share_with(group, introduce)
    found = [] if nearer else [msgspec.msgpack.decode(blobs[by_rank[0].pop()], type=Candidates)]
    loader = Loader(group, request, merge(blobs, by_rank))
    overwritten: set[str] = set()

    def attempt() -> Loaded | None:
        candidates = found.pop() if found else from_first_rank(group, lambda: _candidates(request), Candidates)
        return _load_first_intact(loader, candidates, overwritten)

    def from_any_tier() -> Loaded | None:
        near = nearer(loader, overwritten) if nearer else NearerResult(None, {})
        if (loaded := near.loaded or moving_on(attempt)) is None and near.error:
            raise near.error
        if loaded and (near.loaded or near.skipped):
            _note_nearer(loaded.report, near.skipped, group.rank)
        return loaded

    try:
        with closing(Pool("read", request.options.threads, group.size)) as helpers:
            return helpers.lend(from_any_tier)
    except CheckpointError as error:
        if overwritten:
            error.args = (f"{str(error).rstrip('.')}. The parameters are now undefined.",)
        raise


def _candidates(request: LoadRequest) -> Candidates:
    if not request.resuming:
        return latest_only(request.path)
    ignored = [request.base] if request.base else []
    return with_fallbacks(request.path, may_be_empty=request.may_be_empty, ignored=ignored)


def _load_first_intact(loader: Loader, candidates: Candidates, overwritten: set[str]) -> Loaded | None:
    """`overwritten` gains the names of the tensors that a step which then failed has written to."""
    path, group = loader.request.path, loader.group
    if not candidates.folders and not candidates.tracker_problem:
        return None
    skipped = {"tracker": candidates.tracker_problem} if candidates.tracker_problem else {}
    while name := next((name for name in candidates.folders if name not in skipped), None):
        try:
            if name in candidates.known_damage:
                raise DamagedCheckpointError(candidates.known_damage[name])
            checked = loader.check(
                path / name, candidates.first if name == candidates.folders[0] else None, overwritten
            )
            overwritten.update(checked.matches)
            loaded = loader.fill(checked)
        except CheckpointError as error:
            error.step = step_of((path / name).name) if error.step is None else error.step
            if not (loader.request.resuming and isinstance(error, DamagedCheckpointError)):
                raise
            skipped[name] = str(error)
        else:
            loaded.report.skipped = candidates.diverged | skipped
            _log_choice(loaded.report, candidates, group.rank, resuming=loader.request.resuming)
            return loaded
        if name not in candidates.known_damage:
            gc.collect()  # the failure's traceback holds that load's buffers, in a cycle
        if candidates.has_more:
            candidates = from_first_rank(group, lambda: all_fallbacks(path), Candidates)
    message = f"{path} has no intact checkpoint to resume from: {'; '.join(list(skipped.values())[:_REASONS_SHOWN])}"
    if candidates.other_steps:
        steps = some_of(candidates.other_steps)
        message += f". Step {steps} is not an ancestor of the latest; `mfckpt rollback` can choose it"
    raise DamagedCheckpointError(message, file=path)


def _note_nearer(report: LoadReport, skipped: dict[str, str], rank: int) -> None:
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
            "Resumed from step %s, as the tracker says. The root also holds later saves, which were rolled back or "
            "never committed (among step %s).",
            *(report.saved_step, some_of(candidates.other_steps)),
        )
    elif rank == 0 and resuming:
        logger.info("Resumed from %s", report.path)
