"""Publishes steps in a store that cannot rename, such as a bucket.

A folder is hidden by a marker: a `metadata.json` that says that it is unfinished, and that MindFormers refuses too.

    to make one      record an intent, put the marker, add the files, then the manifest, then the real `metadata.json`
    to remove one    record an intent, put the marker, delete the manifest, then the files, then the marker
    to replace one   add the new files beside the old, copy the old step out if it is to be kept, back up both indexes,
                     switch the index, and delete the old files

That needs an old step whose index tells its files from the new ones, and new files with names of their own. Otherwise
the old step makes way first: it is copied out, readers are pointed to that copy, and the folder is hidden.

After a crash, each folder that has both an intent and the marker is deleted. No other folder ever is.

A deletion cannot be fenced as a write can: one that is on its way still takes effect. Tensor files have their save's id
in their names, so only the index can be hit. Each step therefore has spares under such names, which `mend` uses.
"""

import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import msgspec

from mindformers_ckpt.errors import DamagedCheckpointError, RootInUseError, StorageError, UnsupportedFormatError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import SWITCHING, UNFINISHED, StepIdentity, is_switching, is_unfinished
from mindformers_ckpt.formats.native.manifest import read_manifest, read_summary
from mindformers_ckpt.root.catalog import Entry, behind_pointer, read_tracker
from mindformers_ckpt.root.fenced_change import IN_PROGRESS, INDEX, FencedChange, Files, files_in
from mindformers_ckpt.root.holds import delete_notes
from mindformers_ckpt.root.locked_upload import LockedUpload
from mindformers_ckpt.root.lost_index import lost_index_files
from mindformers_ckpt.root.publisher import Draft, Placing, Publisher, SparedError, Stuck, unused_kept_name
from mindformers_ckpt.root.work_folder import MAKING, REMOVING, REPLACING, Intent, delete_all, leftovers
from mindformers_ckpt.store.interface import NotFoundError, Upload
from mindformers_ckpt.store.location import Location

_OLD, _NEW = "old", "new"  # the two indexes that an intent of replacing holds
_MAX_INTENT_BYTES = 64 << 20


@dataclass
class _Undo:
    """How far a `publish` has got, which is what it has to take back if it fails."""

    intents: list[Location] = field(default_factory=list)  # to delete if it succeeds
    made: Location | None = None  # a folder that may hold the new step alone
    old_manifest: tuple[Location, int] | None = None  # the backup of a manifest that may be replaced, and its size
    has_moved_tracker: bool = False


