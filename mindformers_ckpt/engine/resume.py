"""Resuming from a root: the latest step, or else the newest intact one before it."""

import logging
from pathlib import Path

from msgspec import Struct

from mindformers_ckpt.engine.loader import Loader
from mindformers_ckpt.engine.meeting import from_first_rank
from mindformers_ckpt.engine.report import LoadReport
from mindformers_ckpt.errors import CheckpointError, DamagedCheckpointError, some_of
from mindformers_ckpt.storage.catalog import is_root, read_catalog
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.opening import list_existing

logger = logging.getLogger("mindformers_ckpt")

_REASONS_SHOWN = 4


class _Candidates(Struct):
    """Rank 0's view of a path, which all ranks follow."""

    folders: list[str]  # relative to the path, in the order to try them
    known_damage: dict[str, str] = {}
    tracker_problem: str | None = None
    other_steps: list[int] = []
    has_later_commits: bool = False


def resume_from(loader: Loader, *, may_be_empty: bool) -> LoadReport | None:
    path = loader.request.path
    candidates = from_first_rank(loader.group, lambda: _look(loader.fs, path, may_be_empty), _Candidates)
    if not candidates.folders and not candidates.tracker_problem:
        return None
    skipped = {"tracker": candidates.tracker_problem} if candidates.tracker_problem else {}
    for name in candidates.folders:
        try:
            if name in candidates.known_damage:
                raise DamagedCheckpointError(candidates.known_damage[name])
            report = loader.load(path / name)
        except DamagedCheckpointError as error:
            skipped[name] = str(error)
        except CheckpointError as error:
            raise loader.explain(error) from error.__cause__
        else:
            report.skipped = skipped
            _log_choice(report, candidates, loader.group.rank)
            return report
    message = f"{path} has no intact checkpoint to resume from: {'; '.join(list(skipped.values())[:_REASONS_SHOWN])}"
    if candidates.other_steps:
        steps = some_of(candidates.other_steps)
        message += f". Step {steps} is not an ancestor of the latest; `mfckpt rollback` can choose it"
    raise loader.explain(DamagedCheckpointError(message))


def _look(fs: FileSystem, path: Path, may_be_empty: bool) -> _Candidates:
    listing = list_existing(fs, path)
    if not is_root(listing):
        # Tensor files are never passed over for a fresh start, even right in the root.
        is_empty = may_be_empty and not any(name.endswith(".safetensors") for name in listing)
        return _Candidates([] if is_empty else ["."])
    catalog = read_catalog(fs, path)
    order = catalog.resume_order()
    return _Candidates(
        [entry.folder.name for entry in order],
        {entry.folder.name: str(entry.problem) for entry in order if isinstance(entry.problem, DamagedCheckpointError)},
        catalog.tracker_problem(),
        sorted(catalog.entries.keys() - {entry.step for entry in order}),
        bool(order) and 0 < order[0].sequence < catalog.last_sequence,
    )


def _log_choice(report: LoadReport, candidates: _Candidates, rank: int) -> None:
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
