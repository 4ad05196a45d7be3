"""Decides where a saved step goes, without losing the step that already has its number."""

from collections.abc import Sequence

from mindformers_ckpt.errors import RootInUseError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Progress, Summary
from mindformers_ckpt.root.catalog import Catalog, Entry
from mindformers_ckpt.root.dependents import has_dependents
from mindformers_ckpt.root.history import run_history
from mindformers_ckpt.root.publisher import Placing, unused_kept_name
from mindformers_ckpt.root.retention import KeepPolicy, is_wanted_for_itself


def check_replaceable(catalog: Catalog, progress: Progress, run_id: str, *, has_optimizer: bool) -> None:
    """Refuse a save that would take the number of a base, or of the run's newest optimizer state with none."""
    replaced = catalog.entries.get(progress.step)
    if replaced is None:
        return
    others = [summary.progress for summary in catalog.summaries if summary is not replaced.summary]
    for user in (progress, *others):
        if user.base and catalog.root.locate(user.base.path).resolve() == replaced.folder.resolve():
            raise RootInUseError(
                f"{replaced.folder} is the base of step {user.step}, so it cannot be replaced", file=replaced.folder
            )
    resumable = [summary for summary in catalog.summaries if summary.lineage.run_id == run_id and summary.has_optimizer]
    newest = max(resumable, key=lambda summary: summary.lineage.sequence, default=None)
    if newest and newest is replaced.summary and not has_optimizer:
        raise RootInUseError(
            f"{replaced.folder} holds the run's newest optimizer state, which this save lacks; "
            "choose another step or root",
            file=replaced.folder,
        )


def place(catalog: Catalog, new: Summary, policies: Sequence[KeepPolicy]) -> Placing:
    """Place a step. Of two that have one number, one is kept aside, where it stays under its run's retention.

    The tracker stays on a healthy step while the run has one, so that stock MindFormers does not take a diverged one.
    """
    root, step = catalog.root, new.progress.step
    folder, old = root / paths.step_folder(step), catalog.entries.get(step)
    if old and new.divergence and not old.divergence:
        return Placing(root / unused_kept_name(root, new.lineage.sequence, step), None, catalog.tracked_step)
    keep_as = None
    if old and (has_dependents(old.folder) or not _is_superseded(old, new, catalog, policies)):
        keep_as = unused_kept_name(root, old.sequence, step)
    is_tracked = not new.divergence or not run_history(catalog, tip=new.lineage).resumable
    return Placing(folder, step if is_tracked else None, catalog.tracked_step, keep_as)


def _is_superseded(old: Entry, new: Summary, catalog: Catalog, policies: Sequence[KeepPolicy]) -> bool:
    """Whether the new step is the old one saved again, and not other work under a number that has come round."""
    summary = old.summary
    if summary is None or summary.lineage.run_id != new.lineage.run_id:
        return False
    samples = summary.progress.consumed_samples, new.progress.consumed_samples
    history = sorted([new, *catalog.summaries], key=lambda one: -one.lineage.sequence)
    return (
        (None in samples or samples[0] == samples[1])
        and summary.weights_digest == new.weights_digest
        and (new.has_optimizer or not summary.has_optimizer)
        and (new.progress.pinned or not catalog.is_pinned(old))
        and not catalog.holds.keep(old.step, summary)
        and not is_wanted_for_itself(summary, history, policies)
    )
