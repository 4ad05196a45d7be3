"""Small files in this process's memory, such as the messages of a save that uses no shared storage."""

import threading
from collections.abc import Sequence

from mindformers_ckpt.store.interface import (
    Buffer,
    ConflictError,
    Info,
    IOLimits,
    NotFoundError,
    RangeReader,
    Store,
    Upload,
)


class MemoryStore(Store):
    """Nothing in it outlives the process."""

    limits = IOLimits(part_bytes=1 << 20, read_bytes=1 << 20, requests=1)

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def url(self, key: str) -> str:
        return f"memory:{key}"

    def open(self, key: str) -> RangeReader:
        if (data := self._files.get(key)) is None:
            raise self._missing(key)
        return _Reader(data)

    def create(self, key: str, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        return GatheredUpload(self, key)

    def put(self, key: str, data: bytes, *, only_if_absent: bool = False, durable: bool = True) -> None:
        with self._lock:
            if only_if_absent and key in self._files:
                raise ConflictError(f"{self.url(key)} exists", file=self.url(key))
            self._files[key] = bytes(data)

    def list(self, key: str) -> Sequence[str]:
        if not (names := {inner[len(key) + 1 :].partition("/")[0] for inner in self._under(key)}):
            raise self._missing(key)
        return sorted(names)

    def stat(self, key: str) -> Info | None:
        if (data := self._files.get(key)) is not None:
            return Info(is_folder=False, nbytes=len(data))
        return Info(is_folder=True) if self._under(key) else None

    def delete(self, key: str) -> None:
        for doomed in (key, *self._under(key)):
            with self._lock:
                self._files.pop(doomed, None)

    def _under(self, key: str) -> Sequence[str]:
        with self._lock:
            return [inner for inner in self._files if inner.startswith(f"{key}/")]

    def _missing(self, key: str) -> NotFoundError:
        return NotFoundError(f"{self.url(key)} does not exist", file=self.url(key))


class GatheredUpload(Upload):
    """Collects a small file's parts, and stores it with one `put`."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key
        self._parts: dict[int, bytes] = {}

    def write(self, data: Buffer, offset: int) -> None:
        self._parts[offset] = bytes(data)

    def finish(self, header: Buffer = b"") -> None:
        self._store.put(self._key, b"".join([bytes(header), *(part for _, part in sorted(self._parts.items()))]))

    def close(self) -> None:
        self._parts.clear()


def scatter(data: memoryview, buffers: Sequence[Buffer]) -> int:
    """Fill flat byte buffers in turn for as long as the data lasts, and return the count."""
    done = 0
    for buffer in buffers:
        part = data[done : done + len(buffer)]
        memoryview(buffer)[: len(part)] = part  # type: ignore[arg-type]
        done += len(part)
    return done


class _Reader(RangeReader):
    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)

    def size(self) -> int:
        return len(self._data)

    def read_into(self, buffers: Sequence[Buffer], offset: int, *, is_private: bool = False) -> int:
        return scatter(self._data[offset:], buffers)
