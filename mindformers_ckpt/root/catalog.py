"""What a root holds, and in which order a resume would try it. Reading it takes no lock."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec

from mindformers_ckpt.errors import CheckpointError, CheckpointPrunedError, DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import StepIdentity
from mindformers_ckpt.formats.native.manifest import Lineage, Summary, read_summary
from mindformers_ckpt.formats.tensor_file.header import JSON_ERRORS
from mindformers_ckpt.root.holds import Holds, read_holds
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

_MAX_TRACKER_BYTES = 1024
_MAX_BRANCH_BYTES = 16 << 20
_MOST_LOOKS = 20


@dataclass(frozen=True)
class Entry:
    step: int
    folder: Location
    summary: Summary | None = None  # None if MindFormers wrote it, or if there is a problem
    problem: CheckpointError | None = None  # why our manifest cannot be used

    @property
    def is_foreign(self) -> bool:
        return self.summary is None and self.problem is None

    @property
    def sequence(self) -> int:
        return self.summary.lineage.sequence if self.summary else 0

    @property
    def divergence(self) -> str | None:
        return self.summary.divergence if self.summary else None

    @property
    def is_kept_aside(self) -> bool:
        """Whether another step has its number's folder. The tracker cannot name such a step."""
        return paths.kept_step_of(self.folder.name) is not None


@dataclass(frozen=True)
class Catalog:
    root: Location
    entries: dict[int, Entry]  # by step, ascending
    has_tracker: bool
    tracked_step: int | None  # None if the tracker is missing or unreadable
    branch: Lineage | None = None  # of the first commit after the last fork
    kept_aside: list[Entry] = field(default_factory=list)
    holds: Holds = field(default_factory=Holds)

    @property
    def all_entries(self) -> list[Entry]:
        return [*self.entries.values(), *self.kept_aside]

    @property
    def tracked(self) -> Entry | None:
        return None if self.tracked_step is None else self.entries.get(self.tracked_step)

    @property
    def is_empty(self) -> bool:
        return not self.entries and not self.has_tracker

    @property
    def last_sequence(self) -> int:
        return max((entry.sequence for entry in self.all_entries), default=0)

    @property
    def summaries(self) -> list[Summary]:
        return [entry.summary for entry in self.all_entries if entry.summary]

    def is_pinned(self, entry: Entry) -> bool:
        return self.holds.is_pinned(entry.step, entry.summary)

    def after_commit(self, entry: Entry, tracked_step: int | None, replaced_as: str | None) -> "Catalog":
        """As it will be once `entry` is committed, and the step in its folder is renamed, or else deleted."""
        if entry.is_kept_aside:
            return replace(self, tracked_step=tracked_step, kept_aside=[*self.kept_aside, entry])
        moved = [replace(self.entries[entry.step], folder=self.root / replaced_as)] if replaced_as else []
        entries = dict(sorted({**self.entries, entry.step: entry}.items()))
        return replace(self, entries=entries, tracked_step=tracked_step, kept_aside=self.kept_aside + moved)

    def tracker_problem(self) -> str | None:
        tracker = self.root / paths.TRACKER
        if self.tracked_step is None:
            return f"{tracker} is {'unreadable' if self.has_tracker else 'missing'}"
        if self.tracked_step not in self.entries:
            return f"{tracker} names step {self.tracked_step}, which is not there"
        return None

    def resume_order(self) -> list[Entry]:
        """The steps that a resume tries: those of the current line that had not diverged."""
        return [entry for entry in self.line() if not entry.divergence]

    def passed_over(self) -> list[Entry]:
        """The diverged steps that the run saved after the first step of `resume_order`, newest first."""
        line, order = self.line(), self.resume_order()
        if not line or not (head := line[0].summary):
            later = [entry for entry in self.all_entries if line and _is_adopted_from(entry, line[0])]
        else:
            later = [e for e in self.all_entries if e.summary and e.summary.lineage.descends_from(head.lineage)]
        skipped = line[: line.index(order[0])] if order else line
        return sorted((entry for entry in later + skipped if entry.divergence), key=lambda entry: -entry.sequence)

    def line(self) -> list[Entry]:
        """The latest step, then its ancestors, newest first. Steps left behind by a rollback are not in it."""
        if (tracked := self.tracked) and not tracked.problem:
            return [tracked, *self.ancestors(tracked)]
        # The latest step cannot name its ancestors, so take the newest up to it on the last branch.
        limit = paths.MAX_STEP if self.tracked_step is None else self.tracked_step
        earlier = [entry for entry in self.entries.values() if entry.step <= limit]
        readable = [entry for entry in earlier if not entry.problem and self._is_on_branch(entry)]
        head = max(readable, key=lambda entry: (entry.sequence, entry.step), default=None)
        unreadable = [entry for entry in reversed(earlier) if entry.problem and (not head or entry.step > head.step)]
        return [*unreadable, head, *self.ancestors(head)] if head else unreadable

    def ancestors(self, head: Entry) -> list[Entry]:
        entries = list(self.entries.values())
        if head.summary is None:
            # With no lineage, go down by step number until one of ours takes over.
            earlier = [entry for entry in reversed(entries) if entry.step < head.step and not entry.problem]
            earlier = [entry for entry in earlier if entry.is_foreign or self._is_on_branch(entry)]
            for position, entry in enumerate(earlier):
                if entry.summary:
                    return [*earlier[: position + 1], *self.ancestors(entry)]
            return earlier
        lineage = head.summary.lineage
        ours = [entry for entry in self.all_entries if entry.summary and lineage.descends_from(entry.summary.lineage)]
        adopted = -1 if lineage.adopted_step is None else lineage.adopted_step
        foreign = [entry for entry in reversed(entries) if entry.is_foreign and entry.step <= adopted]
        return sorted(ours, key=lambda entry: -entry.sequence) + foreign

    def _is_on_branch(self, entry: Entry) -> bool:
        if self.branch is None:
            return True
        if entry.summary is None:
            return self.branch.adopted_step is not None and entry.step <= self.branch.adopted_step
        return entry.sequence >= self.branch.sequence or self.branch.descends_from(entry.summary.lineage)


