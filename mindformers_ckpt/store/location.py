"""A file or a folder in some store, and the one place where a user's path or URL becomes one."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Final

from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.store.interface import Info, RangeReader, Store, Upload
from mindformers_ckpt.store.posix import PosixStore
from mindformers_ckpt.store.urls import StorageOptions, open_url, scheme_of

_CHUNK_BYTES = 4 << 20


class Location:
    """A store and a key in it. Like a `Path`, it has `/`, `name`, `parent` and `str()`, and it never changes.

    Every function that takes a path takes one. The other methods are those of `Store`, for this key.
    """

    # Not a dataclass, since serialisers would then write out its settings, which may hold keys.
    __slots__ = ("key", "plain_store", "storage_options", "store")

    def __init__(
        self, store: Store, key: str, plain_store: Store | None = None, storage_options: StorageOptions | None = None
    ) -> None:
        self.store: Final = store
        self.key: Final = key
        self.plain_store: Final = plain_store  # where paths that are not URLs lead, if not to the file system
        self.storage_options: Final = storage_options  # for the URLs that are reached from here

    def __truediv__(self, name: str) -> "Location":
        return self if name == "." else self._at(f"{self.key}/{name}" if self.key else name)

    def __str__(self) -> str:
        return self.store.url(self.key)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and str(self) == str(other) and self.store.endpoint == other.store.endpoint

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
        return locate(path, store=self.plain_store, storage_options=self.storage_options)

    def resolve(self) -> "Location":
        return self._at(self.store.resolve(self.key))

    def is_within(self, folder: "Location") -> bool:
        is_below = f"{self.resolve()}/".startswith(f"{folder.resolve()}".rstrip("/") + "/")
        return is_below and self.store.endpoint == folder.store.endpoint

    def stat(self) -> Info | None:
        return self.store.stat(self.key)

    def exists(self) -> bool:
        return self.stat() is not None

    def is_folder(self) -> bool:
        return (info := self.stat()) is not None and info.is_folder

    def list(self) -> Sequence[str]:
        return self.store.list(self.key)

    def files(self) -> dict[str, int]:
        return self.store.files(self.key)

    def open(self) -> RangeReader:
        return self.store.open(self.key)

    def get(self, limit: int) -> bytes | bytearray:
        return self.store.get(self.key, limit)

    def chunks(self) -> Iterator[bytearray]:
        with closing(self.open()) as file:
            for offset in range(0, file.size(), step := max(_CHUNK_BYTES, self.store.limits.read_bytes)):
                yield file.read(offset, step)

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

    def write_whole(self, data: bytes | bytearray) -> None:
        """Like `write`, for bytes that are all in memory."""
        self.store.write_whole(self.key, data)

    def put(self, data: bytes, *, only_if_absent: bool = False, durable: bool = True) -> None:
        self.store.put(self.key, data, only_if_absent=only_if_absent, durable=durable)

    def copy(self, target: "Location", nbytes: int) -> None:
        self.store.copy(self.key, target.key, nbytes)

    def delete(self) -> None:
        self.store.delete(self.key)

    def make_folder(self, *, durable: bool = False) -> None:
        self.store.make_folder(self.key, durable=durable)

    def sync(self) -> None:
        self.store.sync(self.key)

    def rename(self, target: "Location") -> None:
        self.store.rename(self.key, target.key)

    def _at(self, key: str) -> "Location":
        return Location(self.store, key, self.plain_store, self.storage_options)


PathLike = str | os.PathLike[str] | Location
PublicPath = Path | Location


def locate(path: PathLike, *, storage_options: StorageOptions | None = None, store: Store | None = None) -> Location:
    """Join a path or a URL with the settings that reach it. The result can be given wherever a path can.

    Args:
        path: A path, or a URL that starts with `s3://`, `obs://`, `gs://` or `az://`.
        storage_options: The endpoint, the keys and so on, in place of the environment's. See `docs/buckets.md`.
        store: A `Store` of your own, which takes the place of the file system for every path that is not a URL.

    Raises:
        InvalidArgumentError: The path or an option cannot be used, or the bucket's client is not installed.

    Example:
        >>> reader = open_checkpoint(locate("saved"))
    """
    if not isinstance(store, Store | None):
        raise InvalidArgumentError(f"store must be a Store, not {store!r}")
    if not isinstance(storage_options, Mapping | None):
        raise InvalidArgumentError(f"storage_options must be a mapping, not {type(storage_options).__name__}")
    if isinstance(path, Location):
        if not storage_options or path.storage_options:  # it keeps the settings that it came with
            return path
        if scheme_of(str(path)) is None:
            return Location(path.store, path.key, path.plain_store, storage_options)
    if scheme_of(text := _text(path)):
        if store and text.startswith(top := f"{store.url('')}/"):  # as a step there records its base
            return Location(store, text.removeprefix(top).strip("/"), store, storage_options)
        return Location(*open_url(text, storage_options or {}), store, storage_options)
    return Location(store or PosixStore(), str(local_path(path)).lstrip("/"), store, storage_options)


def local_path(path: PathLike) -> Path:
    """Absolute, so that a later change of directory cannot move a save under way."""
    if scheme := scheme_of(text := _text(path)):
        raise InvalidArgumentError(f"{scheme}:// is a URL, but this has to be the path of a local file or folder")
    return Path(os.path.expanduser(text)).absolute()


def _text(path: PathLike) -> str:
    text = str(path) if isinstance(path, Location) else os.fspath(path) if isinstance(path, str | os.PathLike) else ""
    if not text or "\0" in text:
        raise InvalidArgumentError(f"expected the path of a folder, got {path!r}")
    return text
