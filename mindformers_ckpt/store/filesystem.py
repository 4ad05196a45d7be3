"""The one small interface that all file access passes through. Methods raise OSError."""

import ctypes
import errno
import fcntl
import mmap
import os
import secrets
import stat
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mindformers_ckpt.errors import CheckpointError, DamagedCheckpointError, StorageError
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.store.retrying import retried

MAX_BUFFERS_PER_READ = 1024

Buffer = Array | memoryview | bytes | bytearray

# No access for others, as in MindFormers. The umask may narrow these.
_FILE_MODE = 0o660
_FOLDER_MODE = 0o770

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_SIGNS_OF_DAMAGE = (*_ABSENT, errno.EISDIR)

_mincore = ctypes.PyDLL(None).mincore

# A data loader's forked worker would keep our locks, and the space of steps that are pruned, for as long as it lives.
_open_files: "weakref.WeakSet[File]" = weakref.WeakSet()
_no_fork = threading.RLock()  # held while a descriptor is open but not in that set


def _close_in_child() -> None:
    global _no_fork
    _no_fork = threading.RLock()
    for file in list(_open_files):
        file.close()


os.register_at_fork(
    before=lambda: _no_fork.acquire(), after_in_parent=lambda: _no_fork.release(), after_in_child=_close_in_child
)


class File:
    _descriptor = -1

    def __init__(self, path: Path, flags: int) -> None:
        self._mapping: tuple[int, Array] | None = None  # with its address
        self.is_direct = False
        with _no_fork:
            _open_files.add(self)
            self._descriptor = os.open(path, flags, _FILE_MODE)

    @property
    def is_open(self) -> bool:
        return self._descriptor >= 0

    def is_regular(self) -> bool:
        return stat.S_ISREG(os.fstat(self._descriptor).st_mode)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read_into(self, buffers: Sequence[Buffer], offset: int) -> int:
        """Fill flat byte buffers in turn. The count is short only at the end of the file."""
        pending, total = list(buffers), 0
        while pending and (count := self._transfer(os.preadv, pending, offset + total)):
            total += count
            filled = 0
            while filled < len(pending) and count >= len(pending[filled]):
                count -= len(pending[filled])
                filled += 1
            pending = pending[filled:]
            if count:
                pending[0] = memoryview(pending[0])[count:]  # type: ignore[arg-type]
        return total

    def read(self, offset: int, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        del data[self.read_into([data], offset) :]
        return data

    def write(self, data: Buffer, offset: int) -> None:
        view = memoryview(data)  # type: ignore[arg-type]
        while view:
            count = self._transfer(os.pwrite, view, offset)
            view, offset = view[count:], offset + count

    def bypass_cache(self) -> None:
        """Turn direct I/O on, where the file system has it."""
        with suppress(OSError):
            fcntl.fcntl(self._descriptor, fcntl.F_GET_SEALS)
            return  # only tmpfs has seals; it takes the flag, and goes through memory all the same
        with suppress(OSError):
            self._set_direct(True)

    def is_cached(self, offset: int) -> bool | None:
        """Whether the page cache has this byte, or None if there is no telling."""
        with suppress(OSError, ValueError):
            if self._mapping is None:
                if os.geteuid() not in (0, os.fstat(self._descriptor).st_uid):
                    return None  # Linux would say yes, so as not to show what other users read
                # Never touched, so it cannot fault if the file shrinks.
                mapped = np.frombuffer(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ), np.uint8)
                self._mapping = mapped.ctypes.data, mapped
            page, resident = self._mapping[0] + offset - offset % mmap.PAGESIZE, ctypes.c_ubyte()
            if _mincore(ctypes.c_void_p(page), ctypes.c_size_t(1), ctypes.byref(resident)) == 0:
                return bool(resident.value & 1)
        return None

    def resize(self, nbytes: int) -> None:
        os.ftruncate(self._descriptor, nbytes)

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def lock(self) -> None:
        """Raises BlockingIOError if another holder has the lock."""
        fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def is_at(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(os.fstat(self._descriptor), path.stat())

    def close(self) -> None:
        with _no_fork:
            self._mapping = None
            descriptor, self._descriptor = self._descriptor, -1  # so that a straggling thread cannot reach another file
            if descriptor >= 0:
                os.close(descriptor)

    def __del__(self) -> None:
        if self.is_open:  # an interrupt has skipped the close
            self.close()

    def _transfer(self, call: Callable[[int, Any, int], int], data: Any, offset: int) -> int:
        was_direct = self.is_direct  # another thread may turn it off meanwhile
        try:
            return call(self._descriptor, data, offset)
        except OSError as error:
            # Some file systems accept the flag and then refuse the transfer; some refuse a driver's pinned memory.
            if error.errno not in (errno.EINVAL, errno.EFAULT) or not was_direct:
                raise
        self._set_direct(False)
        return call(self._descriptor, data, offset)

    def _set_direct(self, direct: bool) -> None:
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | os.O_DIRECT * direct)
        self.is_direct = direct


