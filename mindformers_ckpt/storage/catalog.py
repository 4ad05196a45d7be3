"""What a root holds, and in which order a resume would try it. Only reads, and takes no lock."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mindformers_ckpt.errors import CheckpointError, DamagedCheckpointError
from mindformers_ckpt.storage import paths
from mindformers_ckpt.storage.branch import read_branch
from mindformers_ckpt.storage.filesystem import FileSystem, reading
from mindformers_ckpt.storage.manifest import Lineage, Summary, read_summary

_MAX_TRACKER_BYTES = 1024


@dataclass(frozen=True)
class Entry:
    step: int
    folder: Path
    summary: Summary | None = None  # None if MindFormers wrote it, or if there is a problem
    problem: CheckpointError | None = None  # why our manifest cannot be used

    @property
    def is_foreign(self) -> bool:
        return self.summary is None and self.problem is None

    @property
    def sequence(self) -> int:
        return self.summary.lineage.sequence if self.summary else 0


@dataclass(frozen=True)
class Catalog:
    root: Path
    entries: dict[int, Entry]  # by step, ascending
    has_tracker: bool
    tracked_step: int | None  # None if the tracker is missing or unreadable
    branch: Lineage | None = None  # of the first commit after the last fork

    @property
    def is_empty(self) -> bool:
        return not self.entries and not self.has_tracker

    @property
    def last_sequence(self) -> int:
        return max((entry.sequence for entry in self.entries.values()), default=0)

    @property
    def summaries(self) -> list[Summary]:
        return [entry.summary for entry in self.entries.values() if entry.summary]

    def after_commit(self, entry: Entry) -> "Catalog":
        return Catalog(
            self.root, dict(sorted({**self.entries, entry.step: entry}.items())), True, entry.step, self.branch
        )

    def tracker_problem(self) -> str | None:
        tracker = self.root / paths.TRACKER
        if self.tracked_step is None:
            return f"{tracker} is {'unreadable' if self.has_tracker else 'missing'}"
        if self.tracked_step not in self.entries:
            return f"{tracker} names step {self.tracked_step}, which is not there"
        return None

    def resume_order(self) -> list[Entry]:
        """The latest step, then its ancestors, newest first. Steps left behind by a rollback are not in it."""
        tracked = self.entries.get(self.tracked_step) if self.tracked_step is not None else None
        if tracked and not tracked.problem:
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
        ours = [entry for entry in entries if entry.summary and lineage.descends_from(entry.summary.lineage)]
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
        paths.step_of(name.removeprefix(paths.REPLACED)) is not None for name in listing
    )


def read_catalog(fs: FileSystem, root: Path) -> Catalog:
    # The tracker comes first: the step that it names is then in the listing, even during a commit.
    has_tracker, tracked_step = _read_tracker(fs, root / paths.TRACKER)
    with reading(root):
        listing = fs.list_folder(root)
    folders: dict[int, Path] = {}
    for name in sorted(listing, reverse=True):  # a step set aside sorts last, and counts only while it is absent
        if (step := paths.step_of(name.removeprefix(paths.REPLACED))) is not None:
            folders.setdefault(step, root / name)
    entries = {step: _read_entry(fs, step, folders[step]) for step in sorted(folders)}
    return Catalog(root, entries, has_tracker, tracked_step, read_branch(fs, root) if paths.BRANCH in listing else None)


def _read_tracker(fs: FileSystem, path: Path) -> tuple[bool, int | None]:
    if not fs.exists(path):
        return False, None
    with suppress(ValueError, DamagedCheckpointError), reading(path):
        return True, int(fs.read_bytes(path, _MAX_TRACKER_BYTES).decode("utf-8-sig"))
    return True, None


def _read_entry(fs: FileSystem, step: int, folder: Path) -> Entry:
    try:
        if not fs.exists(folder / paths.MANIFEST):
            with reading(folder):
                if not is_native(fs.list_folder(folder)):
                    return Entry(step, folder)
        summary = read_summary(fs, folder)
        if summary.progress.step != step:
            raise DamagedCheckpointError(f"{folder / paths.MANIFEST} belongs to step {summary.progress.step}")
        return Entry(step, folder, summary)
    except CheckpointError as error:
        return Entry(step, folder, problem=error)
