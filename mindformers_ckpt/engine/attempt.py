"""The folder through which ranks' background threads talk during one save.

Nothing here is synced: after a power loss an attempt is only a leftover.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from mindformers_ckpt.formats import paths
from mindformers_ckpt.store.filesystem import FileSystem

_MAX_MESSAGE_BYTES = 256 << 20
_POST_TRIES = 3
_T = TypeVar("_T")


def polls(timeout: float, longest_pause: float = 0.25, shortest_pause: float = 0.001) -> Iterator[None]:
    """Yields at once, then at growing intervals, and once more when the time is up."""
    start = time.monotonic()
    yield
    while (elapsed := time.monotonic() - start) < timeout:
        time.sleep(min(shortest_pause + elapsed / 16, longest_pause, timeout - elapsed))
        yield


def once_visible(action: Callable[[], _T], timeout: float) -> _T:
    """On NFS a folder that another host has just made can stay unseen for a while."""
    for _ in polls(timeout):
        with suppress(FileNotFoundError):
            return action()
    return action()


class Attempt:
    def __init__(self, fs: FileSystem, root: Path, attempt_id: str, timeout: float) -> None:
        self._fs = fs
        self._timeout = timeout
        self.id = attempt_id
        self.folder = root / paths.WORK / attempt_id
        self.data = self.folder / "data"  # becomes the step's folder
        self.receipts = self.folder / "receipts"

    def make_folders(self, *folders: Path) -> None:
        """Every rank does, so none waits for another."""

        def make() -> None:
            for folder in (self.folder.parent, self.folder, *folders):
                with suppress(FileExistsError):
                    self._fs.make_folder(folder)
            for folder in folders:
                self._fs.list_folder(folder)

        once_visible(make, self._timeout)

    def post(self, path: Path, message: msgspec.Struct) -> None:
        """Appears whole or not at all. A lost message costs everyone a time-out, so try a few times."""
        for tries_left in reversed(range(_POST_TRIES)):
            try:
                self.make_folders(path.parent)
                draft = path.with_name(f".{path.name}.{tries_left}")
                self._fs.write_bytes(draft, msgspec.msgpack.encode(message), durable=False)
                self._fs.rename(draft, path)
                break
            except OSError:
                if not tries_left:
                    raise

    def names(self, folder: Path) -> list[str]:
        """Polling by listing, since NFS remembers that a name was missing for longer."""
        with suppress(FileNotFoundError):
            return self._fs.list_folder(folder)
        return []

    def read(self, path: Path, kind: type[_T]) -> _T | None:
        """None while the message is not there in full."""
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.msgpack.decode(self._fs.read_bytes(path, _MAX_MESSAGE_BYTES), type=kind)
        return None

    def claim(self, path: Path, message: msgspec.Struct) -> bool:
        """True for the one caller that creates the file."""
        try:
            self._fs.write_bytes(path, msgspec.msgpack.encode(message), durable=False)
        except FileExistsError:
            return False
        return True