class FileSystem:
    """POSIX, local or shared. Tests subclass it to inject faults."""

    def open(self, path: Path) -> File:
        # Non-blocking, so that a named pipe in a checkpoint cannot hang the reader.
        file = File(path, os.O_RDONLY | os.O_NONBLOCK)
        if not file.is_regular():
            file.close()
            raise OSError(errno.EISDIR, "Not a regular file", str(path))
        return file

    def create(self, path: Path, *, exclusive: bool = True) -> File:
        """Open for writing. An existing file is an error if `exclusive`, and is never truncated."""
        return File(path, os.O_RDWR | os.O_CREAT | (os.O_EXCL if exclusive else 0))

    def list_folder(self, path: Path) -> list[str]:
        return os.listdir(path)

    def is_folder(self, path: Path) -> bool:
        return (status := _status(os.stat, path)) is not None and stat.S_ISDIR(status.st_mode)

    def exists(self, path: Path) -> bool:
        return _status(os.lstat, path) is not None

    def free_bytes(self, path: Path) -> int | None:
        """How much this user may still write there, or None if the file system does not say."""
        with suppress(OSError):
            space = os.statvfs(path)
            if space.f_blocks:
                return space.f_frsize * (space.f_bavail if os.geteuid() else space.f_bfree)
        return None

    def stat(self, path: Path) -> os.stat_result:
        return os.stat(path)

    def make_folder(self, path: Path) -> None:
        os.mkdir(path, _FOLDER_MODE)

    def sync_folder(self, path: Path) -> None:
        with closing(File(path, os.O_RDONLY | os.O_DIRECTORY)) as folder:
            try:
                folder.sync()
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # mounts with no such call
                    raise

    def rename(self, source: Path, target: Path) -> None:
        os.replace(source, target)

    def remove(self, path: Path) -> None:
        """A file, a link or an empty folder."""
        (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    # The rest is built on the calls above.

    def remove_tree(self, path: Path) -> None:
        """Never follows a link. A missing path is fine."""
        with suppress(FileNotFoundError):
            if self.is_folder(path) and not path.is_symlink():
                for name in self.list_folder(path):
                    self.remove_tree(path / name)
            self.remove(path)

    def make_durable_folder(self, path: Path) -> None:
        if not self.is_folder(path):
            self.make_durable_folder(path.parent)
            with suppress(FileExistsError):
                self.make_folder(path)
            self.sync_folder(path.parent)

    def read_bytes(self, path: Path, limit: int) -> bytearray:
        def read() -> bytearray:
            with closing(self.open(path)) as file:
                if (size := file.size()) > limit:
                    raise DamagedCheckpointError(f"{path} has {size} bytes, more than the limit of {limit}")
                return file.read(0, size)

        return retried(read)

    def read_chunks(self, path: Path, chunk_bytes: int = 4 << 20) -> Iterator[bytearray]:
        with closing(retried(self.open, path)) as file:
            for offset in range(0, retried(file.size), chunk_bytes):
                yield retried(file.read, offset, chunk_bytes)

    def write_bytes(self, path: Path, data: bytes, *, durable: bool) -> None:
        with closing(self.create(path)) as file:
            file.write(data, 0)
            if durable:
                file.sync()

    def replace_file(self, path: Path, data: bytes) -> None:
        """Atomically and durably."""
        draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
        self.write_bytes(draft, data, durable=True)
        self.rename(draft, path)
        self.sync_folder(path.parent)


LOCAL = FileSystem()


def _status(look: Callable[[Path], os.stat_result], path: Path) -> os.stat_result | None:
    """None only if the path is absent. An I/O error that passed for absence would start a job from scratch."""
    try:
        return retried(look, path)
    except OSError as error:
        if error.errno not in _ABSENT:
            raise
        return None


def is_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def read_failure(path: Path, error: OSError, tensor: str | None = None) -> CheckpointError:
    """A lost file is damage. An I/O error, a permission or a limit of the process says nothing about the checkpoint."""
    kind = DamagedCheckpointError if error.errno in _SIGNS_OF_DAMAGE else StorageError
    what = path if tensor is None else f"{tensor!r} in {path}"
    return kind(f"cannot read {what}: {error.strerror or error}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise read_failure(path, error) from error
