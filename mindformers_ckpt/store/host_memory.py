"""How much more a container may put into tmpfs, whose pages count towards its memory limit."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mindformers_ckpt import cores
from mindformers_ckpt.store import posix
from mindformers_ckpt.store.interface import FullError
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.mounts import mount_of, read_mounts

_UNLIMITED = 1 << 60  # cgroup v1 has a huge number for no limit
_WORTH_A_CHECK = 1 << 20


class MemoryLimit(NamedTuple):
    """The limit of one cgroup. Caches that the kernel can drop count as room, and swap does not."""

    cgroup: int  # the same for all processes on one kernel, whatever path they see it under
    nbytes: int
    room: int


def memory_limits(folder: Location) -> list[MemoryLimit]:
    """List the limits that files which this process makes in a folder count towards. On a disk there are none."""
    limits = []
    for cgroup in cores.cgroups_of("memory", cores.CGROUPS, cores.OWN_CGROUPS):
        for read in (_read_v2, _read_v1):
            with suppress(OSError, ValueError):  # it is of the other version, is not visible, or has no limit
                nbytes, used = read(cgroup)
                if nbytes < _UNLIMITED:
                    limits.append(MemoryLimit(cgroup.stat().st_ino, nbytes, max(0, nbytes - used)))
    return limits if limits and _is_in_memory(folder) else []


def check_memory_for(path: Location, nbytes: int) -> None:
    """Raise unless a file may grow by so much. Past a limit, the kernel would kill a process and give no error."""
    for limit in memory_limits(path.parent) if nbytes >= _WORTH_A_CHECK else ():
        if limit.room < nbytes:
            raise FullError(
                f"cannot write to {path}: it takes {nbytes / 1e6:,.1f} MB more, but the container's memory limit of "
                f"{limit.nbytes / 1e6:,.1f} MB leaves only {limit.room / 1e6:,.1f} MB",
                file=path,
            )


def _read_v2(cgroup: Path) -> tuple[int, int]:
    """Return the limit, and the bytes in use that cannot be dropped. The lists of file pages leave tmpfs out."""
    nbytes, counts = _number(cgroup / "memory.max"), _counts(cgroup)
    caches = sum(counts.get(name, 0) for name in ("active_file", "inactive_file", "slab_reclaimable"))
    return nbytes, _number(cgroup / "memory.current") - caches


def _read_v1(cgroup: Path) -> tuple[int, int]:
    """The same. Version 1 also tells of the limits of parents that a container cannot see."""
    nbytes, counts = _number(cgroup / "memory.limit_in_bytes"), _counts(cgroup)
    caches = sum(counts.get(name, 0) for name in ("total_active_file", "total_inactive_file"))
    with suppress(OSError):
        caches += _number(cgroup / "memory.kmem.usage_in_bytes")  # mostly cached names and inodes
    used = _number(cgroup / "memory.usage_in_bytes") - caches
    return min(nbytes, counts.get("hierarchical_memory_limit", nbytes)), used


def _number(file: Path) -> int:
    return int(file.read_text())


def _counts(cgroup: Path) -> dict[str, int]:
    return {name: int(count) for name, count in map(str.split, (cgroup / "memory.stat").read_text().splitlines())}


def _is_in_memory(folder: Location) -> bool:
    with suppress(OSError):
        mount = mount_of(Path(str(folder.resolve())), read_mounts(posix.MOUNTS))
        return mount is not None and mount.kind in ("tmpfs", "ramfs")
    return False
