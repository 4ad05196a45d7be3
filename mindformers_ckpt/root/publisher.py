"""The interface through which a `RootWriter` makes folders appear and disappear whole, whatever the store."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import NamedTuple

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import StepIdentity, is_unfinished
from mindformers_ckpt.root.catalog import Entry, behind_pointer, read_entry
from mindformers_ckpt.root.dependents import has_dependents
from mindformers_ckpt.root.holds import read_holds
from mindformers_ckpt.root.work_folder import delete_all
from mindformers_ckpt.store.interface import Upload
from mindformers_ckpt.store.location import Location

Stuck = dict[Location, StorageError]  # what could not be removed, and why


class SparedError(StorageError):
    """Another process has come to need a step since it was chosen for removal."""


class Draft(NamedTuple):
    """Where the files of a step gather before it is published."""

    staged: Location  # in the work folder; it takes the step's index
    data: Location  # takes the tensor files: `staged`, or the step's own folder
    is_beside_old: bool = False  # `data` also holds the whole step that has the number now
    copy_name: str | None = None  # for a step that is copied in: the name by which a later try finds its files
    old_kept_as: str | None = None  # where `hide` copies the step that is in `data` now, which then makes way

    @property
    def work(self) -> Location:
        """The entry of the work folder that holds `staged`. Its name is the change's id."""
        return self.staged.parent


class Placing(NamedTuple):
    """Where a finished step goes, and what becomes of the tracker and of the step that is there."""

    folder: Location
    tracked_step: int | None  # None leaves the tracker alone
    previous_step: int | None  # that the tracker has named so far
    keep_replaced_as: str | None = None  # the lasting name of the step that is in `folder` now


