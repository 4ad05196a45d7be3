"""Resuming from a root: the latest step, or else the newest intact one before it."""

import gc
import logging

from mindformers_ckpt.engine.candidates import Candidates
from mindformers_ckpt.engine.loader import Loader
from mindformers_ckpt.engine.report import LoadReport
from mindformers_ckpt.errors import CheckpointError, DamagedCheckpointError, some_of

logger = logging.getLogger("mindformers_ckpt")

_REASONS_SHOWN = 4


def resume_from(loader: Loader) -> LoadReport | None:
    path, candidates = loader.request.path, loader.candidates
    if not candidates.folders and not candidates.tracker_problem:
        return None
    skipped = {"tracker": candidates.tracker_problem} if candidates.tracker_problem else {}
    for name in candidates.folders:
        try:
            if name in candidates.known_damage:
                raise DamagedCheckpointError(candidates.known_damage[name])
            report = loader.load(name)
        except DamagedCheckpointError as error:
            skipped[name] = str(error)
        except CheckpointError as error:
            raise loader.explain(error) from error.__cause__
        else:
            report.skipped = skipped
            _log_choice(report, candidates, loader.group.rank)
            return report
        if name not in candidates.known_damage:
            gc.collect()  # the failure's traceback holds that load's buffers, in a cycle
    message = f"{path} has no intact checkpoint to resume from: {'; '.join(list(skipped.values())[:_REASONS_SHOWN])}"
    if candidates.other_steps:
        steps = some_of(candidates.other_steps)
        message += f". Step {steps} is not an ancestor of the latest; `mfckpt rollback` can choose it"
    raise loader.explain(DamagedCheckpointError(message))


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
