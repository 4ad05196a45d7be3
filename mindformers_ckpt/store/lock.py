"""One writer per root. The claim of a job that has crashed ends by itself."""

import errno
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from mindformers_ckpt import interrupts
from mindformers_ckpt.errors import DamagedCheckpointError, RootInUseError, StorageError
from mindformers_ckpt.heartbeat import Heartbeat
from mindformers_ckpt.store.interface import ConflictError, NotFoundError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.posix import PosixStore, typed_errors
from mindformers_ckpt.store.system_calls import File
from mindformers_ckpt.store.waiting import polls

logger = logging.getLogger("mindformers_ckpt")

LOCK_FILES = ("lock", "lease", "renewal")
LEASE_SECONDS = 60.0

_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
_MAX_BYTES = 4096
_KERNEL = b"\nkernel "  # only holders that keep renewing their claim write this line
_JOB = b"\na job\n"  # and only those that take requests to prune write this one


def this_kernel() -> bytes:
    """Differs between hosts, and after a reboot. Host names do neither among containers."""
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()


def _this_process() -> bytes:
    return b"\npid %d of %d since %b" % (os.getpid(), _namespace(), _start_of(os.getpid()))


def _namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def _start_of(pid: int) -> bytes:
    state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return b"" if state == b"Z" else fields[18]


def own_claim() -> bytes:
    """A line that names this process for a person, then what `is_alive` needs. No two are the same."""
    name = f"process {os.getpid()} on {socket.gethostname()}\n{secrets.token_hex(8)}"
    return name.encode() + _this_process() + _KERNEL + this_kernel()


def is_alive(claim: bytes) -> bool | None:
    """Whether the process that made a claim still runs, or None if it is on another host or in another container."""
    found = re.search(rb"\npid (\d{1,9}) of (\d+) since (\d+)", claim)
    if not found or int(found[2]) != _namespace() or _KERNEL + this_kernel() not in claim:
        return None
    try:
        with suppress(PermissionError):  # another user's
            os.kill(int(found[1]), 0)
        return _start_of(int(found[1])) == found[3]
    except OSError as error:
        return False if isinstance(error, ProcessLookupError) else None


