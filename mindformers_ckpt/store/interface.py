"""What the library asks of a place that holds bytes. Every kind of store passes the tests in `tests/store/`.

A key is a relative name with "/" between its parts, and a folder is whatever has keys under it. Every method raises
`StorageError` or one of its subclasses here. A store outlasts errors that pass by itself, so callers never retry.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from mindformers_ckpt.errors import DamagedCheckpointError, StorageError
from mindformers_ckpt.layout.dtypes import Array

Buffer = Array | memoryview | bytes | bytearray
_T = TypeVar("_T")
_R = TypeVar("_R")


class NotFoundError(StorageError):
    """There is no such file or folder. Only the caller knows whether that is damage."""


class ConflictError(StorageError):
    """The key is taken."""


class FullError(StorageError):
    """The disk or the quota has no room."""


class DeniedError(StorageError):
    """The user is not allowed to do this."""


class IOLimits(NamedTuple):
    """The sizes and the number of transfers that make a store fast."""

    part_bytes: int  # of one write to an `Upload`
    read_bytes: int  # of one ranged read
    requests: int  # in flight from one process
    polls_per_second: float = math.inf  # from all the ranks that wait, together
    writes_per_second: float = math.inf  # from all the ranks that save, together
    files_at_once: int = 8  # to share the writes among, since a file system may take only one to a file at a time


class Info(NamedTuple):
    """What is known of a file or a folder without reading it."""

    is_folder: bool
    nbytes: int = 0
    modified_ns: int | None = None
    is_link: bool = False


class RangeReader(ABC):
    """An open file, which several threads may read at once."""

    alignment = 1  # a read is spared a copy if its offset, its length and its memory are multiples of this

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_into(self, buffers: Sequence[Buffer], offset: int, *, is_private: bool = False) -> int:
        """Fill flat byte buffers in turn, and return a count that is short only at the end of the file.

        `is_private` says that no other read fills this memory, so that it may hold other bytes meanwhile.
        """

    def for_range(self, start: int, end: int, *, shared: bool) -> tuple["RangeReader", bool]:
        """The best reader of these bytes, and whether it will have to wait. `shared` bytes are read by others too."""
        return self, True

    def read(self, offset: int, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        del data[self.read_into([data], offset) :]
        return data

    def close(self) -> None:
        return None


class Upload(ABC):
    """A file on its way: `write` its body in any order and from any threads, `finish` it, and always `close` it.

    Offsets count from the end of the header. Writes that start at multiples of the store's `part_bytes`, from memory
    that `aligned_buffer` gave, are not copied. A store that cannot rename has to show the file only once it is
    finished. In any other, what a key holds until then is undefined.
    """

    threads = 1  # how many writes are worth having in flight
    wants_header_early = False  # whether `offer_header` saves time

    @abstractmethod
    def write(self, data: Buffer, offset: int) -> None:
        """Write each byte once. The memory may be reused on return."""

    def offer_header(self, header: Buffer) -> None:
        """Hand over the header that `finish` is going to get, while writes are still in flight."""
        return

    @abstractmethod
    def finish(self, header: Buffer = b"") -> None:
        """Put the header in front, once all writes have returned. The file's bytes are then durable."""

    @abstractmethod
    def close(self) -> None: ...


