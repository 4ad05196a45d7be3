"""A local or shared file system as a store. Large transfers bypass the page cache, which is twice as fast."""

import copy
import errno
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.store import interface
from mindformers_ckpt.store.buffers import ALIGNMENT, ReadBuffers, align_up, aligned_buffer
from mindformers_ckpt.store.interface import Buffer, Info, IOLimits, RangeReader, Store, Upload
from mindformers_ckpt.store.mounts import mount_of, read_mounts, revalidate
from mindformers_ckpt.store.system_calls import File, SystemCalls
from mindformers_ckpt.store.waiting import retried

MOUNTS = Path("/proc/self/mounts")
# These copy a folder that is renamed, file by file, and acknowledge an fsync before the bytes have left the host.
_BUCKET_MOUNTS = re.compile(r"fuse\.(rclone|s3fs|goofys|geesefs|ossfs2?|cosfs|blobfuse2?|obsfs|gcsfuse|mountpoint-s3)")
_SMALLEST_DIRECT = 512 << 10  # smaller reads need the kernel's read-ahead
_DIRECT_WRITERS = 4

_KINDS: dict[int | None, type[StorageError]] = {
    **dict.fromkeys(
        (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EISDIR), interface.NotFoundError
    ),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), interface.FullError),
    **dict.fromkeys((errno.EACCES, errno.EPERM), interface.DeniedError),
    errno.EEXIST: interface.ConflictError,
}
_PASSING = (
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.EREMOTEIO, errno.ESHUTDOWN),
    *(errno.ENOTCONN, errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
    *(errno.ENETDOWN, errno.ENETUNREACH),
)
_T = TypeVar("_T")


