"""Publishes steps in a store that moves a whole folder at once, such as a POSIX file system."""

import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.catalog import Entry
from mindformers_ckpt.root.dependents import has_dependents
from mindformers_ckpt.root.holds import delete_notes
from mindformers_ckpt.root.locked_upload import LockedUpload
from mindformers_ckpt.root.publisher import Draft, Placing, Publisher, SparedError, Stuck
from mindformers_ckpt.root.work_folder import REMOVING, Intent
from mindformers_ckpt.store.interface import FullError, NotFoundError, Upload
from mindformers_ckpt.store.location import Location


class RenamePublisher(Publisher):
    """Builds each folder in the work folder and renames it in. To remove one, it renames it out and then deletes it."""

    advice = "If this is a mount of a bucket, give the bucket's URL instead"

    @staticmethod
    def file_tag(save_id: str) -> str | None:
        return None

    @staticmethod
    def rehearse(file: Location, nbytes: int, folder: Location) -> None:
        file.parent.rename(folder)

    @staticmethod
    @contextmanager
    def new_output(out: Location) -> Iterator[Location]:
        staging = out.parent / f".mfckpt-partial-{secrets.token_hex(8)}"
        with ExitStack() as undo:
            for parent in _absent_folders(out.parent):
                undo.callback(out.store.remove_if_empty, parent.key)
            out.parent.make_folder(durable=True)
            undo.callback(staging.delete)
            staging.make_folder()
            yield staging
            staging.sync()
            staging.rename(out)
            undo.callback(out.rename, staging)
            out.parent.sync()
            undo.pop_all()

    @staticmethod
    def make_output_step(folder: Location) -> None:
        folder.make_folder()

    def shut_out_last_holder(self, keep: Collection[str]) -> None:
        """Clearing the leftovers does that: a draft that is gone cannot be renamed."""

    def begin(self, staged: Location, folder: Location, old: Entry | None) -> Draft:
        return Draft(staged, staged)

    def hide(self, draft: Draft) -> None:
        """No reader looks in the work folder."""

    def begin_copy(self, name: str, placing: Placing) -> Draft:
        staged = self._root / paths.WORK / name / "step"
        staged.make_folder(durable=True)
        return Draft(staged, staged, copy_name=name)

    def create(self, file: Location, work: Location, body_bytes: int, header_bytes: int) -> Upload:
        return LockedUpload(file, work / secrets.token_hex(8), body_bytes, header_bytes, self._confirm_lock)

    def strays_of_copy(self, draft: Draft, found: set[Location], wanted: set[Location]) -> set[Location]:
        return found | {draft.work / name for name in draft.work.list()} - {draft.staged}

    def publish(self, draft: Draft, placing: Placing) -> None:
        self._confirm_lock()
        root, folder = self._root, placing.folder
        aside = root / (paths.REPLACED + (placing.keep_replaced_as or folder.name))
        tracker = None if placing.tracked_step is None else self._stage(str(placing.tracked_step).encode())
        with ExitStack() as undo:
            if folder.exists():
                folder.rename(aside)
                undo.callback(aside.rename, folder)
            draft.staged.rename(folder)
            undo.callback(folder.rename, draft.staged)
            root.sync()
            # From here the folder may be taken back only if the tracker is, or the tracker would dangle.
            folder_undo = undo.pop_all()
            if tracker:
                undo.callback(self._take_back, tracker, placing.previous_step, folder_undo)
                tracker.rename(root / paths.TRACKER)
                root.sync()
                undo.pop_all()
        if draft.copy_name:
            with suppress(StorageError):  # whoever comes next clears what is left
                draft.work.delete()

    def abandon(self, draft: Draft) -> None:
        self.discard([draft.work if draft.copy_name else draft.staged])  # a save's folder also holds its messages

    def move(self, source: Location, folder: Location) -> None:
        source.rename(folder)

    def replace_folder(self, source: Location, folder: Location) -> None:
        if folder.exists():
            folder.rename(self._root / paths.WORK / (paths.TRASH + secrets.token_hex(4)))
        source.rename(folder)

    def put(self, name: str, data: bytes) -> None:
        staged = self._stage(data)
        self._confirm_lock()
        staged.rename(self._root / name)
        self._root.sync()

    def remove(self, folders: Iterable[Location]) -> Stuck:
        stuck: Stuck = {}
        trash: dict[Location, Location] = {}
        for folder in folders:
            try:
                trash[self._move_to_trash(folder)] = folder
            except StorageError as error:
                stuck[folder] = error
        return stuck | {trash[hidden]: error for hidden, error in self.discard(list(trash)).items()}

    def discard(self, leftovers: Sequence[Location]) -> Stuck:
        if leftovers:
            self._root.sync()  # so that a power loss can no longer undo the renames that led there
        stuck: Stuck = {}
        for path in leftovers:
            try:
                path.delete()
            except StorageError as error:
                stuck[path] = error
        return stuck

    def clear_hidden(self, folder: Location) -> None:
        self._delete_hidden(folder)  # a root that was copied down from a bucket may have one

    def mend(self, step: int | None) -> None:
        """A folder is renamed before it is deleted, so no deletion can hit a later step."""

    def _stage(self, data: bytes) -> Location:
        staged = self._root / paths.WORK / f"tracker-{secrets.token_hex(8)}"
        staged.write([data])
        return staged

    def _take_back(self, tracker: Location, previous_step: int | None, folder_undo: ExitStack) -> None:
        if not tracker.exists():  # otherwise it never moved
            self.point_tracker(previous_step)
        folder_undo.close()

    def _move_to_trash(self, folder: Location) -> Location:
        token, work = secrets.token_hex(4), self._root / paths.WORK
        hidden = (work if work.exists() else self._root) / (paths.TRASH + token)
        intent = Intent(REMOVING, token, folder).path
        try:
            with suppress(FullError, NotFoundError):  # a disk with no room for this has none for a note either
                intent.put(b"", only_if_absent=True)
            notes = self._notes_unless_wanted(folder, intent)
            folder.rename(hidden)
        finally:
            delete_notes([intent])
        if has_dependents(hidden):  # an earlier release leaves that note without looking for intents
            hidden.rename(folder)
            raise SparedError(f"{folder} is the base of another root's steps", file=folder)
        delete_notes(notes)
        return hidden


def _absent_folders(folder: Location) -> list[Location]:
    return [] if not folder.key or folder.exists() else [*_absent_folders(folder.parent), folder]
