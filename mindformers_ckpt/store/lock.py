"""One writer per root. The claim of a job that has crashed ends by itself."""

import errno
import logging
import os
import secrets
import socket
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from mindformers_ckpt import interrupts
from mindformers_ckpt.errors import CheckpointError, RootInUseError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.store.filesystem import File, FileSystem

logger = logging.getLogger("mindformers_ckpt")

LOCK_FILES = ("lock", "lease")
LEASE_SECONDS = 60.0

_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
_MAX_BYTES = 4096
_KERNEL = b"\nkernel "  # only holders that keep renewing their claim write this line


def this_kernel() -> bytes:
    """Differs between hosts, and after a reboot. Host names do neither among containers."""
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()


class RootLock:
    """`flock`, or where the file system has none, a lease. A thread keeps renewing either.

    A file server keeps the locks of a host that has crashed, sometimes until that host is back. So the lock of
    another host counts only while it is renewed. A holder that has lost its claim finds out before it commits.
    """

    def __init__(self, fs: FileSystem, root: Path) -> None:
        self._fs = fs
        self._root = root
        self._lock, self._lease = (root / paths.WORK / name for name in LOCK_FILES)
        self._kernel = _KERNEL + this_kernel()
        name = f"process {os.getpid()} on {socket.gethostname()}\n{secrets.token_hex(8)}"
        self._holder = name.encode() + self._kernel
        self._file: File | None = None
        self._has_lease = False
        self._renewing: tuple[threading.Thread, threading.Event] | None = None

    def acquire(self) -> None:
        """Creates the root. Does nothing if the claim still stands."""
        while not self.is_held():
            self._let_go()
            self._fs.make_durable_folder(self._root)
            with suppress(FileExistsError):
                self._fs.make_folder(self._lock.parent)
            try:
                self._take_lock()
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                self._take_lease()
        if self._renewing is None:
            stop = threading.Event()
            thread = threading.Thread(target=self._renew, args=(stop,), name="mfckpt-lease", daemon=True)
            self._renewing = thread, stop
            thread.start()

    def is_held(self) -> bool:
        if self._has_lease:
            return self._read(self._lease).startswith(self._holder)
        return self._file is not None and self._file.is_open and self._file.is_at(self._lock)

    def release(self) -> None:
        """Leaves no trace, since MindFormers takes a root that is not empty for a broken one."""
        self._stop_renewing()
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
            if not self._try_lock(file) and not self._outlast(self._lock, file):
                file.close()
                return
            self._file = file
        except BaseException:
            file.close()
            raise
        with suppress(OSError):  # only a courtesy to the job that is refused, so a full disk is no obstacle
            file.write(self._holder, 0)
            file.resize(len(self._holder))

    def _try_lock(self, file: File) -> bool:
        with suppress(BlockingIOError):
            file.lock()
            return True
        return False

    def _take_lease(self) -> None:
        if self._fs.exists(self._lease):
            self._outlast(self._lease)
        try:
            self._has_lease = True
            self._fs.write_bytes(self._lease, self._holder, durable=False)
        except FileExistsError:
            raise self._in_use(self._lease) from None

    def _outlast(self, path: Path, file: File | None = None) -> bool:
        """Wait until another's claim has ended or lapsed. Returns whether `file` could then be locked."""
        seen, started, has_said = self._read(path), time.monotonic(), False
        while time.monotonic() - started < LEASE_SECONDS:
            now = self._read(path)
            if (file and self._kernel in now) or (seen and now not in (seen, b"")):
                raise self._in_use(path)
            seen = seen or now
            if seen and not has_said:
                logger.warning(
                    "%s is claimed by %s. Waiting up to %g s to see whether that job is alive.",
                    *(self._root, self._name_in(seen), LEASE_SECONDS),
                )
                has_said = True
            interrupts.allow()
            time.sleep(LEASE_SECONDS / 120)
            if file and self._try_lock(file):
                return True
            if not self._fs.exists(path):
                return False
        if (file and _KERNEL not in seen) or self._read(path) != seen:
            raise self._in_use(path)
        self._fs.remove_tree(path)
        return False

    def _renew(self, stop: threading.Event) -> None:
        while not stop.wait(LEASE_SECONDS / 6):
            with suppress(OSError):
                if not self.is_held():
                    return
                # Opened anew, because closing is what makes an NFS client send the bytes.
                with closing(self._fs.create(self._lease if self._has_lease else self._lock, exclusive=False)) as file:
                    file.write(self._holder + secrets.token_hex(8).encode(), 0)

    def _stop_renewing(self) -> None:
        if self._renewing:
            thread, stop = self._renewing
            stop.set()
            if thread.is_alive():
                thread.join()
            self._renewing = None

    def _let_go(self) -> None:
        self._stop_renewing()
        if self._file is not None:
            self._file.close()
        self._file, self._has_lease = None, False

    def _read(self, path: Path) -> bytes:
        with suppress(FileNotFoundError, CheckpointError):
            return bytes(self._fs.read_bytes(path, _MAX_BYTES))
        return b""

    def _name_in(self, claim: bytes) -> str:
        return claim.partition(b"\n")[0].decode(errors="replace") or "another process"

    def _in_use(self, path: Path) -> RootInUseError:
        holder = self._name_in(self._read(path))
        return RootInUseError(f"{self._root} is being written by {holder}. Stop that job, or choose another folder.")
