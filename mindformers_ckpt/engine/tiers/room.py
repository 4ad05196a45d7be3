"""Whether each host can hold all that the tier is going to put there."""

from collections import Counter
from typing import NamedTuple

import msgspec

from mindformers_ckpt.engine.collectives import gather, share_with, together
from mindformers_ckpt.engine.tiers.hosts import Hosts, replica_peers_of
from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.store.host_memory import MemoryLimit, memory_limits
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.lock import this_kernel

_COPIED_PARTS = 2  # the newest step and the next one


class _Claim(NamedTuple):
    """The memory that a rank has yet to take, and the cgroups in which it is going to count."""

    nbytes: int
    kernel: bytes
    cgroups: list[int]


def own_parts(hosts: Hosts) -> int:
    """How many steps of its own a rank holds: the newest, the next, and one that is on its way to the root.

    With a copy on another host, the newest can make way for the next during an upload. See `KeptSteps`.
    """
    return 2 if len(hosts.ranks_on) > 1 else 3


def check_room(hosts: Hosts, root: Location, part_bytes: int) -> None:
    """Collective. Raise unless the folders' file systems and the ranks' memory limits have room."""
    group, kernel = hosts.group, this_kernel()
    sizes = gather(group, lambda: [part_bytes], 1)[:, 0].tolist()

    def needed_by(rank: int) -> int:
        copied = sum(sizes[peer] for peer in replica_peers_of(rank, hosts.ranks_on))
        return int(own_parts(hosts) * sizes[rank] + _COPIED_PARTS * copied)

    def claim() -> tuple[list[MemoryLimit], list[bytes]]:
        needed, held = sum(map(needed_by, hosts.ranks_on[hosts.host])), hosts.folder.nbytes()
        if hosts.is_first_on_host:
            hosts.folder.make(root)
            _check_file_system(hosts.folder.path, needed, held)
        # Pages that are there already are used again, and stay on the account of whoever made them.
        missing = needed_by(group.rank) * max(0, needed - held) // max(1, needed)
        limits = memory_limits(hosts.folder.path)
        claims = [_Claim(missing, kernel, [limit.cgroup for limit in limits])] if limits else []
        return limits, [msgspec.msgpack.encode(claims)]

    limits, (blobs, by_rank) = share_with(group, claim)
    wanted: Counter[int] = Counter()
    for (index,) in by_rank if limits else ():
        for other in msgspec.msgpack.decode(blobs[index], type=list[_Claim]):
            if other.kernel == kernel:
                wanted.update(dict.fromkeys(other.cgroups, other.nbytes))
    together(group, lambda: _check_limits(hosts.folder.path, limits, wanted))


def _check_file_system(path: Location, needed: int, held: int) -> None:
    free = path.store.free_bytes(path.key)
    if free is not None and free + held < needed:
        raise StorageError(
            f"the local tier takes {needed / 1e6:,.1f} MB on this host, but {path.parent} has room for only "
            f"{(free + held) / 1e6:,.1f} MB. `mfckpt local {path.parent}` shows what other jobs have left there.",
            file=path.parent,
        )


def _check_limits(path: Location, limits: list[MemoryLimit], wanted: Counter[int]) -> None:
    for limit in limits:
        if limit.room < wanted[limit.cgroup]:
            raise StorageError(
                f"the local tier takes {wanted[limit.cgroup] / 1e6:,.1f} MB more in {path.parent}, but the container's "
                f"memory limit of {limit.nbytes / 1e6:,.1f} MB leaves only {limit.room / 1e6:,.1f} MB. Raise the "
                "limit, or put `local` on a disk.",
                file=path.parent,
            )
