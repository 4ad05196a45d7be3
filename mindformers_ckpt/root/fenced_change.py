"""Writes to a bucket that cannot take effect once their job has lost the root's lock.

A job may lose its lock without knowing, and a server may carry out a request long after it was given up on. So a name
that several saves share is never written directly: the bytes are staged, the lock is confirmed, and they are copied in.
A job that takes the root over first deletes what others have staged, so their copies fail.
"""

import secrets
from collections.abc import Callable, Collection

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.identity import UNFINISHED
from mindformers_ckpt.root.work_folder import MAKING, Intent, delete_all
from mindformers_ckpt.store.location import Location

INDEX = (paths.COMMON, paths.MANIFEST, paths.METADATA)  # the names that all saves of a step share
IN_PROGRESS = "marker"

Files = dict[str, tuple[Location, int]]  # for each name in a folder, the file to copy there and its size


class FencedChange:
    """One change to a root, such as a save. Its id names its folder in the work folder, and tags a save's files.

    Call `start` first. From then on `in_progress` exists, until the change ends or another job takes the root over.
    """

    def __init__(self, root: Location, change_id: str, confirm_lock: Callable[[], None]) -> None:
        self.id = change_id
        self.staging = root / paths.WORK / change_id
        self.in_progress = self.staging / IN_PROGRESS
        self.tracker, self.staged_marker = self.staging / paths.TRACKER, self.staging / "once-unfinished"
        self._root, self._confirm_lock = root, confirm_lock

    def start(self, *intents: Location, step: int | None = None, may_hide: bool = False) -> None:
        """Begin the change, in one round trip with its first intents and with what it can stage already.

        That is a `tracker` that names `step`, and with `may_hide` the marker for one call of `hide_at_once`.
        """
        files = dict.fromkeys([self.in_progress, *intents], b"")
        if step is not None:
            files[self.tracker] = str(step).encode()
        if may_hide:
            files[self.staged_marker] = UNFINISHED
        self._root.store.each(lambda file: file.put(files[file]), files)

    def intent(self, verb: str, folder: Location) -> Location:
        return Intent(verb, self.id, folder).path

    def hide(self, folder: Location) -> None:
        self.put(folder / paths.METADATA, UNFINISHED)

    def hide_at_once(self, folder: Location) -> None:
        """Hide a folder with the marker that `start` has staged."""
        self._copy_once(self.staged_marker, folder / paths.METADATA, len(UNFINISHED), lambda staged: None)

    def empty_manifest(self, folder: Location) -> None:
        """Keep readers from the files of a hidden folder that are about to change. A deletion could not be fenced."""
        self.put(folder / paths.MANIFEST, b"")

    def put(self, target: Location, data: bytes) -> None:
        self._write_once(target, len(data), lambda staged: staged.put(data))

    def copy(self, file: Location, target: Location, nbytes: int) -> None:
        """Copy a file. Another's index is staged first, since its name may come to hold a different step's."""
        if file.name in INDEX and file.parent.parent != self.staging:
            self._write_once(target, nbytes, lambda staged: file.copy(staged, nbytes))
        else:
            file.copy(target, nbytes)

    def fill(self, folder: Location, files: Files, *, has_tensors: bool = False, stale: Collection[str] = ()) -> None:
        """Copy files into a hidden folder, delete those that are `stale`, and last of all replace the marker.

        The manifest follows the other files, unless the folder `has_tensors` already.
        """

        def copy(names: Collection[str]) -> None:
            folder.store.each(lambda name: self.copy(files[name][0], folder / name, files[name][1]), sorted(names))

        def delete(names: Collection[str]) -> None:
            if names:
                self._confirm_lock()
                delete_all([folder / name for name in sorted(names)])

        marker, manifest = {paths.METADATA}, set() if has_tensors else {paths.MANIFEST}
        others = set(stale) - files.keys() - marker
        delete(others & manifest)
        copy(files.keys() - manifest - marker)
        copy(files.keys() & manifest)
        delete(others - manifest)
        copy(files.keys() & marker)
        delete(marker - files.keys())

    def make(self, folder: Location, files: Files, stale: Collection[str] = ()) -> None:
        """Hide a folder, and fill it. The intent stays."""
        self.intent(MAKING, folder).put(b"")
        self.hide(folder)
        if paths.MANIFEST in stale and paths.MANIFEST in files:
            self.empty_manifest(folder)
        self.fill(folder, files, stale=stale)

    def _write_once(self, target: Location, nbytes: int, stage: Callable[[Location], None]) -> None:
        self._copy_once(self.staging / f"once-{secrets.token_hex(4)}", target, nbytes, stage)

    def _copy_once(self, staged: Location, target: Location, nbytes: int, stage: Callable[[Location], None]) -> None:
        """The source is used once, so that a try which timed out cannot undo what is written later."""
        try:
            stage(staged)
            self._confirm_lock()
            staged.copy(target, nbytes)
        finally:
            delete_all([staged])


def files_in(folder: Location) -> Files:
    """List a folder's files for `FencedChange.fill`."""
    sizes = folder.files()
    if not sizes:
        raise StorageError(f"{folder} has been cleared away, by another job or by hand", file=folder)
    return {name: (folder / name, nbytes) for name, nbytes in sizes.items()}