def is_native(listing: Sequence[str]) -> bool:
    return paths.MANIFEST in listing or any(
        name.startswith("rank-") and name.endswith(paths.STATE_SUFFIX) for name in listing
    )


def is_root(listing: Sequence[str]) -> bool:
    return paths.TRACKER in listing or any(
        paths.step_of(name) is not None or paths.replaced_step_of(name) is not None for name in listing
    )


def read_catalog(root: Location, known: Mapping[str, Entry] | None = None) -> Catalog:
    """`known` entries, by folder name, are not read again. A job may be committing and pruning meanwhile."""
    looked = None
    for _ in range(_MOST_LOOKS):
        # The tracker comes first: the step that it names is then in the listing, even during a commit.
        has_tracker, tracked_step = read_tracker(root)
        with reading():
            listing = root.list()
        entries, kept_aside = _read_entries(root, listing, known or {})
        is_settled = tracked_step in entries and not any(_has_vanished(entry) for entry in entries.values())
        if is_settled or looked == (looked := (tracked_step, {n for n in listing if n != paths.WORK})):
            break
    return Catalog(
        root,
        {step: entry for step, entry in sorted(entries.items()) if not _has_vanished(entry)},
        has_tracker,
        tracked_step,
        read_branch(root) if paths.BRANCH in listing else None,
        [entry for entry in kept_aside if not _has_vanished(entry)],
        read_holds(root) if paths.HOLDS in listing else Holds(),
    )


def read_latest(root: Location) -> Entry | None:
    """The tracked step, if all is well with it, at a cost that does not grow with the root."""
    _, step = read_tracker(root)
    if step is None or step < 0:
        return None
    entry = read_entry(step, root / paths.step_folder(step))
    return None if entry.problem or entry.divergence else entry


def read_tracker(root: Location) -> tuple[bool, int | None]:
    """Whether there is a tracker, and the step that it names if it can be understood."""
    with suppress(ValueError, DamagedCheckpointError), reading():
        return True, int((root / paths.TRACKER).get(_MAX_TRACKER_BYTES).decode("utf-8-sig"))
    return (root / paths.TRACKER).exists(), None


def read_entry(step: int, folder: Location) -> Entry:
    try:
        with (identity := StepIdentity(folder)).unless_pruned():
            with reading():
                if not identity.has_manifest and not is_native(folder.list()):
                    if identity.has_gone():
                        raise identity.pruned()
                    return Entry(step, folder)
            summary = read_summary(folder)
        if summary.progress.step != step:
            raise DamagedCheckpointError(
                f"{folder / paths.MANIFEST} belongs to step {summary.progress.step}", file=folder / paths.MANIFEST
            )
        return Entry(step, folder, summary)
    except CheckpointError as error:
        error.step = step
        return Entry(step, folder, problem=error)


def _read_entries(
    root: Location, listing: Sequence[str], known: Mapping[str, Entry]
) -> tuple[dict[int, Entry], list[Entry]]:
    entries: dict[int, Entry] = {}
    kept_aside = []
    for name in sorted(listing, reverse=True):  # a step that is being replaced sorts last, and counts while absent
        if (step := paths.step_of(name)) is not None or (step := paths.replaced_step_of(name)) is not None:
            if step not in entries or _has_vanished(entries[step]):
                entries[step] = known.get(name) or read_entry(step, root / name)
        elif (step := paths.kept_step_of(name)) is not None:
            kept_aside.append(known.get(name) or read_entry(step, root / name))
    return entries, kept_aside


def _has_vanished(entry: Entry) -> bool:
    return isinstance(entry.problem, CheckpointPrunedError)


def _is_adopted_from(entry: Entry, foreign: Entry) -> bool:
    return entry.summary is not None and entry.summary.lineage.adopted_step == foreign.step


def record_branch(root: Location, first: Lineage) -> None:
    """Note where the history last forked, for when the latest manifest is lost.

    `first` is the first commit after a rollback, or of a new run among another's steps.
    """
    (root / paths.BRANCH).put(msgspec.json.encode(first))


def read_branch(root: Location) -> Lineage | None:
    with suppress(DamagedCheckpointError, *JSON_ERRORS), reading():
        return msgspec.json.decode((root / paths.BRANCH).get(_MAX_BRANCH_BYTES), type=Lineage)
    return None