class RootLock:
    """`flock`, or where the store has none, a lease. A heartbeat renews either.

    A file server keeps the locks of a host that has crashed, sometimes until that host is back. So the lock of
    another host counts only while it is renewed. A holder that has lost its claim finds out before it commits.

    The owner calls `acquire`, which may be repeated, and in the end `release`. Any thread may call `is_held`.
    """

    def __init__(self, work: Location, on_heartbeat: Callable[[], None] | None = None) -> None:
        """`work` is the folder that takes the lock's files. A job's `on_heartbeat` is called after each renewal."""
        self._work, self._root, self._on_heartbeat = work, work.parent, on_heartbeat
        self._lock, self._lease, self._renewal = (work / name for name in LOCK_FILES)
        self._calls = work.store.calls if isinstance(work.store, PosixStore) else None
        self._kernel = _KERNEL + this_kernel()
        self._holder = own_claim() + (_JOB if on_heartbeat else b"")
        self._file: File | None = None
        self._has_lease = False
        self._heartbeat: Heartbeat | None = None

    def acquire(self) -> None:
        """Creates the root. Does nothing if the claim still stands."""
        while not self.is_held():
            self._let_go()
            self._root.make_folder(durable=True)
            self._work.make_folder()
            if not self._take_lock():
                self._take_lease()
        if self._heartbeat is None:
            self._heartbeat = Heartbeat("lease", LEASE_SECONDS / 6, self._renew)
            self._heartbeat.start()

    def is_held(self) -> bool:
        if self._has_lease:
            return _read(self._lease).startswith(self._holder)
        with typed_errors("read", self._lock):
            return self._file is not None and self._file.is_open and self._file.is_at(Path(str(self._lock)))

    def release(self) -> None:
        """Leaves no trace, since MindFormers takes a root that is not empty for a broken one."""
        self._stop_renewing()
        with suppress(StorageError):
            if self.is_held():
                self._work.store.delete_files([path.key for path in (self._renewal, self._lease, self._lock)])
        self._let_go()
        self._work.store.remove_if_empty(self._work.key)

    def _take_lock(self) -> bool:
        """Returns whether the store has such locks."""
        if self._calls is None:
            return False
        with typed_errors("write to", self._root):
            file = self._calls.create(Path(str(self._lock)), exclusive=False)
            try:
                if file.lock():
                    self._refuse_if_renewed()
                    self._file = file
                elif self._outlast(self._lock, file):
                    self._file = file
                if self._file is file:
                    with suppress(OSError):  # only a courtesy to the job that is refused, so a full disk is no obstacle
                        file.write(self._holder, 0)
                        file.resize(len(self._holder))
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                return False
            finally:
                if self._file is not file:
                    file.close()
        return True

    def _refuse_if_renewed(self) -> None:
        """Some mounts keep locks within each host. So another host's claim gets two renewals' time to show life."""
        seen = _read(self._lock)
        for _ in polls(LEASE_SECONDS / 3) if _KERNEL in seen and self._kernel not in seen else ():
            interrupts.allow()
            if _read(self._lock) not in (seen, b""):
                raise self._in_use(self._lock)

    def _take_lease(self) -> None:
        if is_alive(claim := _read(self._lease)) is False:
            self._lease.delete()
        elif claim or self._lease.exists():
            self._outlast(self._lease)
        try:
            self._has_lease = True
            self._lease.put(self._holder, only_if_absent=True)
        except ConflictError:
            raise self._in_use(self._lease) from None

    def _outlast(self, path: Location, file: File | None = None) -> bool:
        """Wait until another's claim has ended or lapsed. Returns whether `file` could then be locked."""
        seen, started, has_said = self._pulse(path), time.monotonic(), False
        while time.monotonic() - started < LEASE_SECONDS:
            now = self._pulse(path)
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
            if file and file.lock():
                return True
            if not path.exists():
                return False
        if (file and _KERNEL not in seen) or self._pulse(path) != seen:
            raise self._in_use(path)
        path.delete()
        return False

    def _renew(self) -> bool:
        """Show that the holder is alive. Returns False once the claim is lost."""
        with suppress(OSError, StorageError):
            if not self.is_held():
                return False
            claim = self._holder + secrets.token_hex(8).encode()
            if self._has_lease or self._calls is None:
                # Not in the lease itself, which a job that was suspended just here would take back.
                self._renewal.put(claim, durable=False)
            else:
                # Opened anew, because closing is what makes an NFS client send the bytes.
                with closing(self._calls.create(Path(str(self._lock)), exclusive=False)) as file:
                    file.write(claim, 0)
        if self._on_heartbeat:  # also on a full disk, where the renewal may fail and pruning is needed most
            with suppress(StorageError):
                self._on_heartbeat()
        return True

    def _stop_renewing(self) -> None:
        if self._heartbeat:
            self._heartbeat.stop()
            self._heartbeat = None

    def _let_go(self) -> None:
        self._stop_renewing()
        if self._file is not None:
            self._file.close()
        self._file, self._has_lease = None, False

    def _pulse(self, path: Location) -> bytes:
        """The claim, with whatever its holder changes to show that it is alive."""
        claim = _read(path)
        return claim + _read(self._renewal) if claim and path == self._lease else claim

    def _name_in(self, claim: bytes) -> str:
        return claim.partition(b"\n")[0].decode(errors="replace") or "another process"

    def _in_use(self, path: Location) -> RootInUseError:
        holder = self._name_in(_read(path))
        return RootInUseError(
            f"{self._root} is being written by {holder}. Stop that job, or choose another folder.", file=self._root
        )


class HolderWatch:
    """Follows another process's claim on a root, without trying to take it. One thread calls it again and again."""

    def __init__(self, work: Location) -> None:
        self._files = [work / name for name in LOCK_FILES]
        self._seen, self._changed_at = b"", time.monotonic()

    def may_be_living_job(self) -> bool:
        """False once the holder is known to be a command, to have died, or to have stopped renewing its claim."""
        lock, lease, renewal = map(_read, self._files)
        if lock + lease + renewal != self._seen:
            self._seen, self._changed_at = lock + lease + renewal, time.monotonic()
        claim = lease or lock  # which a full disk may have left empty
        if claim and (_JOB not in claim or is_alive(claim) is False):
            return False
        return time.monotonic() - self._changed_at < 1.5 * LEASE_SECONDS


def _read(path: Location) -> bytes:
    with suppress(NotFoundError, DamagedCheckpointError):
        return bytes(path.get(_MAX_BYTES))
    return b""
