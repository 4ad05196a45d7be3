"""Making and removing a root's folders in a store that cannot rename, such as a bucket.

A folder is hidden by a marker: a `metadata.json` that says that it is unfinished, and that MindFormers refuses too.

    to make one     record an intent, put the marker, add the files, then the manifest, then the real `metadata.json`
    to remove one   record an intent, put the marker, delete the manifest, then the files, then the marker

After a crash, each folder that has both an intent and the marker is deleted. No other folder ever is, so a step that
has lost its manifest stays damage.

A job may lose its lock without knowing, and a server may carry out a request long after it was given up on. So:

    to write a name that attempts share   stage the bytes, confirm the lock, copy them in, and delete what was staged
    to delete                             list, decide, confirm the lock, and delete only what was listed

A job that takes the root over first deletes what others have staged, so their copies fail. A deletion cannot be made to
fail like that. It does no harm to tagged files, but one of the index that is already on its way still takes effect.
"""

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

from mindformers_ckpt.errors import DamagedCheckpointError, StorageError, UnsupportedFormatError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import UNFINISHED, is_unfinished
from mindformers_ckpt.formats.native.manifest import read_manifest
from mindformers_ckpt.store.interface import NotFoundError
from mindformers_ckpt.store.location import Location

MAKING, REMOVING = "making", "removing"
_MARKER = "marker"
_INDEX = (paths.COMMON, paths.MANIFEST, paths.METADATA)  # the names that all attempts share

Confirm = Callable[[], None]  # raises `RootInUseError` unless the root's lock is still held


def unguarded() -> None:
    """The `Confirm` of a caller that has no lock to lose."""


class RootChange:
    """One change to a root, such as a save. Its id names its folder in the work folder, and tags a save's files."""

    def __init__(self, root: Location, change_id: str, confirm: Confirm) -> None:
        self._root, self._id, self._confirm = root, change_id, confirm
        self.staging = root / paths.WORK / change_id
        self.marker = self.staging / _MARKER

    def stage_marker(self, making: Location | None = None) -> None:
        """The first call of every change. It may record the intent of `making` a folder in the same round trip."""
        puts = [(self.marker, b""), *([(self.intent(MAKING, making), b"")] if making else [])]
        self._root.store.each(lambda put: put[0].put(put[1]), puts)

    def hide(self, folder: Location) -> None:
        self.put(folder / paths.METADATA, UNFINISHED)

    def put(self, target: Location, data: bytes) -> None:
        self._write_once(target, len(data), lambda staged: staged.put(data))

    def _write_once(self, target: Location, nbytes: int, stage: Callable[[Location], None]) -> None:
        """The source is used once, so that a try which timed out cannot undo what is written later."""
        staged = self.staging / f"once-{secrets.token_hex(4)}"
        try:
            stage(staged)
            self._confirm()
            staged.copy(target, nbytes)
        finally:
            delete_all([staged])

    def _copy(self, file: Location, target: Location, nbytes: int) -> None:
        if file.name in _INDEX and file.parent.parent == self._root:  # later, that name may hold another step's
            self._write_once(target, nbytes, lambda staged: file.copy(staged, nbytes))
        else:
            file.copy(target, nbytes)

    def fill(self, source: Location, folder: Location, *, is_hidden: bool = False) -> Collection[str]:
        """Hide a folder, copy the source's files into it, and show it. Returns their names. The intent stays."""
        if not (sizes := source.files()):
            raise StorageError(f"{source} has been cleared away, by another job or by hand", file=source)
        if not is_hidden:
            self.intent(MAKING, folder).put(b"")
            self.hide(folder)
        last = [name for name in (paths.MANIFEST, paths.METADATA) if name in sizes]
        for names in (sizes.keys() - last, *([name] for name in last)):
            folder.store.each(lambda name: self._copy(source / name, folder / name, sizes[name]), names)
        if paths.METADATA not in sizes:
            self._confirm()
            delete_all([folder / paths.METADATA])
        return sizes.keys()

    def move(self, source: Location, target: Location) -> None:
        """For a moment both are whole, and at no moment is neither. The source may be in the work folder."""
        is_in_root = source.parent == self._root
        with self.removing(source) if is_in_root else nullcontext():
            stale = target.files().keys()
            if stale and not (source / paths.MANIFEST).exists():  # no manifest would tell its files from the others
                self.intent(MAKING, target).put(b"")
                self.erase(target)
            delete_others(target, stale, self.fill(source, target), self._confirm)
            if is_in_root:
                self.erase(source)
        delete_all([self.intent(MAKING, target)])

    @contextmanager
    def removing(self, folder: Location) -> Iterator[None]:
        """Whoever leaves a note in the folder from now on sees the intent, and does not rely on the note."""
        self.intent(REMOVING, folder).put(b"")
        yield
        delete_all([self.intent(REMOVING, folder)])

    def erase(self, folder: Location) -> None:
        self.hide(folder)
        delete_hidden(folder, self._confirm)

    def intent(self, verb: str, folder: Location) -> Location:
        return self._root / paths.WORK / f"{verb}~{self._id}~{folder.name}"


