"""Where the ranks leave each other the messages of one save."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec import Struct

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.store.interface import ConflictError, NotFoundError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.waiting import polls

if TYPE_CHECKING:  # a job of one rank is spared the import of ZeroMQ
    from mindformers_ckpt.store.board import BoardClient

_MAX_MESSAGE_BYTES = 256 << 20
_Message = TypeVar("_Message", bound=Struct)


def grace(timeout: float) -> float:
    """The seconds that a rank whose `timeout` has run out still waits for rank 0 to answer."""
    return min(max(timeout, 2), 10)


class Mailbox(ABC):
    """Named messages. A name with a "/" is for rank 0 alone, and any other for all ranks. No method raises."""

    polls_per_second = math.inf  # from all ranks together
    trouble: StorageError | None = None  # why this rank cannot use the mailbox at present

    @abstractmethod
    def post(self, name: str, message: Struct) -> None:
        """Leave a message under a name that no other rank uses."""

    @abstractmethod
    def claim(self, name: str, message: _Message, *, leads: bool) -> _Message | None:
        """Post under a name that ranks compete for, and return the message that stands, or None if there is no telling.

        `leads` is true on rank 0.
        """

    @abstractmethod
    def read_many(self, names: Collection[str], kind: type[_Message]) -> dict[str, _Message]:
        """Some or all of these messages, if they have arrived. Their names are the same up to the last "/"."""

    def read(self, name: str, kind: type[_Message]) -> _Message | None:
        return self.read_many([name], kind).get(name)


class BoardMailbox(Mailbox):
    """Messages in rank 0's memory, which get through whatever happens to the storage."""

    def __init__(self, board: "BoardClient", topic: str, timeout: float) -> None:
        self._board, self.topic, self._timeout = board, topic, timeout

    def post(self, name: str, message: Struct) -> None:
        self._board.post(self.topic, name, msgspec.msgpack.encode(message))

    def claim(self, name: str, message: _Message, *, leads: bool) -> _Message | None:
        self.post(name, message)
        for _ in polls(grace(self._timeout) + leads * self._timeout, longest_pause=0.05):
            if standing := self.read(name, type(message)):
                return standing
        return None

    def read_many(self, names: Collection[str], kind: type[_Message]) -> dict[str, _Message]:
        arrived = self._board.messages(self.topic)
        return {name: msgspec.msgpack.decode(arrived[name], type=kind) for name in names if name in arrived}

    def discard(self) -> None:
        self._board.forget(self.topic)


class FolderMailbox(Mailbox):
    """Messages as files in a folder, for ranks that cannot connect to rank 0. None is synced.

    A write that fails is tried again until the store has been failing for `timeout`.
    """

    def __init__(self, folder: Location, timeout: float) -> None:
        self._folder, self._timeout = folder, timeout
        self._failing_since: float | None = None
        self._most_at_once = 16
        self.polls_per_second = folder.store.limits.polls_per_second

    def post(self, name: str, message: Struct) -> None:
        self._write(name, lambda path: path.put(msgspec.msgpack.encode(message), durable=False))

    def claim(self, name: str, message: _Message, *, leads: bool) -> _Message | None:
        """A bucket may let two claims through. So rank 0 first says that it is coming, and others look for that."""
        needs_notice, notice = not self._folder.store.creates_exclusively, f"{name}-coming"
        won = []

        def create(path: Location) -> None:
            with suppress(ConflictError):
                path.put(msgspec.msgpack.encode(message), only_if_absent=True)
                won.append(message)

        if needs_notice and leads:
            self.post(notice, _Notice())
        self._write(name, create)
        if self.trouble or (needs_notice and not leads and (self.read(notice, _Notice) or self.trouble)):
            return None
        for _ in () if won else polls(grace(self._timeout)):
            if standing := self.read(name, type(message)):
                return standing
        return message if won else None

    def read_many(self, names: Collection[str], kind: type[_Message]) -> dict[str, _Message]:
        store, folder = self._folder.store, (self._folder / next(iter(names))).parent

        def read(name: str) -> _Message | None:
            with suppress(NotFoundError, msgspec.DecodeError):  # a claim may be seen half written
                return msgspec.msgpack.decode((self._folder / name).get(_MAX_MESSAGE_BYTES), type=kind)
            return None

        self.trouble = None
        try:
            by_file = {name.rpartition("/")[2]: name for name in names}
            there = store.present(folder.key, by_file) if len(names) == 1 else by_file.keys() & folder.list()
            # A store that limits requests gets a sixteenth of the messages asked of it in a round.
            self._most_at_once = max(self._most_at_once, len(names) // 16)
            most = self._most_at_once if math.isfinite(self.polls_per_second) else None
            wanted = [by_file[file] for file in sorted(there)[:most]]
            return {name: found for name, found in zip(wanted, store.each(read, wanted), strict=True) if found}
        except NotFoundError:
            return {}
        except StorageError as error:
            self.trouble = error
            return {}

    def _write(self, name: str, write: Callable[[Location], None]) -> None:
        path = self._folder / name
        spent = 0 if self._failing_since is None else time.monotonic() - self._failing_since
        for _ in polls(self._timeout - spent, longest_pause=5, shortest_pause=0.02):
            try:
                for folder in dict.fromkeys([self._folder.parent, self._folder, path.parent]):
                    folder.make_folder()
                write(path)
            except StorageError as error:
                self.trouble, self._failing_since = error, self._failing_since or time.monotonic()
            else:
                self.trouble = self._failing_since = None
                return


class _Notice(Struct):
    pass