@contextmanager
def typed_errors(verb: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = _KINDS.get(error.errno, StorageError)
        raise kind(f"cannot {verb} {path}: {error.strerror or error}", file=path) from error


def _read(path: Path, call: Callable[[], _T]) -> _T:
    """Outlast errors such as the time-outs of a soft NFS mount. Only a call that changes nothing can be repeated."""
    with typed_errors("read", path):
        return retried(call, lambda error: isinstance(error, OSError) and error.errno in _PASSING)


class PosixStore(Store):
    """The host's file systems. A key is an absolute path without its first slash."""

    # Beside a busy trainer each write is followed by a wait of 5 ms for the GIL, so writes are large. A read, with
    # the blocks at its edges, fits a buffer that stays in the processor's cache.
    limits = IOLimits(part_bytes=64 << 20, read_bytes=3 << 20, requests=8)
    renames = creates_exclusively = may_lag = True
    calls = SystemCalls()

    def url(self, key: str) -> str:
        return f"/{key}"

    def for_others(self) -> "PosixStore":
        store, calls = copy.copy(self), copy.copy(self.calls)
        calls.file_mode, calls.folder_mode = 0o666, 0o777
        vars(store)["calls"] = calls
        return store

    def open(self, key: str) -> RangeReader:
        return _CachedReader(self.calls, Path("/", key))

    def create(self, key: str, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        return _Upload(self.calls, Path("/", key), body_bytes, header_bytes)

    def put(self, key: str, data: bytes, *, only_if_absent: bool = False, durable: bool = True) -> None:
        path = Path("/", key)
        draft = path if only_if_absent else path.with_name(f".{path.name}.{secrets.token_hex(8)}")
        is_durable = durable and not only_if_absent
        with typed_errors("write to", path):
            file = self.calls.create(draft)
            try:
                with closing(file):  # NFS may report a full disk only on closing
                    file.write(data, 0)
                    if is_durable:
                        file.sync()
                if not only_if_absent:
                    self.calls.rename(draft, path)
            except BaseException:
                with suppress(OSError):
                    self.calls.remove(draft)
                raise
            if is_durable:
                self.calls.sync_folder(path.parent)

    def get(self, key: str, limit: int) -> bytes | bytearray:
        def read() -> bytearray:  # opened again at each try, since NFS's handle of a replaced file stays stale
            with closing(self.calls.open(path)) as file:
                if file.is_on_nfs:
                    file.forget_cached()
                data = bytearray(self.within_limit(key, file.size(), limit))
                del data[file.read_into([data], 0) :]
                return data

        return _read(path := Path("/", key), read)

    def list(self, key: str) -> Sequence[str]:
        return _read(path := Path("/", key), lambda: self.calls.list_folder(path))

    def stat(self, key: str) -> Info | None:
        path, info = Path("/", key), None
        revalidate(path)
        with suppress(interface.NotFoundError):
            status = _read(path, lambda: os.lstat(path))
            if is_link := stat.S_ISLNK(status.st_mode):
                info = Info(is_folder=False, is_link=True)  # all that there is to a link that leads nowhere
                status = _read(path, lambda: os.stat(path))
            info = Info(stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime_ns, is_link)
        return info

    def delete(self, key: str) -> None:
        with suppress(interface.NotFoundError), typed_errors("remove", self.url(key)):
            if (info := self.stat(key)) and info.is_folder and not info.is_link:
                for name in self.list(key):
                    self.delete(f"{key}/{name}")
            self.calls.remove(Path("/", key))

    def make_folder(self, key: str, *, durable: bool = False) -> None:
        if durable and (info := self.stat(key)) and info.is_folder:
            return
        if durable:
            self.make_folder(key.rpartition("/")[0], durable=True)
        with suppress(interface.ConflictError), typed_errors("write to", self.url(key)):
            self.calls.make_folder(Path("/", key))
        if durable:
            self.sync(key.rpartition("/")[0])

    def remove_if_empty(self, key: str) -> None:
        with suppress(OSError):
            self.calls.remove(Path("/", key))

    def sync(self, key: str) -> None:
        with typed_errors("write to", self.url(key)):
            self.calls.sync_folder(Path("/", key))

    def rename(self, key: str, target: str) -> None:
        with typed_errors("rename", self.url(key)):
            self.calls.rename(Path("/", key), Path("/", target))

    def resolve(self, key: str) -> str:
        return os.path.realpath(self.url(key))[1:]

    def free_bytes(self, key: str) -> int | None:
        with suppress(OSError):
            space = os.statvfs(self.url(key))
            if space.f_blocks:
                return space.f_frsize * (space.f_bavail if os.geteuid() else space.f_bfree)
        return None

    def check_root(self, key: str) -> None:
        mount = mount_of(Path("/", self.resolve(key)), read_mounts(MOUNTS))
        if mount and _BUCKET_MOUNTS.fullmatch(mount.kind):
            raise StorageError(
                f"{self.url(key)} is on a mount of a bucket ({mount.kind}), where a step cannot be committed "
                "atomically and could be lost. Give the bucket's URL instead, such as s3://bucket/run.",
                file=self.url(key),
            )


class _CachedReader(RangeReader):
    def __init__(self, calls: SystemCalls, path: Path) -> None:
        self._calls, self._path = calls, path
        self._direct: _DirectReader | None = None
        self._file = _read(path, lambda: calls.open(path))

    def size(self) -> int:
        return self._read(self._file.size)

    def read_into(self, buffers: Sequence[Buffer], offset: int, *, is_private: bool = False) -> int:
        return self._read(lambda: self._file.read_into(buffers, offset))

    def for_range(self, start: int, end: int, *, shared: bool) -> tuple[RangeReader, bool]:
        # Ask about the end, since the start may be there only by a neighbour's read-ahead.
        is_cached = self._file.is_cached(end - 1)
        if is_cached is not False or shared or end - start < _SMALLEST_DIRECT:
            return self, not is_cached
        self._direct = self._direct or _DirectReader(self._calls, self._path)
        return self._direct if self._direct.alignment > 1 else self, True

    def close(self) -> None:
        self._file.close()
        if self._direct:
            self._direct.close()

    def _read(self, call: Callable[[], _T]) -> _T:
        """On NFS an open file does not outlive its removal by another host. That is no error that passes."""

        def once() -> _T:
            try:
                return call()
            except OSError as error:
                if error.errno == errno.ESTALE:
                    with closing(self._calls.open(self._path)) as now:
                        if _version(now.status) != _version(self._file.status):
                            raise FileNotFoundError(errno.ENOENT, "It has been replaced") from error
                raise

        return _read(self._path, once)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_mtime_ns


class _DirectReader(_CachedReader):
    def __init__(self, calls: SystemCalls, path: Path) -> None:
        super().__init__(calls, path)
        self._file.bypass_cache()
        self.alignment, self._scratch = ALIGNMENT if self._file.is_direct else 1, ReadBuffers()

    def read_into(self, buffers: Sequence[Buffer], offset: int, *, is_private: bool = False) -> int:
        """Read into the aligned middle of private memory, and move the bytes down. The rest goes through scratch.

        A disk fills a reused buffer up to twice as slowly, because the processor still has it in its cache.
        """
        out, skipped, wanted = np.frombuffer(buffers[0], np.uint8), offset % ALIGNMENT, sum(map(len, buffers))
        middle: Array = out[-out.ctypes.data % ALIGNMENT :]
        middle = middle[: len(middle) - len(middle) % ALIGNMENT]
        if len(middle) == wanted and not skipped:
            return super().read_into(buffers, offset)
        middle = middle[: len(middle) * is_private]
        with self._scratch.borrowed(align_up(skipped + wanted - len(middle))) as rest:
            count = super().read_into([part for part in (middle, rest) if len(part)], offset - skipped)
            in_middle, position = max(0, len(middle) - skipped), 0 if len(middle) else skipped
            out[:in_middle] = middle[skipped:]
            for target in (out[in_middle:], *buffers[1:]):
                memoryview(target)[:] = rest.data[position : (position := position + len(target))]  # type: ignore[arg-type]
        return max(0, min(wanted, count - skipped))


class _Upload(Upload):
    def __init__(self, calls: SystemCalls, path: Path, body_bytes: int | None, header_bytes: int) -> None:
        self._path, self._body_bytes, self._header_bytes = path, body_bytes, header_bytes
        with typed_errors("write to", path):
            self._file: File = calls.create(path)
            try:
                if body_bytes is not None:
                    self._file.bypass_cache()
                    # Direct writes that extend a file cannot run side by side.
                    self._file.resize(align_up(header_bytes + body_bytes))
            except BaseException:
                self._file.close()
                raise
        # Writes through the page cache take a lock on the file, so a second thread would only spin.
        self.threads = _DIRECT_WRITERS if self._file.is_direct else 1

    def write(self, data: Buffer, offset: int) -> None:
        view, start = memoryview(data), self._header_bytes + offset  # type: ignore[arg-type]
        is_last = self._file.is_direct and offset + len(view) == self._body_bytes
        whole = len(view) - len(view) % ALIGNMENT if is_last else len(view)
        with typed_errors("write to", self._path):
            if whole:
                self._file.write(view[:whole], start)
            if whole < len(view):  # a direct write takes only whole blocks, and `finish` cuts the padding off
                (tail := aligned_buffer(ALIGNMENT)).data[: len(view) - whole] = view[whole:]
                self._file.write(tail, start + whole)

    def finish(self, header: Buffer = b"") -> None:
        with typed_errors("write to", self._path):
            if len(header):
                self._file.write(header, 0)
            if self._body_bytes is not None:
                self._file.resize(self._header_bytes + self._body_bytes)
            self._file.sync()

    def close(self) -> None:
        with typed_errors("write to", self._path):
            self._file.close()
