"""Reads what a root holds: its steps, its tracker, its last fork and its pins. That takes no lock."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict

from mindformers_ckpt.errors import CheckpointError, CheckpointPrunedError, DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.manifest import Lineage, Summary, identify, read_summary
from mindformers_ckpt.formats.tensor_file.header import JSON_ERRORS
from mindformers_ckpt.root.holds import Holds, read_holds
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

_MAX_TRACKER_BYTES = 1024
_MAX_BRANCH_BYTES = 16 << 20
_MOST_LOOKS = 20


@dataclass(frozen=True)
class Entry:
    """One step of a root."""

    step: int
    folder: Location
    summary: Summary | None = None  # None if MindFormers wrote it, or if there is a problem
    problem: CheckpointError | None = None  # why our manifest cannot be used
    has_optimizer_files: bool = False  # which is all that tells of a step with no summary
    stands_in: bool = field(default=False, compare=False)  # for its number, from aside, while it is being replaced

    @property
    def is_foreign(self) -> bool:
        return self.summary is None and self.problem is None

    @property
    def lineage(self) -> Lineage | None:
        return self.summary.lineage if self.summary else None

    @property
    def has_optimizer(self) -> bool:
        return self.summary.has_optimizer if self.summary else self.has_optimizer_files

    @property
    def sequence(self) -> int:
        return self.summary.lineage.sequence if self.summary else 0

    @property
    def divergence(self) -> str | None:
        return self.summary.divergence if self.summary else None

    @property
    def is_kept_aside(self) -> bool:
        """Whether another step has its number's folder. The tracker cannot name such a step."""
        return paths.kept_step_of(self.folder.name) is not None and not self.stands_in


class Branch(NamedTuple):
    """The last fork in a root: a rollback, or the start of a new run among another's steps.

    It says which steps are the run's if the tracker or the latest manifest is lost. It also does where the tracker
    cannot: when the run's newest step is kept aside, or when it has none yet.
    """

    first: Lineage  # of the first commit after the fork, which may be still to come
    overrules: tuple[str, ...] = ()  # the states of the tracker in which it does not name the run's newest step
    head: str | None = None  # in those states, the folder of the run's newest healthy step, if it has one


class _StoredBranch(Lineage, frozen=True):
    overrules: tuple[str, ...] = ()
    head: str | None = None


@dataclass(frozen=True)
class Catalog:
    """What a root held at one moment. `run_history` says what that means for the run."""

    root: Location
    entries: dict[int, Entry]  # by step, ascending
    has_tracker: bool
    tracked_step: int | None  # None if the tracker is missing or unreadable
    branch: Branch | None = None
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
        """The number of the root's last commit, although that step may be gone."""
        before_fork = self.branch.first.sequence - 1 if self.branch else 0
        return max([before_fork, *(entry.sequence for entry in self.all_entries)])

    @property
    def tracker_state(self) -> str:
        return f"broken~{self.tracked_step}" if self.has_tracker and not self.tracked else tracker_state(self.tracked)

    @property
    def is_tracker_overruled(self) -> bool:
        return self.branch is not None and self.tracker_state in self.branch.overrules

    @property
    def latest(self) -> Entry | None:
        """The step that the tracker names, or that the branch does while it overrules the tracker."""
        if self.branch and self.is_tracker_overruled:
            return next((entry for entry in self.all_entries if entry.folder.name == self.branch.head), None)
        return self.tracked

    @property
    def summaries(self) -> list[Summary]:
        return [entry.summary for entry in self.all_entries if entry.summary]

    def child_of(self, parent: Lineage) -> Lineage:
        """Return the lineage that the root's next commit has if it descends from `parent`."""
        return parent.child(max(self.last_sequence, parent.sequence) + 1)

    def is_pinned(self, entry: Entry) -> bool:
        return self.holds.is_pinned(entry.step, entry.summary)

    def after_commit(self, entry: Entry, tracked_step: int | None, replaced_as: str | None) -> "Catalog":
        """Return the catalog with `entry` committed, and the step that was in its folder renamed, or else deleted."""
        moved_on = self if tracked_step is None else replace(self, has_tracker=True, tracked_step=tracked_step)
        if entry.is_kept_aside:
            return replace(moved_on, kept_aside=[*self.kept_aside, entry])
        moved = [replace(self.entries[entry.step], folder=self.root / replaced_as)] if replaced_as else []
        entries = dict(sorted({**self.entries, entry.step: entry}.items()))
        return replace(moved_on, entries=entries, kept_aside=self.kept_aside + moved)

    def without(self, folders: Collection[Location]) -> "Catalog":
        return replace(
            self,
            entries={step: entry for step, entry in self.entries.items() if entry.folder not in folders},
            kept_aside=[entry for entry in self.kept_aside if entry.folder not in folders],
        )

    def check_latest_in_reach(self) -> None:
        """Raise if the latest step could not be read. Unlike damage, that may pass, so nothing may be decided on it."""
        problem = self.latest.problem if self.latest else None
        if problem and not isinstance(problem, DamagedCheckpointError):
            raise problem

    def tracker_problem(self) -> str | None:
        tracker = self.root / paths.TRACKER
        if self.is_tracker_overruled:
            return None
        if self.tracked_step is None:
            return f"{tracker} is {'unreadable' if self.has_tracker else 'missing'}"
        if self.tracked_step not in self.entries:
            return f"{tracker} names step {self.tracked_step}, which is not there"
        return None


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
    last_look = None
    for _ in range(_MOST_LOOKS):
        # The tracker comes first: the step that it names is then in the listing, even during a commit.
        has_tracker, tracked_step = read_tracker(root)
        with reading():
            listing = root.list()
        entries, kept_aside = _read_entries(root, listing, known or {})
        is_settled = tracked_step in entries and not any(_has_vanished(entry) for entry in entries.values())
        look = tracked_step, set(listing) - {paths.WORK}
        if is_settled or look == last_look:
            break
        last_look = look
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
    """Read the tracked step if it is the run's newest healthy one, at a cost that does not grow with the root."""
    _, step = read_tracker(root)
    if step is None or step < 0:
        return None
    entry: Entry
    entry, branch = root.store.at_once(
        lambda: read_entry(step, root / paths.step_folder(step)), lambda: read_branch(root)
    )
    if entry.problem or entry.divergence:
        return None
    return None if branch and tracker_state(entry) in branch.overrules else entry


