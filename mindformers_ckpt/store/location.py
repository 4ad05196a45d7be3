"""A file or a folder in some store, and the one place where a user's path or URL becomes one."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.store.interface import Info, RangeReader, Store, Upload
from mindformers_ckpt.store.posix import PosixStore

_URL = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+):/")  # a Path has already turned "://" into ":/"
_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True, eq=False, repr=False)
class Location:
    """A store and a key in it. Like a `Path`, it has `/`, `name`, `parent` and `str()`, and it never changes.

    Every function that takes a path takes one. The other methods are those of `Store`, for this key.
    """

    store: Store
    key: str
    plain_store: Store | None = None  # where paths that are not URLs lead, if not to the file system

    def __truediv__(self, name: str) -> "Location":
        return self if name == "." else self._at(f"{self.key}/{name}" if self.key else name)

    def __str__(self) -> str:
        return self.store.url(self.key)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return self._at(self.key.rpartition("/")[0])

    @property
    def public(self) -> "PublicPath":
        """What users are given: a `Path` wherever there is one."""
        return Path(str(self)) if isinstance(self.store, PosixStore) else self

    def locate(self, path: "PathLike") -> "Location":
        """Another path or URL, reached with the settings of this one."""
        return locate(path, store=self.plain_store)

    def resolve(self) -> "Location":
        return self._at(self.store.resolve(self.key))

    def is_within(self, folder: "Location") -> bool:
        return f"{self.resolve()}/".startswith(f"{folder.resolve()}".rstrip("/") + "/")

    def stat(self) -> Info | None:
        return self.store.stat(self.key)

    def exists(self) -> bool:
        return self.stat() is not None

    def is_folder(self) -> bool:
        return (info := self.stat()) is not None and info.is_folder

    def list(self) -> Sequence[str]:
        return self.store.list(self.key)

    def open(self) -> RangeReader:
        return self.store.open(self.key)

    def get(self, limit: int) -> bytes | bytearray:
        return self.store.get(self.key, limit)

    def chunks(self) -> Iterator[bytearray]:
        with closing(self.open()) as file:
            for offset in range(0, file.size(), _CHUNK_BYTES):
                yield file.read(offset, _CHUNK_BYTES)

    def create(self, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        return self.store.create(self.key, body_bytes, header_bytes)

    def write(self, chunks: Iterable[bytes | bytearray]) -> int:
        """Make a new file with durable bytes, and return its size."""
        written = 0
        with closing(self.create()) as upload:
            for chunk in chunks:
                upload.write(chunk, written)
                written += len(chunk)
            upload.finish()
        return written

    def put(self, data: bytes, *, only_if_absent: bool = False, durable: bool = True) -> None:
        self.store.put(self.key, data, only_if_absent=only_if_absent, durable=durable)

    def delete(self) -> None:
        self.store.delete(self.key)

    def make_folder(self, *, durable: bool = False) -> None:
        self.store.make_folder(self.key, durable=durable)

    def sync(self) -> None:
        self.store.sync(self.key)

    def rename(self, target: "Location") -> None:
        self.store.rename(self.key, target.key)

    def _at(self, key: str) -> "Location":
        return Location(self.store, key, self.plain_store)


PathLike = str | os.PathLike[str] | Location
PublicPath = Path | Location


def locate(path: PathLike, *, store: Store | None = None) -> Location:
    """`store` takes the place of the file system, for a path that is not a URL."""
    if isinstance(path, Location):
        return path
    if not isinstance(store, Store | None):
        raise InvalidArgumentError(f"store must be a Store, not {store!r}")
    return Location(store or PosixStore(), str(local_path(path)).lstrip("/"), store)


def local_path(path: PathLike) -> Path:
    """Absolute, so that a later change of directory cannot move a save under way."""
    text = str(path) if isinstance(path, Location) else os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidArgumentError(f"expected the path of a folder, got {path!r}")
    if url := _URL.match(text):
        raise InvalidArgumentError(f"{url[1]}:// is a URL, and only folders can be used; give the path of a folder")
    return Path(os.path.expanduser(text)).absolute()