class Store(ABC):
    """A place that holds checkpoints. A kind with no real folders needs only the abstract methods."""

    limits: IOLimits
    renames = False  # whether `rename` moves a whole folder at once, which decides how a step is published
    creates_exclusively = False  # whether only one of two puts with `only_if_absent` can ever succeed
    endpoint = ""  # what tells two stores apart whose URLs are alike
    may_lag = False  # whether a host may see late what another has written

    @abstractmethod
    def url(self, key: str) -> str:
        """The path or the URL that a user would give for the key. It holds no secret."""

    @abstractmethod
    def open(self, key: str) -> RangeReader:
        """A missing file raises `NotFoundError`, here or at the first read."""

    @abstractmethod
    def create(self, key: str, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        """Start a new file. One whose size is not given has to be written in order."""

    @abstractmethod
    def put(self, key: str, data: bytes, *, only_if_absent: bool = False, durable: bool = True) -> None:
        """Replace a small file atomically. With `only_if_absent`, raise `ConflictError` if it is there instead.

        Such a file is not durable, may be seen half written, and needs `creates_exclusively` to decide a race.
        """

    @abstractmethod
    def list(self, key: str) -> Sequence[str]:
        """The names directly in a folder."""

    @abstractmethod
    def stat(self, key: str) -> Info | None:
        """None only if nothing is there. An error that passed for absence would start a job from scratch."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete a file, or a folder with all that it holds. It never follows a link, and a missing key is fine."""

    def get(self, key: str, limit: int) -> bytes | bytearray:
        """A whole file. One above the limit is damage."""
        with closing(self.open(key)) as file:
            return file.read(0, self.within_limit(key, file.size(), limit))

    def write_whole(self, key: str, data: bytes | bytearray) -> None:
        """Make a new file with durable bytes."""
        with closing(self.create(key)) as upload:
            upload.write(data, 0)
            upload.finish()

    def each(self, request: Callable[[_T], _R], items: Iterable[_T]) -> Sequence[_R]:
        """Make independent requests, side by side where each one takes a round trip."""
        return [request(item) for item in items]

    def at_once(self, *requests: Callable[[], Any]) -> Sequence[Any]:
        """Like `each`, for requests of different kinds. The first is made on the calling thread."""
        return self.each(lambda request: request(), requests)

    def is_vacant(self, key: str) -> bool:
        """Whether nothing is in the way of a new folder."""
        return self.stat(key) is None

    def present(self, key: str, names: Collection[str]) -> set[str]:
        """Which of a few files are in a folder. It lists, since NFS remembers that a name was missing for longer."""
        with suppress(NotFoundError):
            return set(names).intersection(self.list(key))
        return set()

    def files(self, key: str) -> dict[str, int]:
        """The size of each file at any depth of a folder, by its key within it. A missing folder has none."""
        sizes: dict[str, int] = {}
        with suppress(NotFoundError):
            for name in self.list(key):
                if (info := self.stat(f"{key}/{name}")) and info.is_folder and not info.is_link:
                    sizes |= {f"{name}/{inner}": size for inner, size in self.files(f"{key}/{name}").items()}
                elif info:
                    sizes[name] = info.nbytes
        return sizes

    def copy(self, key: str, target: str, nbytes: int) -> None:
        """Copy a file of that size. A store that cannot rename has to replace the target atomically."""
        with closing(self.open(key)) as file, closing(self.create(target)) as upload:
            for offset in range(0, nbytes, self.limits.part_bytes):
                upload.write(file.read(offset, min(self.limits.part_bytes, nbytes - offset)), offset)
            upload.finish()

    def delete_files(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.delete(key)

    def abort_uploads(self, key: str) -> None:
        """Free what uploads that were never closed still hold, at or under a key."""
        return

    def make_folder(self, key: str, *, durable: bool = False) -> None:
        """Make a folder unless it is there. Only a durable one gets its parents made too."""
        return

    def remove_if_empty(self, key: str) -> None:
        return None

    def sync(self, key: str) -> None:
        """Make the names in a folder durable."""
        return

    def rename(self, key: str, target: str) -> None:
        raise StorageError(f"{self.url(key)} cannot be renamed", file=self.url(key))

    def for_others(self) -> "Store":
        """The same store, in which only the umask limits who may read what is written. Checkpoints are more private."""
        return self

    def resolve(self, key: str) -> str:
        """The key with its links followed."""
        return key

    def free_bytes(self, key: str) -> int | None:
        """How much may still be written there, or None if the store does not say."""
        return None

    def check_root(self, key: str) -> None:
        """Raise if steps could not be committed safely there, although every call would succeed."""
        return

    def within_limit(self, key: str, size: int, limit: int) -> int:
        if size > limit:
            raise DamagedCheckpointError(
                f"{self.url(key)} has {size} bytes, more than the limit of {limit}", file=self.url(key)
            )
        return size


@contextmanager
def reading(tensor: str | None = None) -> Iterator[None]:
    """Read files that a checkpoint must have. A lost one is damage, while other errors say nothing about it."""
    try:
        yield
    except StorageError as error:
        kind = DamagedCheckpointError if isinstance(error, NotFoundError) else StorageError
        message = str(error) if tensor is None else f"{error}, while reading {tensor!r}"
        raise kind(message, file=error.file, tensor=tensor) from error