def read_recent(root: Location, *, with_optimizer: bool = False) -> Catalog:
    """Read as little of a root as tells its newest healthy step, and on request its newest with an optimizer."""
    latest = read_latest(root)
    if latest and (latest.has_optimizer or not with_optimizer):
        return Catalog(root, {latest.step: latest}, True, latest.step)
    catalog = read_catalog(root) if root.is_folder() else Catalog(root, {}, False, None)
    catalog.check_latest_in_reach()
    return catalog


def read_tracker(root: Location) -> tuple[bool, int | None]:
    """Whether there is a tracker, and the step that it names if it can be understood."""
    with suppress(ValueError, DamagedCheckpointError), reading():
        return True, int((root / paths.TRACKER).get(_MAX_TRACKER_BYTES).decode("utf-8-sig"))
    return (root / paths.TRACKER).exists(), None


def read_entry(step: int, folder: Location) -> Entry:
    try:
        identity, text = identify(folder)
        with identity.unless_pruned():
            with reading():
                listing = [paths.MANIFEST] if identity.has_manifest else paths.without_late_files(folder.list())
            if not is_native(listing):
                if identity.has_gone():
                    raise identity.pruned()
                return Entry(step, folder, has_optimizer_files=any(map(paths.is_optimizer_file, listing)))
            summary = read_summary(folder, text)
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
    kept_aside: dict[str, Entry] = {}
    for name in sorted(listing, reverse=True):  # a step that is being replaced sorts last, and counts while absent
        if (step := paths.step_of(name)) is not None or (step := paths.replaced_step_of(name)) is not None:
            if step not in entries or _has_vanished(entries[step]):
                folder = behind_pointer(root / name)
                entry = known.get(folder.name) or read_entry(step, folder)
                entries[step] = replace(entry, stands_in=True) if kept_aside.pop(folder.name, None) else entry
        elif (step := paths.kept_step_of(name)) is not None:
            kept_aside[name] = replace(known.get(name) or read_entry(step, root / name), stands_in=False)
    return entries, list(kept_aside.values())


def behind_pointer(path: Location) -> Location:
    """Return the folder that an entry of a root stands for.

    A bucket cannot rename. So a step that is being replaced is copied straight to where it will be kept, and its
    interim name is only an empty file that points there.
    """
    name = path.name.removeprefix(paths.REPLACED)
    if name != path.name and paths.kept_step_of(name) is not None and (info := path.stat()) and not info.is_folder:
        return path.parent / name
    return path


def _has_vanished(entry: Entry) -> bool:
    return isinstance(entry.problem, CheckpointPrunedError)


def tracker_state(entry: Entry | None) -> str:
    """Describe a tracker that names this step, or none, for `Branch.overrules`."""
    if entry is None:
        return "missing"
    return f"{entry.step}~{entry.summary.attempt if entry.summary else ''}"


def encode_branch(branch: Branch) -> bytes:
    return msgspec.json.encode(_StoredBranch(**asdict(branch.first), overrules=branch.overrules, head=branch.head))


def read_branch(root: Location) -> Branch | None:
    with suppress(DamagedCheckpointError, *JSON_ERRORS), reading():
        fields = asdict(msgspec.json.decode((root / paths.BRANCH).get(_MAX_BRANCH_BYTES), type=_StoredBranch))
        overrules, head = fields.pop("overrules"), fields.pop("head")
        return Branch(Lineage(**fields), overrules, head)
    return None