@contextmanager
def changing(root: Location, confirm: Confirm) -> Iterator[RootChange]:
    """A change that is not a save."""
    change = RootChange(root, secrets.token_hex(8), confirm)
    change.stage_marker()
    yield change
    delete_all([change.marker])


def folder_of(intent: Location) -> Location | None:
    """The folder that an entry of the work folder is about, if the entry is an intent."""
    verb, *rest = intent.name.split("~", 2)
    return intent.parent.parent / rest[1] if verb in (MAKING, REMOVING) and len(rest) == 2 else None


def being_removed(root: Location) -> list[Location]:
    with suppress(NotFoundError):
        intents = (root / paths.WORK / name for name in (root / paths.WORK).list() if name.startswith(REMOVING))
        return [folder for intent in intents if (folder := folder_of(intent))]
    return []


def is_being_removed(folder: Location) -> bool:
    return folder in being_removed(folder.parent)


def awaits_copy(folder: Location) -> bool:
    """Whether a whole step that was set aside is going to be copied over this folder."""
    root, step = folder.parent, paths.step_of(folder.name)
    return any(
        (name == paths.REPLACED + folder.name or (step is not None and paths.replaced_step_of(name) == step))
        and not is_unfinished(root / name)
        for name in root.list()
    )


def undo(leftover: Location, confirm: Confirm) -> None:
    """Clear away what an entry of the work folder stands for, apart from the entry itself."""
    if (folder := folder_of(leftover)) is None:
        if leftover.store.present(leftover.key, [_MARKER]):  # a change that has ended well leaves none
            leftover.store.abort_uploads(leftover.key)
        return
    change_id = leftover.name.split("~")[1]
    names = folder.files().keys()
    confirm()
    folder.store.abort_uploads(folder.key)
    if is_unfinished(folder):
        # The copy brings the same names back, so a deletion that came late would damage it.
        if not awaits_copy(folder):
            delete_hidden(folder, confirm)
        return
    with suppress(DamagedCheckpointError, UnsupportedFormatError):
        manifest = read_manifest(folder)
        if manifest.summary.attempt != change_id:
            confirm()
            delete_all([folder / name for name in names if change_id in name])
        elif leftover.name.startswith(REMOVING):  # the step has replaced another, whose files have a whole copy
            delete_others(folder, names, {*_INDEX, *(file.name for file in manifest.files.table)}, confirm)


def delete_tagged(folder: Location, tag: str) -> None:
    """Delete the files of one attempt, which must be known not to have committed."""
    delete_all([folder / name for name in folder.files() if tag in name])


def delete_others(folder: Location, listed: Collection[str], own: Collection[str], confirm: Confirm) -> None:
    """Delete what an earlier step has left in a folder, apart from the notes of its dependents."""
    if others := [folder / name for name in {*listed} - {*own} if "/" not in name]:
        confirm()
        delete_all(others)


def delete_hidden(folder: Location, confirm: Confirm) -> None:
    """Delete a folder if it is still hidden once it has been listed."""
    names = folder.files().keys()
    if names and not is_unfinished(folder):
        return
    for group in (names & {paths.MANIFEST}, names - {paths.MANIFEST, paths.METADATA}, names & {paths.METADATA}):
        if group:
            confirm()
            delete_all([folder / name for name in group])
    folder.store.remove_if_empty(folder.key)  # a root that was copied down has real folders


def delete_all(files: Sequence[Location]) -> None:
    if files:
        files[0].store.delete_files([file.key for file in files])
