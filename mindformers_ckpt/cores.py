"""How many cores a rank may use: its share of what the job's cpuset and CPU quota allow."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

_MOST_CORES = 16  # beyond this, threads mostly wait for each other's turn at the GIL
_RANKS_ON_HOST = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_USUAL_RANKS_ON_HOST = 8  # msrun does not say how many it has started, and this is its default


def cores_per_rank(world_size: int = 1) -> int:
    """Return this process's share of the job's cores on this host."""
    own = os.sched_getaffinity(0)
    # Ranks that are bound to cores of their own have a launcher that is not. In a cpuset, all have the same.
    of_job = len(own)
    with suppress(ProcessLookupError):
        of_job = len(own | os.sched_getaffinity(os.getppid()))
    share = min(of_job, _cpu_quota(CGROUPS, OWN_CGROUPS)) / _ranks_on_host(world_size)
    return max(1, min(_MOST_CORES, len(own), math.ceil(share)))


def _ranks_on_host(world_size: int) -> int:
    """Launchers nest, as when Slurm starts one msrun on each host, so the largest count is the true one."""
    stated = [int(value) for name in _RANKS_ON_HOST if (value := os.environ.get(name, "")).isdecimal()]
    assumed = min(world_size, _USUAL_RANKS_ON_HOST)
    return max([1, *stated, assumed] if "MS_WORKER_NUM" in os.environ or not stated else [1, *stated])


@cache
def _cpu_quota(cgroups: Path, own_cgroups: Path) -> float:
    """The tightest limit on CPU time, in cores, of this process's cgroups and their parents."""
    limits = [math.inf]
    for folder in cgroups_of("cpu", cgroups, own_cgroups):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2 and v1
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota.isdecimal():
                    limits.append(int(quota) / int(period))
    return min(limits)


def cgroups_of(controller: str, cgroups: Path, own_cgroups: Path) -> Iterator[Path]:
    """The folders that may limit this process, in cgroup v1 and v2: its own, and then their parents."""
    with suppress(OSError):
        for line in own_cgroups.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, own = cgroups / (controller if controllers else ""), Path(path.lstrip("/"))
                yield from (top / part for part in (own, *own.parents))
