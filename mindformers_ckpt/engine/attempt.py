"""The folder through which ranks' background threads talk during one save.

Nothing here is synced: after a power loss an attempt is only a leftover.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from mindformers_ckpt.engine.link import Link
from mindformers_ckpt.engine.mailbox import FolderMailbox
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.store.interface import (
    ConflictError,
    NotFoundError,
)
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.waiting import once_visible

_MAX_MESSAGE_BYTES = 256 << 20
_POST_TRIES = 3
_T = TypeVar("_T")


class Attempt:
    """One try at saving one step, as every rank sees it in the root's work folder."""

    def __init__(self, root: Location, attempt_id: str, timeout: float, link: Link | None = None) -> None:
        self._timeout = timeout
        self.id = attempt_id
        self.tag = None if root.store.renames else attempt_id  # in the names of its tensor files
        self.folder = root / paths.WORK / attempt_id
        self.staged = self.folder / "data"  # is published as the step's folder
        self.data = self.staged  # takes the tensor files, unless rank 0 says that they go straight to their place
        self.receipts = self.folder / "receipts"
        self.mail = link.mailbox(self.folder, timeout) if link else FolderMailbox(self.folder, timeout)

    def make_folders(self, *folders: Location) -> None:
        """Every rank does, so none waits for another."""

        def make() -> None:
            for folder in (self.folder.parent, self.folder, *folders):
                folder.make_folder()
            for folder in folders if self.folder.store.may_lag else ():
                folder.list()

        once_visible(make, self._timeout)

    def post(self, path: Location, message: msgspec.Struct) -> None:
        """Appears whole or not at all. A lost message costs everyone a time-out, so try a few times."""
        for tries_left in reversed(range(_POST_TRIES)):
            try:
                self.make_folders(path.parent)
                path.put(msgspec.msgpack.encode(message), durable=False)
                break
            except StorageError:
                if not tries_left:
                    raise

    def names(self, folder: Location) -> Sequence[str]:
        with suppress(NotFoundError):
            return folder.list()
        return []

    def note_full(self, rank: int) -> bool:
        """Say that a rank has failed for lack of room, by an empty file, which needs none. Return whether it did."""
        with suppress(StorageError):
            (self.folder.parent / f"{self.id}-full-{rank}").put(b"", only_if_absent=True)
            return True
        return False

    def full_ranks(self) -> set[int]:
        """A bucket is never full, and its requests are counted."""
        names, prefix = () if self.tag else self.names(self.folder.parent), f"{self.id}-full-"
        return {int(name.removeprefix(prefix)) for name in names if name.startswith(prefix)}

    def posted(self, *names: str) -> set[str]:
        """Which of these messages are there."""
        return self.folder.store.present(self.folder.key, names)

    def read(self, path: Location, kind: type[_T]) -> _T | None:
        """None while the message is not there in full."""
        with suppress(NotFoundError, msgspec.DecodeError):
            return msgspec.msgpack.decode(path.get(_MAX_MESSAGE_BYTES), type=kind)
        return None

    def claim(self, path: Location, message: msgspec.Struct) -> bool:
        """True for the caller that creates the file. In a bucket, two that come at once may both be told so."""
        try:
            path.put(msgspec.msgpack.encode(message), only_if_absent=True)
        except ConflictError:
            return False
        return True
