"""The system calls behind `PosixStore`. They raise OSError, and tests fail each of them in turn."""

import ctypes
import errno
import fcntl
import mmap
import os
import stat
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.store.interface import Buffer
from mindformers_ckpt.store.mounts import ask_server, list_afresh, revalidate

_MOST_BUFFERS = 1024  # in one call
_F_GET_SEALS = 1034  # from <linux/fcntl.h>; conda's builds of Python lack the name

# No access for others, as in MindFormers. The umask may narrow these.
_FILE_MODE = 0o660
_FOLDER_MODE = 0o770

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
    # Of a file that was opened for reading, as they were then:
    status: os.stat_result
    is_on_nfs = False

    def __init__(self, path: Path, flags: int, mode: int = _FILE_MODE) -> None:
        self._mapping: tuple[int, Array] | None = None  # with its address
        self.is_direct = False
        with _no_fork:
            _open_files.add(self)
            self._descriptor = os.open(path, flags, mode)

    @property
    def is_open(self) -> bool:
        return self._descriptor >= 0

    def fileno(self) -> int:
        return self._descriptor

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read_into(self, buffers: Sequence[Buffer], offset: int) -> int:
        """Fill flat byte buffers in turn. The count is short only at the end of the file."""
        pending, total = list(buffers), 0
        while pending and (count := self._transfer(os.preadv, pending[:_MOST_BUFFERS], offset + total)):
            total += count
            filled = 0
            while filled < len(pending) and count >= len(pending[filled]):
                count -= len(pending[filled])
                filled += 1
            pending = pending[filled:]
            if count:
                pending[0] = memoryview(pending[0])[count:]  # type: ignore[arg-type]
        return total

    def write(self, data: Buffer, offset: int) -> None:
        view = memoryview(data)  # type: ignore[arg-type]
        while view:
            count = self._transfer(os.pwrite, view, offset)
            view, offset = view[count:], offset + count

    def bypass_cache(self) -> None:
        """Turn direct I/O on, where the file system has it."""
        with suppress(OSError):
            fcntl.fcntl(self._descriptor, _F_GET_SEALS)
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

    def lock(self) -> bool:
        """Returns False if another holder has the lock."""
        with suppress(BlockingIOError):
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def is_at(self, path: Path) -> bool:
        if revalidate(path) and ask_server(self._descriptor) == errno.ESTALE:
            return False  # another host has removed it, and a new file may have got its number
        return path.exists() and os.path.samestat(os.fstat(self._descriptor), path.stat())

    def forget_cached(self) -> None:
        """NFS trusts its copy while this host has the file open for writing, or if it changed twice in one tick."""
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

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


class SystemCalls:
    file_mode, folder_mode = _FILE_MODE, _FOLDER_MODE

    def open(self, path: Path) -> File:
        # Non-blocking, so that a named pipe in a checkpoint cannot hang the reader.
        is_on_nfs = revalidate(path)
        file = File(path, os.O_RDONLY | os.O_NONBLOCK)
        file.is_on_nfs = is_on_nfs
        file.status = os.fstat(file.fileno())
        if not stat.S_ISREG(file.status.st_mode):
            file.close()
            raise OSError(errno.EISDIR, "Not a regular file", str(path))
        return file

    def create(self, path: Path, *, exclusive: bool = True) -> File:
        """Open for writing. An existing file is an error if `exclusive`, and is never truncated."""
        revalidate(path.parent if exclusive else path)
        return File(path, os.O_RDWR | os.O_CREAT | (os.O_EXCL if exclusive else 0), self.file_mode)

    def list_folder(self, path: Path) -> list[str]:
        return list_afresh(path) if revalidate(path) else os.listdir(path)

    def make_folder(self, path: Path) -> None:
        revalidate(path.parent)
        os.mkdir(path, self.folder_mode)

    def sync_folder(self, path: Path) -> None:
        with closing(File(path, os.O_RDONLY | os.O_DIRECTORY)) as folder:
            try:
                folder.sync()
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # mounts with no such call
                    raise

    def rename(self, source: Path, target: Path) -> None:
        revalidate(source)
        revalidate(target.parent)
        os.replace(source, target)

    def remove(self, path: Path) -> None:
        """A file, a link or an empty folder."""
        revalidate(path)
        (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
