"""Where a new step goes, without losing the step that already has its number."""

from collections.abc import Sequence
from dataclasses import replace

from mindformers_ckpt.errors import RootInUseError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import holds_optimizer
from mindformers_ckpt.formats.native.manifest import Progress, Summary
from mindformers_ckpt.layout.ownership import Assignment
from mindformers_ckpt.root import commit
from mindformers_ckpt.root.catalog import Catalog, Entry
from mindformers_ckpt.root.dependents import has_dependents
from mindformers_ckpt.root.retention import KeepPolicy, is_wanted_for_itself


def check_replaceable(catalog: Catalog, progress: Progress, run_id: str, assignment: Assignment) -> None:
    if (replaced := catalog.entries.get(progress.step)) is None:
        return
    others = [summary.progress for summary in catalog.summaries if summary is not replaced.summary]
    for user in (progress, *others):
        if user.base and catalog.root.locate(user.base.path).resolve() == replaced.folder.resolve():
            raise RootInUseError(
                f"{replaced.folder} is the base of step {user.step}, so it cannot be replaced", file=replaced.folder
            )
    resumable = [summary for summary in catalog.summaries if summary.lineage.run_id == run_id and summary.has_optimizer]
    newest = max(resumable, key=lambda summary: summary.lineage.sequence, default=None)
    if newest and newest is replaced.summary and not holds_optimizer(assignment):
        raise RootInUseError(
            f"{replaced.folder} holds the run's newest optimizer state, which this save lacks; "
            "choose another step or root",
            file=replaced.folder,
        )


def place(catalog: Catalog, new: Summary, policies: Sequence[KeepPolicy]) -> commit.Placing:
    """A step that is kept aside stays under its run's retention."""
    step, root = new.progress.step, catalog.root
    entry, old, keep_as = Entry(step, root / paths.step_folder(step), new), catalog.entries.get(step), None
    if old and new.divergence and not old.divergence:
        entry = replace(entry, folder=root / commit.unused_kept_name(root, new.lineage.sequence, step))
    elif old and (has_dependents(old.folder) or not _is_superseded(old, new, catalog, policies)):
        keep_as = commit.unused_kept_name(root, old.sequence, step)
    return commit.Placing(entry.folder, _step_to_track(catalog, entry), catalog.tracked_step, keep_as)


def _is_superseded(old: Entry, new: Summary, catalog: Catalog, policies: Sequence[KeepPolicy]) -> bool:
    """Whether the new step is the old one saved again, and not other work under a number that has come round."""
    if (summary := old.summary) is None or summary.lineage.run_id != new.lineage.run_id:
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


def _step_to_track(catalog: Catalog, entry: Entry) -> int | None:
    """The tracker stays on a healthy step, so that stock MindFormers does not resume from a diverged one either."""
    healthy = (one for one in catalog.ancestors(entry) if not one.divergence) if entry.divergence else iter(())
    if (ancestor := next(healthy, None)) and not ancestor.is_kept_aside:
        return ancestor.step
    return catalog.tracked_step if entry.is_kept_aside else entry.step
