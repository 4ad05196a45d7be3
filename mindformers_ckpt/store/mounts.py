"""What kind of file system a path is on, and getting past the caches of an NFS client.

A client trusts the names in a folder for as long as it trusts that folder's attributes, which is up to a minute. So a
step that another host has replaced can read as the old one, and a new one as missing.
"""

import ctypes
import errno
import os
import re
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

_CACHING = ("nfs", "nfs4", "autofs")  # what is about to be mounted on demand is most likely NFS
_TABLE_SECONDS = 5
_OWN_TABLE = Path("/proc/self/mounts")
_AT_FDCWD, _AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS = -100, 0x1000, 0x2000, 0x7FF

_libc = ctypes.CDLL(None, use_errno=True)


class Mount(NamedTuple):
    point: Path
    kind: str


def read_mounts(table: Path) -> list[Mount]:
    """The deepest mounts first, and of two on one point the one on top."""
    mounts = []
    for line in reversed(table.read_bytes().split(b"\n")[:-1]):
        source, escaped, kind, *_ = os.fsdecode(line).split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
        mounts.append(Mount(Path(point), f"fuse.{source}" if kind == "fuse" else kind))
    return sorted(mounts, key=lambda mount: -len(mount.point.parts))


def mount_of(path: Path, mounts: list[Mount]) -> Mount | None:
    return next((mount for mount in mounts if path.is_relative_to(mount.point)), None)


def revalidate(path: Path) -> bool:
    """On NFS, have the server confirm each name on the way to a path. Return whether the path is on NFS."""
    period = int(time.monotonic() // _TABLE_SECONDS)
    if not (mounts := _mounts_if_any_caches(period)):
        return False
    for spelling in dict.fromkeys([path, _resolved(path.parent, period) / path.name]):
        mount = mount_of(spelling, mounts)
        if mount and mount.kind in _CACHING:
            for part in [*reversed(spelling.parents), spelling][len(mount.point.parts) - 1 :]:
                error = ask_server(part)
                if error == errno.ENOENT and _is_listed_after_all(part):
                    error = ask_server(part)
                if error:
                    break  # the call that follows meets the same error, and reports it
            return True
    return False


def ask_server(file: Path | int) -> int:
    """Fetch the attributes of a path or a descriptor anew, even on a mount with `nocto`. Return the errno, or 0."""
    start, name = (file, b"") if isinstance(file, int) else (_AT_FDCWD, os.fsencode(file))
    flags, status = _AT_STATX_FORCE_SYNC | _AT_EMPTY_PATH, ctypes.create_string_buffer(256)
    error = errno.ENOSYS
    if hasattr(_libc, "statx"):  # from glibc 2.28 on
        error = ctypes.get_errno() if _libc.statx(start, name, flags, _STATX_BASIC_STATS, status) else 0
    if error in (errno.ENOSYS, errno.EPERM):  # an old kernel, or a container's filter
        return 0 if isinstance(file, int) else _open_as_folder(file)
    return error


def _open_as_folder(path: Path) -> int:
    """Opening fetches the attributes too, unless the mount has `nocto`. A file gets that when it is read."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
    except (NotADirectoryError, PermissionError):
        pass
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def list_afresh(folder: Path) -> list[str]:
    """List a folder on the server. That also corrects what the client remembers of its names."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        return os.listdir(descriptor)
    finally:
        os.close(descriptor)


def _is_listed_after_all(path: Path) -> bool:
    """Version 3 tells changes by their time. A client that looks between two in one tick never sees the second."""
    with suppress(OSError):
        return path.name in list_afresh(path.parent)
    return False


# Both are remembered for a period, because beside a busy trainer each system call costs a wait for the GIL.
@lru_cache(maxsize=1)
def _mounts_if_any_caches(period: int) -> list[Mount]:
    mounts = read_mounts(_OWN_TABLE) if _OWN_TABLE.exists() else []  # a chroot may have no /proc
    # systemd mounts a folder of /proc on demand on every host.
    is_any = any(mount.kind in _CACHING and not mount.point.is_relative_to("/proc") for mount in mounts)
    return mounts if is_any else []


@lru_cache(maxsize=256)
def _resolved(folder: Path, period: int) -> Path:
    return Path(os.path.realpath(folder))
