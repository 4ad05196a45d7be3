"""MindSpore's collectives."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import mindspore as ms
import numpy as np
import xxhash
from mindspore import Tensor
from mindspore.communication import GlobalComm, create_group, destroy_group, get_group_size, get_rank
from mindspore.communication._comm_helper import _remove_group_info
from mindspore.mint import distributed

from mindformers_ckpt.engine.group import FrameworkGroup
from mindformers_ckpt.errors import CommunicationError, InvalidArgumentError, some_of
from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.runtimes.host.transfer import Range
from mindformers_ckpt.runtimes.mindspore import device_copies
from mindformers_ckpt.runtimes.mindspore.pinned_memory import has_accelerator
from mindformers_ckpt.store.waiting import polls

MESSAGE_WORDS = 16 << 20  # 64 MB, which is all the card memory that a broadcast takes
_LONGEST_SLEEP = 2.0  # a failed collective raises only in MindSpore's own wait

# How often each set of ranks has had a communicator. All of its members count alike.
_generations: Counter[tuple[int, ...]] = Counter()


class MindSporeGroup:
    sees_progress: ClassVar[bool] = True  # until this MindSpore turns out not to sum in place

    def __init__(self, given: FrameworkGroup | None = None) -> None:
        """All the job's ranks, or those of `given`."""
        self._axes: Sequence[str] = given.axes if given else [GlobalComm.WORLD_COMM_GROUP]
        self._members = _members_of(given) if given else list(range(get_group_size()))  # by their ranks in the job
        self.rank = self._members.index(get_rank())
        self.size = len(self._members)
        self.job_ranks = tuple(self._members) if self.size < get_group_size() else None
        self._subgroups: dict[tuple[int, ...], str] = {}

    @property
    def is_connected(self) -> bool:
        return is_communicating()

    def all_reduce(self, values: Array) -> Array:
        if not is_communicating():  # MindSpore would crash the process
            raise CommunicationError("MindSpore's communication has been shut down")
        if MindSporeGroup.sees_progress and len(self._axes) == 1 and not has_accelerator():
            return self._all_reduce_asleep(values)
        summed: Array = self._start_all_reduce(Tensor(values)).asnumpy().copy()
        return summed

    def broadcast(self, values: Array, source: int, ranks: Sequence[int]) -> None:
        name = self._axes[0] if self._has_group_of(ranks) else self._subgroups[tuple(ranks)]
        if not has_accelerator():
            tensor = Tensor(values)
            distributed.broadcast(tensor, self._members[source], group=name)
            values[:] = tensor.asnumpy()
            return
        for start in range(0, len(values), MESSAGE_WORDS):
            self._broadcast_through_card(values[start : start + MESSAGE_WORDS], source, name)

    def open_subgroup(self, ranks: Sequence[int]) -> None:
        """`new_group` will not do: it hides a failure, and may return a group that the job itself uses."""
        if self._has_group_of(ranks):
            return
        members = tuple(self._members[rank] for rank in ranks)
        _generations[members] += 1
        name = f"mfckpt_{xxhash.xxh3_64_hexdigest(repr(members).encode())}_{_generations[members]}"
        try:
            create_group(name, list(members))
        except RuntimeError as error:
            raise CommunicationError(
                f"could not make a group of ranks {some_of(list(members))}, which a balanced load needs: {error}"
            ) from error
        self._subgroups[tuple(ranks)] = name

    def close_subgroups(self) -> None:
        """On Ascend, each takes hundreds of megabytes of card memory."""
        for members in list(self._subgroups):
            destroy_group(name := self._subgroups.pop(members))
            _remove_group_info(name)  # or MindSpore's fault recovery would build the group again

    def _has_group_of(self, ranks: Sequence[int]) -> bool:
        return len(ranks) == self.size and len(self._axes) == 1

    def _broadcast_through_card(self, values: Array, source: int, name: str) -> None:
        message = Range(ms.mint.empty(values.shape, dtype=ms.int32), 0, as_bytes(values))
        if self.rank == source:
            device_copies.copy_to_device([message])
        distributed.broadcast(message.tensor, self._members[source], group=name)
        if self.rank != source:
            device_copies.copy_to_host([message])

    def _start_all_reduce(self, tensor: Any) -> Any:
        for name in self._axes:
            distributed.all_reduce(tensor, group=name)
        return tensor

    def _all_reduce_asleep(self, values: Array) -> Array:
        """MindSpore waits by spinning, which starves the threads that communicate and the ranks that still work.

        Its CPU ring delivers the sum in one part per rank. So each part ends in a count of the ranks that it
        includes, and we sleep until all are full. That is only a hint: `asnumpy` does the real waiting.
        """
        parts = np.ones((self.size, -(-len(values) // self.size) + 1), np.int32)
        parts[:, :-1] = np.resize(values, (self.size, parts.shape[1] - 1))
        tensor = self._start_all_reduce(ms.from_numpy(parts))
        for _ in polls(_LONGEST_SLEEP, longest_pause=0.005, shortest_pause=0.0002):
            if (parts[:, -1] == self.size).all():
                break
        summed: Array = tensor.asnumpy()[:, :-1].flatten()[: len(values)]
        MindSporeGroup.sees_progress = bool((parts[:, -1] == self.size).all())
        return summed


def _members_of(given: FrameworkGroup) -> list[int]:
    name = given.axes[0]
    try:
        members = sorted(given.mesh_ranks or distributed.get_process_group_ranks(name))
    except RuntimeError:
        members = []
    if get_rank() not in members:
        raise InvalidArgumentError(
            f"this rank is in no MindSpore group named {name!r}; only the group's own ranks make this call"
        )
    return members


def is_communicating() -> bool:
    # `INITED` stays true after `destroy_process_group()`.
    return bool(GlobalComm.INITED and distributed.is_initialized())
