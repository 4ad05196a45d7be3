"""One writer per root. The claim of a job that has crashed ends by itself."""

import errno
import os
import secrets
import socket
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from mindformers_ckpt.errors import CheckpointError, RootInUseError
from mindformers_ckpt.storage import paths
from mindformers_ckpt.storage.filesystem import File, FileSystem

LOCK_FILES = ("lock", "lease")
LEASE_SECONDS = 60.0

_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
_MAX_BYTES = 4096
_locked_files: set[File] = set()


def _close_in_child() -> None:
    """A data loader's forked worker can outlive its job, and must not keep the job's lock."""
    while _locked_files:
        _locked_files.pop().close()


os.register_at_fork(after_in_child=_close_in_child)


class RootLock:
    """`flock`, or where the file system has none, a lease that a thread keeps renewing."""

    def __init__(self, fs: FileSystem, root: Path) -> None:
        self._fs = fs
        self._root = root
        self._lock, self._lease = (root / paths.WORK / name for name in LOCK_FILES)
        self._holder = f"process {os.getpid()} on {socket.gethostname()}\n{secrets.token_hex(8)}\n".encode()
        self._file: File | None = None
        self._renewing: tuple[threading.Thread, threading.Event] | None = None

    def __enter__(self) -> "RootLock":
        self.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def acquire(self) -> None:
        """Creates the root. Does nothing if the claim still stands."""
        while not self.is_held():
            self._let_go()
            self._fs.make_durable_folder(self._root)
            with suppress(FileExistsError):
                self._fs.make_folder(self._lock.parent)
            try:
                self._take_lock()
            except BlockingIOError:
                raise self._in_use(self._lock) from None
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                self._take_lease()

    def is_held(self) -> bool:
        if self._renewing:
            return self._read(self._lease).startswith(self._holder)
        return self._file is not None and self._file in _locked_files and self._file.is_at(self._lock)

    def release(self) -> None:
        """Leaves no trace, since MindFormers takes a root that is not empty for a broken one."""
        with suppress(OSError):
            if self.is_held():
                for path in (self._lease, self._lock):
                    self._fs.remove_tree(path)
        self._let_go()
        with suppress(OSError):
            self._fs.remove(self._lock.parent)

    def _take_lock(self) -> None:
        file = self._fs.create(self._lock, exclusive=False)
        try:
            file.lock()
        except BaseException:
            file.close()
            raise
        self._file = file
        _locked_files.add(file)
        with suppress(OSError):  # only a courtesy to the job that is refused, so a full disk is no obstacle
            file.write(self._holder, 0)

    def _take_lease(self) -> None:
        if self._fs.exists(self._lease):
            seen, deadline = self._read(self._lease), time.monotonic() + LEASE_SECONDS
            while self._fs.exists(self._lease) and time.monotonic() < deadline:
                time.sleep(LEASE_SECONDS / 60)
                if self._read(self._lease) not in (seen, b""):
                    raise self._in_use(self._lease)
            self._fs.remove_tree(self._lease)
        try:
            self._fs.write_bytes(self._lease, self._holder, durable=False)
        except FileExistsError:
            raise self._in_use(self._lease) from None
        stop = threading.Event()
        self._renewing = threading.Thread(target=self._renew, args=(stop,), name="mfckpt-lease", daemon=True), stop
        self._renewing[0].start()

    def _renew(self, stop: threading.Event) -> None:
        while not stop.wait(LEASE_SECONDS / 6):
            with suppress(OSError):
                if not self._read(self._lease).startswith(self._holder):
                    return
                with closing(self._fs.create(self._lease, exclusive=False)) as file:
                    file.write(secrets.token_hex(8).encode(), len(self._holder))

    def _let_go(self) -> None:
        if self._renewing:
            self._renewing[1].set()
            self._renewing[0].join()
        if self._file is not None and self._file in _locked_files:
            _locked_files.remove(self._file)
            self._file.close()
        self._file = self._renewing = None

    def _read(self, path: Path) -> bytes:
        with suppress(FileNotFoundError, CheckpointError):
            return bytes(self._fs.read_bytes(path, _MAX_BYTES))
        return b""

    def _in_use(self, path: Path) -> RootInUseError:
        holder = self._read(path).partition(b"\n")[0].decode(errors="replace") or "another process"
        return RootInUseError(f"{self._root} is being written by {holder}. Stop that job, or choose another folder.")
