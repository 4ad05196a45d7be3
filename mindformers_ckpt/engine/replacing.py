"""Saving a step number that the root already has, without losing what was promised safe."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mindformers_ckpt.errors import RootInUseError
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.layout.shard import OPTIMIZER
from mindformers_ckpt.storage import commit, paths
from mindformers_ckpt.storage.catalog import Catalog, Entry
from mindformers_ckpt.storage.dependents import has_dependents
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.manifest import Progress
from mindformers_ckpt.storage.retention import KeepPolicy, is_milestone

logger = logging.getLogger("mindformers_ckpt")


def check_replaceable(catalog: Catalog, progress: Progress, run_id: str, assignment: Assignment) -> None:
    if (replaced := catalog.entries.get(progress.step)) is None:
        return
    others = [summary.progress for summary in catalog.summaries if summary is not replaced.summary]
    for user in (progress, *others):
        if user.base and Path(user.base.path).resolve() == replaced.folder.resolve():
            raise RootInUseError(f"{replaced.folder} is the base of step {user.step}, so it cannot be replaced")
    resumable = [summary for summary in catalog.summaries if summary.lineage.run_id == run_id and summary.has_optimizer]
    newest = max(resumable, key=lambda summary: summary.lineage.sequence, default=None)
    if newest and newest is replaced.summary and not any(t.role == OPTIMIZER for t in assignment.job.tensors):
        raise RootInUseError(
            f"{replaced.folder} holds the run's newest optimizer state, which this save lacks; "
            "choose another step or root"
        )


def preserve_milestone(fs: FileSystem, before: Catalog, latest: Entry, policies: Sequence[KeepPolicy]) -> None:
    """After a rollback or a larger batch size, step numbers come round again with other weights under them."""
    replaced = before.entries.get(latest.step)
    if not (replaced and (old := replaced.summary) and (new := latest.summary)):
        return
    samples = old.progress.consumed_samples, new.progress.consumed_samples
    is_earlier = None not in samples and samples[0] != samples[1] and new.lineage.descends_from(old.lineage)
    loses_pin = old.progress.pinned and not (new.progress.pinned and new.weights_digest == old.weights_digest)
    is_base = has_dependents(fs, before.root / (paths.REPLACED + paths.step_folder(latest.step)))
    if loses_pin or is_base or (is_earlier and is_milestone(old, before.summaries, policies)):
        name = f"kept_{old.lineage.sequence}_{replaced.folder.name}"
        commit.preserve_replaced_step(fs, before.root, latest.step, name)
        logger.warning("Step %d has come round again; the earlier one is now %s", latest.step, before.root / name)
