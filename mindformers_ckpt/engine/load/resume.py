"""Choosing the step to load: the latest healthy one, or for a resume the newest intact one before it."""

import gc
import logging

from mindformers_ckpt.engine.collectives import from_first_rank
from mindformers_ckpt.engine.load.candidates import Candidates, all_fallbacks
from mindformers_ckpt.engine.load.loader import Loader
from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.errors import CheckpointError, CheckpointPrunedError, DamagedCheckpointError, some_of
from mindformers_ckpt.formats.identity import moving_on

logger = logging.getLogger("mindformers_ckpt")

_REASONS_SHOWN = 4


def resume_from(loader: Loader) -> LoadReport | None:
    """Collective. None if a root that may be empty is so."""

    def attempt() -> LoadReport | None:
        try:
            return _load_first_intact(loader)
        except CheckpointPrunedError:
            loader.candidates = from_first_rank(loader.group, loader.find_candidates, Candidates)
            raise

    try:
        return moving_on(attempt)
    except CheckpointError as error:
        raise loader.explain(error) from error.__cause__


def _load_first_intact(loader: Loader) -> LoadReport | None:
    path, candidates = loader.request.path, loader.candidates
    if not candidates.folders and not candidates.tracker_problem:
        return None
    skipped = {"tracker": candidates.tracker_problem} if candidates.tracker_problem else {}
    while name := next((name for name in candidates.folders if name not in skipped), None):
        try:
            if name in candidates.known_damage:
                raise DamagedCheckpointError(candidates.known_damage[name])
            report = loader.load(name)
        except DamagedCheckpointError as error:
            if not loader.request.resuming:
                raise
            skipped[name] = str(error)
        else:
            report.skipped = candidates.diverged | skipped
            _log_choice(report, candidates, loader.group.rank)
            return report
        if name not in candidates.known_damage:
            gc.collect()  # the failure's traceback holds that load's buffers, in a cycle
        if candidates.has_more:
            candidates = from_first_rank(loader.group, lambda: all_fallbacks(loader.fs, path), Candidates)
    message = f"{path} has no intact checkpoint to resume from: {'; '.join(list(skipped.values())[:_REASONS_SHOWN])}"
    if candidates.other_steps:
        steps = some_of(candidates.other_steps)
        message += f". Step {steps} is not an ancestor of the latest; `mfckpt rollback` can choose it"
    raise DamagedCheckpointError(message)


def _log_choice(report: LoadReport, candidates: Candidates, rank: int) -> None:
    if report.skipped:
        reasons = "; ".join(report.skipped.values())
        logger.warning("FALLING BACK to step %s, the newest intact checkpoint: %s", report.saved_step, reasons)
    elif rank == 0 and candidates.has_later_commits:
        logger.warning(
            "Resumed from step %s, as the tracker says. The root also holds later saves, which were rolled back or "
            "never committed (among step %s).",
            *(report.saved_step, some_of(candidates.other_steps)),
        )
    elif rank == 0:
        logger.info("Resumed from %s", report.path)