class MarkerPublisher(Publisher):
    """Writes each step straight into its folder, and keeps that marked as unfinished until the step is whole."""

    @staticmethod
    def file_tag(save_id: str) -> str | None:
        return save_id

    @staticmethod
    def rehearse(file: Location, nbytes: int, folder: Location) -> None:
        file.copy(folder / file.name, nbytes)

    @staticmethod
    @contextmanager
    def new_output(out: Location) -> Iterator[Location]:
        """It is written in place. Its index comes last, so what a killed process leaves cannot be loaded."""
        with ExitStack() as undo:
            out.make_folder(durable=True)
            undo.callback(out.delete)
            yield out
            undo.pop_all()

    @staticmethod
    def make_output_step(folder: Location) -> None:
        folder.make_folder()
        (folder / paths.METADATA).put(UNFINISHED)

    def shut_out_last_holder(self, keep: Collection[str]) -> None:
        staged = [path for path in leftovers(self._root, keep) if Intent.at(path) is None]
        for error in self.discard(staged).values():
            raise error

    def begin(self, staged: Location, folder: Location, old: Entry | None) -> Draft:
        change, step = self._change(staged.parent.name), paths.step_of(folder.name)
        making = change.intent(MAKING, folder)
        if old is None:
            _, found = folder.store.at_once(lambda: change.start(making, step=step, may_hide=True), folder.files)
            return Draft(staged, staged if found else folder)
        found, is_hidden = folder.store.at_once(folder.files, lambda: is_unfinished(folder))
        if is_hidden or not found:
            change.start(step=step)
            return Draft(staged, staged)
        # Only a manifest and a `metadata.json` keep readers from taking new files for the old step's own.
        if old.summary and {paths.MANIFEST, paths.METADATA} <= found.keys():
            change.start(making, step=step)
            return Draft(staged, folder, is_beside_old=True)
        change.start(making, step=step, may_hide=True)
        return Draft(staged, folder, old_kept_as=unused_kept_name(self._root, old.sequence, old.step))

    def hide(self, draft: Draft) -> None:
        if draft.data == draft.staged or draft.is_beside_old:
            return
        change, folder = self._change(draft.work.name), draft.data
        if draft.old_kept_as:
            change.make(self._root / draft.old_kept_as, files_in(folder))
            change.put(self._root / (paths.REPLACED + draft.old_kept_as), b"")
        change.hide_at_once(folder)
        if draft.old_kept_as and draft.copy_name and (folder / paths.MANIFEST).exists():
            change.empty_manifest(folder)  # a copy may write over the files that it names

    def begin_copy(self, name: str, placing: Placing) -> Draft:
        change, folder = self._change(), placing.folder
        staged = change.staging / "step"
        staged.make_folder(durable=True)
        change.start(step=placing.tracked_step, may_hide=True)
        if not placing.keep_replaced_as and folder.files() and not is_unfinished(folder):
            raise StorageError(f"another writer has made {folder} during the copy", file=folder)
        intent = Intent(MAKING, name, folder).path
        if intent.exists():
            self._confirm_lock()
            folder.store.abort_uploads(folder.key)
        intent.put(b"")
        return Draft(staged, folder, copy_name=name, old_kept_as=placing.keep_replaced_as)

    def create(self, file: Location, work: Location, body_bytes: int, header_bytes: int) -> Upload:
        return LockedUpload(file, file, body_bytes, header_bytes, self._confirm_lock)

    def strays_of_copy(self, draft: Draft, found: set[Location], wanted: set[Location]) -> set[Location]:
        """A file that is going to be written again is not deleted, since a deletion may come late."""
        if draft.old_kept_as and _has_full_index({file.name for file in wanted if file.parent == draft.staged}):
            return set()  # `_show` has them deleted after the commit
        return found - wanted - {draft.data / file.name for file in wanted} - {draft.data / paths.METADATA}

    def publish(self, draft: Draft, placing: Placing) -> None:
        root, folder = self._root, placing.folder
        # All that is going to be copied in has been staged by now, so this one look at the lock fences it.
        _, staged = root.store.at_once(self._confirm_lock, lambda: files_in(draft.staged))
        if draft.data not in (draft.staged, folder) and not (draft.is_beside_old or draft.old_kept_as):
            raise StorageError(f"another writer has changed {root} during the save", file=root)
        change = self._change(draft.work.name)
        tracker, undo = change.tracker, _Undo()
        try:
            files = dict(staged)
            if draft.copy_name is None:
                files[paths.spare_manifest(change.id)] = staged[paths.MANIFEST]
            if draft.data == draft.staged:
                spent = self._copy_in(change, placing, files, undo)
            elif draft.data != folder:
                spent = self._show_elsewhere(change, draft.data, folder, files, undo)
            elif draft.is_beside_old:
                spent = self._switch(change, placing, files, undo)
            else:
                spent = self._show(change, draft, files, undo)
            if placing.tracked_step is not None:
                undo.has_moved_tracker = True
                tracker.copy(root / paths.TRACKER, len(str(placing.tracked_step)))
        except BaseException:
            if change.in_progress.exists():  # otherwise the root has passed to another job
                # So that a request that is still on its way fails.
                delete_all([tracker, draft.staged / paths.MANIFEST, draft.staged / paths.METADATA])
                self._take_back(change, placing, undo)
            raise
        with suppress(StorageError):  # the next save clears what is left
            delete_all(spent)
            if draft.data != draft.staged:
                undo.intents.append(Intent(MAKING, draft.copy_name or change.id, draft.data).path)
            if draft.old_kept_as:
                undo.intents.append(change.intent(MAKING, root / draft.old_kept_as))
            delete_all([*undo.intents, *(file for file, _ in staged.values()), tracker, change.in_progress])
            if draft.copy_name:
                draft.work.delete()
            if draft.old_kept_as and draft.data == folder and not placing.keep_replaced_as:
                self.remove([root / draft.old_kept_as])

    def abandon(self, draft: Draft) -> None:
        copied_out = [Intent(MAKING, draft.work.name, self._root / draft.old_kept_as).path] if draft.old_kept_as else []
        if draft.copy_name:
            self.discard([draft.work, Intent(MAKING, draft.copy_name, draft.data).path, *copied_out])
        else:
            draft.staged.delete()  # no other job uses that name
        with suppress(RootInUseError):
            if not draft.copy_name and draft.data != draft.staged:
                self._finish(Intent(MAKING, draft.work.name, draft.data))
                self.discard(copied_out)
            if draft.old_kept_as:
                self.settle_replaced_steps()

    def move(self, source: Location, folder: Location) -> None:
        """For a moment both are whole, and at no moment is neither."""
        with self._changing() as change:
            intents = [change.intent(MAKING, folder)]
            is_in_root = source.parent == self._root
            if is_in_root:
                intents.append(change.intent(REMOVING, source))
                intents[-1].put(b"")
            # The notes of a step's dependents, which are in a folder of their own, stay.
            change.make(folder, files_in(source), [name for name in folder.files() if "/" not in name])
            if is_in_root:
                self._erase(change, source)
            delete_all(intents)

    def put(self, name: str, data: bytes) -> None:
        self._change().put(self._root / name, data)

    def remove(self, folders: Iterable[Location]) -> Stuck:
        stuck: Stuck = {}
        for folder in folders:
            try:
                change = self._change()
                intent = change.intent(REMOVING, folder)
                change.start(intent, may_hide=True)
                try:
                    notes = self._notes_unless_wanted(folder, intent)
                except SparedError as error:
                    stuck[folder] = error
                    delete_all([change.staged_marker])
                else:
                    change.hide_at_once(folder)
                    self._delete_hidden(folder)
                    delete_notes(notes)
                delete_all([intent, change.in_progress])
            except StorageError as error:
                stuck[folder] = error
        return stuck

    def discard(self, leftovers: Sequence[Location]) -> Stuck:
        try:
            if leftovers:
                self._confirm_lock()  # or what was listed may be another job's save
            # What a change has staged goes before its intents, which stops the change if its job is still alive.
            for path in sorted(leftovers, key=lambda path: Intent.at(path) is not None):
                if intent := Intent.at(path):
                    self._finish(intent)
                elif path.store.present(path.key, [IN_PROGRESS]):  # a change that has ended well has no uploads
                    path.store.abort_uploads(path.key)
                path.delete()
        except StorageError as error:
            return dict.fromkeys(leftovers, error)
        return {}

    def clear_hidden(self, folder: Location) -> None:
        """Its files are written over, since a deletion of those names might come late."""

    def mend(self, step: int | None) -> None:
        step = read_tracker(self._root)[1] if step is None else step
        if step is not None:
            folder = self._root / paths.step_folder(step)
            for name, text in lost_index_files(folder).items():
                self._change().put(folder / name, text)

    def _change(self, change_id: str | None = None) -> FencedChange:
        return FencedChange(self._root, change_id or secrets.token_hex(8), self._confirm_lock)

    @contextmanager
    def _changing(self) -> Iterator[FencedChange]:
        """Make a change that is not a save."""
        change = self._change()
        change.start()
        yield change
        delete_all([change.in_progress])

    def _show(self, change: FencedChange, draft: Draft, index: Files, undo: _Undo) -> list[Location]:
        """Finish a step in the hidden folder that has its tensor files. Returns an old step's files there.

        Those stay until the commit. Were this job suspended while it deleted them, it could later delete them again
        from a step that its successor had put back.
        """
        folder, old = draft.data, []
        if draft.old_kept_as and _has_full_index(index):
            manifest = read_manifest(draft.staged)
            undo.intents.append(Intent(REMOVING, manifest.summary.attempt, folder).path)
            undo.intents[-1].put(msgspec.json.encode(list(index)))  # a copy may bring files that users have added
            own = {*index, *(file.name for file in manifest.files.table)}
            old = [folder / name for name in sorted(folder.files().keys() - own)]
        undo.made = folder
        change.fill(folder, index, has_tensors=not draft.copy_name)
        return old

    def _copy_in(self, change: FencedChange, placing: Placing, files: Files, undo: _Undo) -> list[Location]:
        """Make a step that was staged whole, because its folder held files of no finished step. Returns those."""
        folder, replaced = placing.folder, {}
        if folder.exists():
            aside = self._root / (paths.REPLACED + (placing.keep_replaced_as or folder.name))
            undo.intents += [change.intent(REMOVING, folder), change.intent(MAKING, aside)]
            change.intent(REMOVING, folder).put(b"")
            replaced = files_in(folder)
            change.make(aside, replaced)
        undo.made = folder
        undo.intents.append(change.intent(MAKING, folder))
        change.make(folder, files)
        return [folder / name for name in sorted(replaced.keys() - files.keys())]

    def _show_elsewhere(
        self, change: FencedChange, data: Location, folder: Location, index: Files, undo: _Undo
    ) -> list[Location]:
        """Make a step under another name than its own, which the old step keeps. Returns the spent files."""
        own = {name: file for name, file in files_in(data).items() if change.id in name}
        undo.made = folder
        undo.intents.append(change.intent(MAKING, folder))
        change.make(folder, {**own, **index})
        return [file for file, _ in own.values()]

    def _switch(self, change: FencedChange, placing: Placing, index: Files, undo: _Undo) -> list[Location]:
        """Replace a step whose folder already has the new files. Returns the old ones.

        The manifest decides which of the two steps the folder holds, so for this library it is whole throughout. Only
        MindFormers, which reads two other files, is kept out meanwhile.
        """
        root, folder, kept_name = self._root, placing.folder, placing.keep_replaced_as
        removal, backup = change.intent(REMOVING, folder), change.intent(REPLACING, folder)
        undo.intents.append(removal)
        removal.put(b"")
        notes: list[Location] = []
        if kept_name is None:
            try:
                notes = self._notes_unless_wanted(folder, removal)
            except SparedError:
                kept_name = unused_kept_name(root, 0, paths.step_of(folder.name) or 0)
        old = {name: file for name, file in files_in(folder).items() if change.id not in name}
        if kept_name:
            undo.intents.append(change.intent(MAKING, root / kept_name))
            change.make(root / kept_name, old)

        copies = {backup / _OLD / name: old[name] for name in INDEX if name in old}
        copies |= {backup / _NEW / name: index[name] for name in (paths.COMMON, paths.METADATA)}
        root.store.each(lambda copy: copies[copy][0].copy(copy, copies[copy][1]), list(copies))
        undo.intents += copies
        undo.old_manifest = backup / _OLD / paths.MANIFEST, old[paths.MANIFEST][1]
        change.put(folder / paths.METADATA, SWITCHING)
        change.fill(folder, index)
        return [*(folder / name for name in sorted(old.keys() - index.keys())), *notes]

    def _take_back(self, change: FencedChange, placing: Placing, undo: _Undo) -> None:
        """Undo a `publish` that has failed. The ordinary recovery does most of that."""
        if undo.has_moved_tracker:
            self.point_tracker(placing.previous_step)
        if undo.old_manifest:
            backup, nbytes = undo.old_manifest
            change.put(placing.folder / paths.METADATA, SWITCHING)
            change.copy(backup, placing.folder / paths.MANIFEST, nbytes)
        if undo.made:
            change.intent(REMOVING, undo.made).put(b"")
            change.hide(undo.made)
        with suppress(StorageError):
            self.discard(leftovers(self._root, [change.id]))
        self.settle_replaced_steps()

    def _finish(self, intent: Intent) -> None:
        """Leave the folder of an intent whose change has died either whole or absent."""
        folder = intent.folder
        if intent.verb == REPLACING:
            self._restore_sidecars(intent)
            return
        names = folder.files().keys()
        if _holds_other_step(folder, names, intent.change_id):
            # MindFormers would read these too. No other job uses their names, so this needs no lock.
            delete_all([folder / name for name in names if intent.change_id in name])
        self._confirm_lock()
        folder.store.abort_uploads(folder.key)
        if is_unfinished(folder):
            # The copy brings the same names back, so a deletion that came late would damage it.
            if not self._awaits_copy(folder):
                self._delete_hidden(folder)
            return
        if self._is_spare_copy(folder):
            with self._changing() as change:  # it was copied out for a replacement that never came
                self._erase(change, folder)
            return
        with suppress(DamagedCheckpointError, UnsupportedFormatError):
            manifest = read_manifest(folder)
            if manifest.summary.attempt != intent.change_id:
                self._confirm_lock()
                delete_all([folder / name for name in names if intent.change_id in name])
            elif intent.verb == REMOVING:  # the step has replaced another, which has a whole copy if it is wanted
                own = {*INDEX, *paths.spares(intent.change_id), *(file.name for file in manifest.files.table)}
                self._delete_others(folder, names, {*own, *_names_in(intent)})

    def _restore_sidecars(self, intent: Intent) -> None:
        """Give a folder whose switch was cut short the files for MindFormers that go with its manifest."""
        folder = intent.folder
        if not is_switching(folder):
            return
        with suppress(DamagedCheckpointError, UnsupportedFormatError):  # then MindFormers had best stay out
            backup = intent.path / (_NEW if read_summary(folder).attempt == intent.change_id else _OLD)
            sizes, change = backup.files(), self._change()
            for name in (paths.COMMON, paths.METADATA):
                if name in sizes:
                    change.copy(backup / name, folder / name, sizes[name])

    def _drop_replaced(self, aside: Location, folder: Location, step: int) -> None:
        if StepIdentity(aside).is_same(StepIdentity(folder)):  # a move back was cut short
            self._delete_others(folder, folder.files(), aside.files())
        super()._drop_replaced(aside, folder, step)

    def _is_spare_copy(self, folder: Location) -> bool:
        """Whether a step that is kept aside is also whole under its own name."""
        step = paths.kept_step_of(folder.name)
        if step is None:
            return False
        own = self._root / paths.step_folder(step)
        return StepIdentity(folder).is_same(StepIdentity(own)) and not is_unfinished(own)

    def _awaits_copy(self, folder: Location) -> bool:
        """Whether a whole step that was set aside is going to be copied over this folder."""
        step = paths.step_of(folder.name)
        return any(
            (name == paths.REPLACED + folder.name or (step is not None and paths.replaced_step_of(name) == step))
            and not is_unfinished(behind_pointer(self._root / name))
            for name in self._root.list()
        )

    def _erase(self, change: FencedChange, folder: Location) -> None:
        change.hide(folder)
        self._delete_hidden(folder)

    def _delete_others(self, folder: Location, listed: Collection[str], own: Collection[str]) -> None:
        """Delete what an earlier step has left in a folder, apart from the notes of its dependents."""
        others = [folder / name for name in sorted({*listed} - {*own}) if "/" not in name]
        if others:
            self._confirm_lock()
            delete_all(others)


def _has_full_index(names: Collection[str]) -> bool:
    """Whether a step with these files tells them from any others in its folder, also for MindFormers."""
    return paths.MANIFEST in names and paths.METADATA in names


def _holds_other_step(folder: Location, names: Collection[str], save_id: str) -> bool:
    """Whether a folder holds a step of another program's, or one of another save's that has no `metadata.json`."""
    if paths.MANIFEST not in names:
        return len(paths.without_late_files(names)) < len(names)
    with suppress(DamagedCheckpointError, UnsupportedFormatError):
        return paths.METADATA not in names and read_summary(folder).attempt != save_id
    return False


def _names_in(intent: Intent) -> list[str]:
    """The files that an intent of removing spares, besides those that the new step's manifest names."""
    with suppress(NotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(intent.path.get(_MAX_INTENT_BYTES), type=list[str])
    return []
