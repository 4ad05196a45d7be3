"""The collectives that the engine needs. They run only on the training thread."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from mindformers_ckpt.layout.dtypes import Array


class Group(Protocol):
    """The ranks that save and load together. By default they are all of the job's, connected by its framework.

    Pass an object of your own as `group=` to use some of the ranks, or another way to communicate. An exception from
    either method is raised as a `CommunicationError`.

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


def can_communicate(group: Group) -> bool:
    """False once the framework behind the group has shut its communication down."""
    return getattr(group, "is_connected", True)
