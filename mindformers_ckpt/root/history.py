"""Where a run stands: the steps that it can carry on from, best first, and those that it needs.

`run_history` is the one answer to that. It is a pure function of what a root and the local tier hold, and resumes,
readers, the tracker and retention all ask it.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Base, Lineage, Summary
from mindformers_ckpt.root.catalog import Catalog, Entry
from mindformers_ckpt.root.local_record import Head, LocalRecord


@dataclass(frozen=True)
class History:
    """A run's steps. A step in the root is an `Entry`, and a local step is its `Summary`. All lists are newest first.

    Attributes:
        line: The run's last commit in the root, then its ancestors. Steps that a rollback has left are not in it.
        resumable: The steps of `line` that have not diverged. Some may turn out to be damaged.
        diverged: The diverged steps that the run committed after the first of `resumable`.
        needed: The steps of the root that stay whatever the policies say.
        run_id: The run's id, or None if the root cannot tell.
        is_new_run: Whether the run has been started among another's steps, and has none in the root yet.
        record: The root's record of the local tier, brought up to date. None if no local step counts.
        local: The local steps that count, healthy or not.
    """

    line: list[Entry]
    resumable: list[Entry]
    diverged: list[Entry]
    needed: list[Entry]
    run_id: str | None
    is_new_run: bool
    record: LocalRecord | None
    local: list[Summary]

    @property
    def head(self) -> Entry | None:
        """The newest healthy step in the root."""
        return next(iter(self.resumable), None)

    @property
    def trackable(self) -> list[Entry]:
        """The healthy steps that the tracker can name."""
        return [entry for entry in self.resumable if not entry.is_kept_aside]

    @property
    def local_bases(self) -> tuple[Base, ...]:
        """The bases that local steps rest on, which have to stay too."""
        return self.record.bases if self.record else ()

    def best_first(self, *, needs_optimizer: bool) -> list[Entry | Summary]:
        """List the steps to try, of both tiers. A step without an optimizer never hides one that has it."""
        local = [step for step in self.local if not step.divergence]
        steps: list[Entry | Summary] = [*local, *self.resumable]
        if needs_optimizer and any(step.has_optimizer for step in steps):
            return [step for step in steps if step.has_optimizer or (isinstance(step, Entry) and step.problem)]
        current = [step for step in local if self.record and not self.record.is_behind_head(step)]
        return [*current, *self.resumable]


def run_history(
    catalog: Catalog,
    record: LocalRecord | None = None,
    local: Iterable[Summary] = (),
    *,
    tip: Lineage | None = None,
    through: str | None = None,
) -> History:
    """Work out where the root's current run stands.

    Args:
        catalog: What the root holds.
        record: The root's record of the local tier, as it is stored.
        local: The steps that were found in the hosts' local folders, of any job.
        tip: Describe the run that has reached this commit, in place of the one that the root names.
        through: The id of a save on that run's line. A step that was copied in may have the same lineage as it.
    """
    line = _current_line(catalog) if tip is None else _line_to(catalog, tip, through)
    resumable = [entry for entry in line if not entry.divergence]
    branch = catalog.branch.first if catalog.branch and catalog.is_tracker_overruled and catalog.all_entries else None
    lineage = line[0].lineage if line else tip or branch
    run_id = lineage.run_id if lineage else None
    is_new_run = not line and branch is not None and branch.parent is None and branch.adopted_step is None

    with_optimizer = [entry for entry in resumable or line if entry.summary and entry.has_optimizer]
    tracked = [catalog.tracked] if catalog.tracked else []
    needed = [*line[:1], *resumable[:1], *with_optimizer[:1], *tracked]

    valid = _valid_record(record, catalog, resumable, run_id) if record else None
    numbered = {valid.number_of(step): step for step in local if valid.counts(step)} if valid else {}
    counting = [numbered[number] for number in sorted(numbered, reverse=True)]
    return History(line, resumable, _diverged(catalog, line, resumable), needed, run_id, is_new_run, valid, counting)


def _current_line(catalog: Catalog) -> list[Entry]:
    latest = catalog.latest
    if catalog.is_tracker_overruled:
        newest = _newest_on_branch(catalog, catalog.all_entries)
        unreadable = [latest] if latest and latest.problem else []
        return unreadable + (_line_from(catalog, newest) if newest else [])
    if latest and not latest.problem:
        return _line_from(catalog, latest)
    # The latest step cannot name its ancestors, so take the newest up to it on the last branch.
    limit = paths.MAX_STEP if catalog.tracked_step is None else catalog.tracked_step
    earlier = [entry for entry in catalog.entries.values() if entry.step <= limit]
    newest = _newest_on_branch(catalog, earlier)
    unreadable = [entry for entry in reversed(earlier) if entry.problem and (not newest or entry.step > newest.step)]
    return unreadable + (_line_from(catalog, newest) if newest else [])


def _newest_on_branch(catalog: Catalog, entries: list[Entry]) -> Entry | None:
    readable = (entry for entry in entries if not entry.problem and _is_on_branch(catalog, entry))
    latest = catalog.latest
    return max(readable, key=lambda entry: (entry.sequence, entry is latest, entry.step), default=None)


def _line_from(catalog: Catalog, newest: Entry) -> list[Entry]:
    """List a step and its ancestors."""
    if newest.lineage:
        return [newest, *(entry for entry in _line_to(catalog, newest.lineage) if entry is not newest)]
    # MindFormers records no lineage, so go down by step number until one of ours takes over.
    line = [newest]
    for entry in reversed(catalog.entries.values()):
        if entry.step < newest.step and entry.is_foreign:
            line.append(entry)
        elif entry.step < newest.step and entry.summary and _is_on_branch(catalog, entry):
            return line + _line_from(catalog, entry)
    return line


def _line_to(catalog: Catalog, tip: Lineage, through: str | None = None) -> list[Entry]:
    """List the commit `tip`, if the root has it, and its ancestors."""
    ours = [e for e in catalog.all_entries if e.lineage and (e.lineage == tip or tip.descends_from(e.lineage))]
    foreign = [entry for entry in reversed(catalog.entries.values()) if _is_adopted(entry, tip)]
    latest = catalog.latest

    def order(entry: Entry) -> tuple[int, bool, bool]:
        return -entry.sequence, Head.of(entry).attempt != through, entry is not latest

    return sorted(ours, key=order) + foreign


def _is_adopted(entry: Entry, lineage: Lineage) -> bool:
    """Whether MindFormers wrote the step before the run took its root over."""
    return entry.is_foreign and lineage.adopted_step is not None and entry.step <= lineage.adopted_step


def _is_on_branch(catalog: Catalog, entry: Entry) -> bool:
    if catalog.branch is None:
        return True
    first = catalog.branch.first
    if entry.lineage is None:
        return _is_adopted(entry, first)
    return entry.sequence >= first.sequence or first.descends_from(entry.lineage)


def _diverged(catalog: Catalog, line: list[Entry], resumable: list[Entry]) -> list[Entry]:
    """The tracker stays on a healthy step, so these may also descend from the line's first."""
    if not line:
        return []
    newest = line[0]

    def is_later(lineage: Lineage) -> bool:
        return lineage.descends_from(newest.lineage) if newest.lineage else lineage.adopted_step == newest.step

    later = [entry for entry in catalog.all_entries if entry.divergence and entry.lineage and is_later(entry.lineage)]
    passed = line[: line.index(resumable[0])] if resumable else line
    return sorted(later + passed, key=lambda entry: -entry.sequence)


def _valid_record(
    record: LocalRecord, catalog: Catalog, resumable: list[Entry], run_id: str | None
) -> LocalRecord | None:
    """Local steps count only while the root's newest healthy step is the one that their job has left there."""
    head = next(iter(resumable), None)
    if head and head.summary and record.upload and head.summary.attempt == record.upload[0]:
        return record.after_upload(head.summary)  # the job died before it could note that commit
    if record.head.step is not None and not catalog.all_entries:
        return None  # the root has been emptied
    # Damage to the head is no reason to lose the local steps too.
    if head and isinstance(head.problem, DamagedCheckpointError) and head.step == record.head.step:
        return record
    if catalog.tracked is None and catalog.tracked_step is not None and catalog.tracked_step == record.head.step:
        return record
    # An earlier release took the tracked step for the head, also if that had diverged.
    noted = record.head.attempt, record.upload[0] if record.upload else None
    if head is None and catalog.latest and catalog.latest.divergence and Head.of(catalog.latest).attempt in noted:
        return record
    # With a head, that tells the root's state. An earlier release left another run's there until the first full save.
    is_same_run = head is not None or run_id in (None, record.parent.run_id)
    return record if Head.of(head) == record.head and is_same_run else None
