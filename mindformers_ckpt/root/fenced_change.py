"""Writes to a bucket that cannot take effect once their job has lost the root's lock.

A job may lose its lock without knowing, and a server may carry out a request long after it was given up on. So a name
that several saves share is never written directly: the bytes are staged, the lock is confirmed, and they are copied in.
A job that takes the root over first deletes what others have staged, so their copies fail.
"""

import secrets
from collections.abc import Callable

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
        self._root, self._confirm_lock = root, confirm_lock

    def start(self, making: Location | None = None) -> None:
        """Begin the change. The intent of `making` a folder goes in the same round trip."""
        files = [self.in_progress, *([self.intent(MAKING, making)] if making else [])]
        self._root.store.each(lambda file: file.put(b""), files)

    def intent(self, verb: str, folder: Location) -> Location:
        return Intent(verb, self.id, folder).path

    def hide(self, folder: Location) -> None:
        self.put(folder / paths.METADATA, UNFINISHED)

    def put(self, target: Location, data: bytes) -> None:
        self._write_once(target, len(data), lambda staged: staged.put(data))

    def copy(self, file: Location, target: Location, nbytes: int) -> None:
        """Copy a file. Another's index is staged first, since its name may come to hold a different step's."""
        if file.name in INDEX and file.parent.parent != self.staging:
            self._write_once(target, nbytes, lambda staged: file.copy(staged, nbytes))
        else:
            file.copy(target, nbytes)

    def fill(self, folder: Location, files: Files) -> None:
        """Copy files into a hidden folder. The manifest and then `metadata.json` go last."""
        last = [name for name in (paths.MANIFEST, paths.METADATA) if name in files]
        for names in (sorted(files.keys() - last), *([name] for name in last)):
            folder.store.each(lambda name: self.copy(files[name][0], folder / name, files[name][1]), names)
        if paths.METADATA not in files:
            self._confirm_lock()
            delete_all([folder / paths.METADATA])

    def make(self, folder: Location, files: Files) -> None:
        """Hide a folder, and fill it. The intent stays."""
        self.intent(MAKING, folder).put(b"")
        self.hide(folder)
        self.fill(folder, files)

    def _write_once(self, target: Location, nbytes: int, stage: Callable[[Location], None]) -> None:
        """The source is used once, so that a try which timed out cannot undo what is written later."""
        staged = self.staging / f"once-{secrets.token_hex(4)}"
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