class Publisher(ABC):
    """Changes one root so that a crash or a power loss at any point leaves whole steps.

    Only its `RootWriter` calls it, with the root locked. A step is made by `begin` or `begin_copy`, then `hide`,
    then `publish` or `abandon`. What a crash leaves is cleared by `discard`, then `settle_replaced_steps`.

    The static methods need no lock. They are for the ranks of a save, and for tools that make a new folder.
    """

    advice = ""  # for a user whose store has failed `rehearse`

    def __init__(self, root: Location, confirm_lock: Callable[[], None]) -> None:
        self._root, self._confirm_lock = root, confirm_lock

    @staticmethod
    @abstractmethod
    def file_tag(save_id: str) -> str | None:
        """What a save puts into the names of its tensor files, if they may meet another save's."""

    @staticmethod
    @abstractmethod
    def rehearse(file: Location, nbytes: int, folder: Location) -> None:
        """Bring a file into a new folder by the kind of call that publishes a step."""

    @staticmethod
    @abstractmethod
    def new_output(out: Location) -> AbstractContextManager[Location]:
        """Give a folder to write to, which becomes `out` at the end. After an error, nothing is left."""

    @staticmethod
    @abstractmethod
    def make_output_step(folder: Location) -> None:
        """Make a step's folder within a `new_output`. It must not pass for a step until it has its index."""

    @abstractmethod
    def shut_out_last_holder(self, keep: Collection[str]) -> None:
        """Stop the lock's last holder, who may only be suspended, from publishing."""

    @abstractmethod
    def begin(self, staged: Location, folder: Location, old: Entry | None) -> Draft:
        """Choose where a save's files go. `old` is the step that is in `folder` now."""

    @abstractmethod
    def hide(self, draft: Draft) -> None:
        """Keep readers out of a draft. Its uploads may start before this has returned, but not finish."""

    @abstractmethod
    def begin_copy(self, name: str, placing: Placing) -> Draft:
        """Choose where a copy's files go. Under the same name, those of an earlier try are found there again."""

    @abstractmethod
    def create(self, file: Location, work: Location, body_bytes: int, header_bytes: int) -> Upload:
        """Start a copy's file, which appears only whole and while the root is locked. `work` is the copy's folder."""

    @abstractmethod
    def strays_of_copy(self, draft: Draft, found: set[Location], wanted: set[Location]) -> set[Location]:
        """Choose what to delete of an earlier try. `found` are its unusable files, and `wanted` all of the step's."""

    @abstractmethod
    def publish(self, draft: Draft, placing: Placing) -> None:
        """Confirm the lock, show a durable draft as a step, then move the tracker. On failure, put things back."""

    @abstractmethod
    def abandon(self, draft: Draft) -> None:
        """Free the space of a draft that will not be published."""

    @abstractmethod
    def move(self, source: Location, folder: Location) -> None:
        """Move a folder of the root or of its work folder to a name in the root that holds nothing of value."""

    def replace_folder(self, source: Location, folder: Location) -> None:
        """Like `move`, for a name that may hold a damaged folder."""
        self.move(source, folder)

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Replace one of the root's own small files, durably."""

    @abstractmethod
    def remove(self, folders: Iterable[Location]) -> Stuck:
        """Remove steps, each out of sight first. One that has been pinned or held meanwhile is spared."""

    @abstractmethod
    def discard(self, leftovers: Sequence[Location]) -> Stuck:
        """Delete entries of the work folder, with whatever they stand for."""

    @abstractmethod
    def clear_hidden(self, folder: Location) -> None:
        """Get a folder that is marked as unfinished out of the way of one that is about to take its name."""

    @abstractmethod
    def mend(self, step: int | None) -> None:
        """Put back the index files that late deletions have taken from a step, by default from the tracked one."""

    def delete(self, name: str) -> None:
        """Delete one of the root's own small files, durably."""
        self._confirm_lock()
        delete_all([self._root / name])
        self._root.sync()

    def point_tracker(self, step: int | None) -> None:
        if step is None:
            self.delete(paths.TRACKER)
        else:
            self.put(paths.TRACKER, str(step).encode())

    def settle_replaced_steps(self) -> None:
        """Keep or delete each step that was set aside, or put it back if its replacement never arrived.

        Such a step has a name that says what is to become of it, so this is right after a crash too.
        """
        root = self._root
        listing = root.list()
        for name in listing:
            step = paths.replaced_step_of(name)
            if step is None:
                continue
            aside, folder = root / name, root / paths.step_folder(step)
            lasting = root / name.removeprefix(paths.REPLACED)
            if behind_pointer(aside) != aside:
                if lasting.name in listing and (folder.name not in listing or is_unfinished(folder)):
                    self.clear_hidden(folder)
                    self.move(lasting, folder)
                self.delete(name)
            elif is_unfinished(aside):
                self._delete_hidden(aside)
            elif folder.name not in listing or is_unfinished(folder):
                self.clear_hidden(folder)
                self.move(aside, folder)
            elif lasting != folder and not StepIdentity(aside).is_same(StepIdentity(folder)):
                self.move(aside, lasting)
            else:
                self._drop_replaced(aside, folder, step)

    def _drop_replaced(self, aside: Location, folder: Location, step: int) -> None:
        self.remove([aside])
        # Left whole under this name, it would come back once its replacement is pruned.
        if aside.exists() and not is_unfinished(aside):
            self.move(aside, self._root / unused_kept_name(self._root, 0, step))

    def _delete_hidden(self, folder: Location) -> None:
        """Delete a folder if it is still marked as unfinished once it has been listed. The marker goes last."""
        names = folder.files().keys()
        if names and not is_unfinished(folder):
            return
        for group in (names & {paths.MANIFEST}, names - {paths.MANIFEST, paths.METADATA}, names & {paths.METADATA}):
            if group:
                self._confirm_lock()
                delete_all([folder / name for name in sorted(group)])
        folder.store.remove_if_empty(folder.key)

    def _notes_unless_wanted(self, folder: Location, just_written: Location) -> list[Location]:
        """Take the last look at a step whose removal has been announced, and return the notes that go with it.

        Raises:
            SparedError: The step is pinned, held, or another root's base.
        """
        is_base, holds = folder.store.at_once(
            lambda: has_dependents(folder), lambda: read_holds(self._root, to_remove=True)
        )
        if is_base:
            raise SparedError(f"{folder} is the base of another root's steps", file=folder)
        step = paths.any_step_of(folder.name.removeprefix(paths.REPLACED))
        if not holds.notes or step is None:
            return []
        entry = read_entry(step, folder)
        if isinstance(entry.problem, StorageError):
            raise entry.problem
        if holds.keep(step, entry.summary, just_written):
            raise SparedError(f"{folder} has been pinned, or is held by a reader", file=folder)
        notes: list[Location] = holds.about(step, entry.summary)
        return notes


def unused_kept_name(root: Location, sequence: int, step: int) -> str:
    names = (paths.kept_folder(number, step) for number in count(sequence))
    return next(name for name in names if not (root / name).exists())
