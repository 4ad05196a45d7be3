"""The collectives that the engine needs. They run only on the training thread."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from msgspec.structs import replace

from mindformers_ckpt.errors import InvalidArgumentError, LayoutError, some_of
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.sharding import Placement

_NOT_A_MEMBER = -100  # what PyTorch's `new_group` returns to the ranks that it leaves out


class Group(Protocol):
    """The ranks that save and load together. By default they are all of the job's, connected by its framework.

    To use some of the ranks, pass as `group=` a PyTorch process group, the name of a MindSpore group, or a device mesh.
    To communicate in another way, pass an object of your own. An exception from either of its methods is raised as a
    `CommunicationError`.

    Attributes:
        rank: This process's number in the group, from 0.
        size: The number of ranks.

    Example:
        >>> group: Group = SingleProcess()
    """

    rank: int
    size: int

    def all_reduce(self, values: Array) -> Array:
        """The sum over all ranks of a flat int32 array."""

    def broadcast(self, values: Array, source: int, ranks: Sequence[int]) -> None:
        """Overwrite a flat int32 array with the source's. Only `ranks`, ascending, take part."""


@runtime_checkable
class Subgroups(Protocol):
    """What a `Group` also has if a broadcast among some of its ranks needs a communicator of their own."""

    def open_subgroup(self, ranks: Sequence[int]) -> None:
        """Prepare for broadcasts among `ranks`, or raise. All of them call this."""

    def close_subgroups(self) -> None:
        """Free all that `open_subgroup` has made."""


class SingleProcess:
    """The `Group` of one process. It also lets one rank of a larger job save or load on its own.

    Example:
        >>> report = load_checkpoint("saved", stages, group=SingleProcess())
    """

    rank = 0
    size = 1

    def all_reduce(self, values: Array) -> Array:
        return values

    def broadcast(self, values: Array, source: int, ranks: Sequence[int]) -> None:
        return None


class ProcessGroup(Protocol):
    """A process group of PyTorch's, for type checkers."""

    def rank(self) -> int: ...
    def size(self) -> int: ...


class DeviceMesh(Protocol):
    """A device mesh of PyTorch's or hyper-parallel's, for type checkers."""

    def get_group(self, mesh_dim: Any, /) -> Any: ...


GroupLike = Group | ProcessGroup | DeviceMesh | str


class FrameworkGroup(NamedTuple):
    """Some of a job's ranks, as its framework has connected them.

    A mesh has no one group of all its ranks, and making one would need every rank of the job. But a sum along each
    of its axes in turn is the sum over all of it.
    """

    axes: Sequence[Any]  # this rank's group along each axis: PyTorch's objects, or MindSpore's names
    mesh_ranks: Sequence[int] = ()  # none if the one axis has them all

    @property
    def package(self) -> str:
        return "mindspore" if isinstance(self.axes[0], str) else "torch"


def framework_group(given: Any) -> FrameworkGroup | None:
    """Read a `group=` argument. None means that it is a `Group` already."""
    if isinstance(given, str) or hasattr(given, "allreduce"):
        return FrameworkGroup([given])
    is_mesh = hasattr(given, "get_group")
    is_outside = given.get_coordinate() is None if is_mesh else isinstance(given, int) and given == _NOT_A_MEMBER
    if is_outside:
        raise InvalidArgumentError("this rank is not in the given group; only the group's own ranks make this call")
    if is_mesh:
        ranks = given.rank_list if hasattr(given, "rank_list") else given.mesh.flatten().tolist()
        return FrameworkGroup([given.get_group(axis) for axis in range(given.ndim)], ranks)
    if not all(hasattr(given, name) for name in ("rank", "size", "all_reduce")):
        raise InvalidArgumentError(
            "group must be a PyTorch process group, the name of a MindSpore group, a device mesh or a Group, "
            f"not a {type(given).__name__}"
        )
    return None


def job_ranks_of(group: Group) -> tuple[int, ...] | None:
    """The numbers that the ranks of a framework's subgroup have in the whole job, ascending. None for other groups."""
    return getattr(group, "job_ranks", None)


@lru_cache(maxsize=1024)
def within_group(placement: Placement, job_ranks: tuple[int, ...]) -> Placement:
    """Renumber a placement from the job's ranks to a subgroup's, leaving out the replicas that lie outside it."""
    count = len(placement.ranks)
    if count <= len(job_ranks) and placement.ranks == tuple(range(count)):
        return placement  # the default of `mark_sharded`, which means the group's first ranks
    sharding = placement.sharding
    mesh = np.reshape(placement.ranks, sharding.mesh_shape)
    for axis in range(mesh.ndim):
        if axis not in sharding.cutting_axes:
            other_axes = tuple(other for other in range(mesh.ndim) if other != axis)
            mesh = mesh.compress(np.isin(mesh, job_ranks).any(other_axes), axis)
    if not (mesh.size and np.isin(mesh, job_ranks).all()):
        raise LayoutError(
            f"it lies on ranks {some_of(list(placement.ranks))}, but the group has ranks {some_of(list(job_ranks))}; "
            "pass the tensor's own mesh as `group`, or none"
        )
    ranks = np.searchsorted(job_ranks, mesh.ravel())
    return Placement(replace(sharding, mesh_shape=mesh.shape), tuple(ranks.tolist()))


def can_communicate(group: Group) -> bool:
    """False once the framework behind the group has shut its communication down."""
    return getattr(group, "is_connected", True)
