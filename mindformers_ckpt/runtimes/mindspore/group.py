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

from mindformers_ckpt.errors import CommunicationError, some_of
from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.runtimes.host.transfer import Range
from mindformers_ckpt.runtimes.mindspore import device_copies
from mindformers_ckpt.runtimes.mindspore.pinned_memory import has_accelerator
from mindformers_ckpt.store.waiting import polls

_LONGEST_SLEEP = 2.0  # a failed collective raises only in MindSpore's own wait

# How often each set of ranks has had a communicator. All of its members count alike.
_generations: Counter[tuple[int, ...]] = Counter()


class MindSporeGroup:
    sees_progress: ClassVar[bool] = True  # until this MindSpore turns out not to sum in place

    def __init__(self) -> None:
        self.rank: int = get_rank()
        self.size: int = get_group_size()
        self._subgroups: dict[tuple[int, ...], str] = {}

    @property
    def is_connected(self) -> bool:
        return is_communicating()

    def all_reduce(self, values: Array) -> Array:
        if not is_communicating():  # MindSpore would crash the process
            raise CommunicationError("MindSpore's communication has been shut down")
        if MindSporeGroup.sees_progress and not has_accelerator():
            return self._all_reduce_asleep(values)
        summed: Array = _start_all_reduce(Tensor(values)).asnumpy().copy()
        return summed

    def broadcast(self, values: Array, source: int, ranks: Sequence[int]) -> None:
        name = GlobalComm.WORLD_COMM_GROUP if len(ranks) == self.size else self._subgroups[tuple(ranks)]
        tensor = ms.mint.empty(values.shape, dtype=ms.int32) if has_accelerator() else Tensor(values)
        if has_accelerator() and self.rank == source:
            device_copies.copy_to_device([Range(tensor, 0, as_bytes(values))])
        distributed.broadcast(tensor, source, group=name)
        if has_accelerator():
            device_copies.copy_to_host([Range(tensor, 0, as_bytes(values))])
        else:
            values[:] = tensor.asnumpy()

    def open_subgroup(self, ranks: Sequence[int]) -> None:
        """`new_group` will not do: it hides a failure, and may return a group that the job itself uses."""
        if len(members := tuple(ranks)) == self.size:
            return
        _generations[members] += 1
        name = f"mfckpt_{xxhash.xxh3_64_hexdigest(repr(members).encode())}_{_generations[members]}"
        try:
            create_group(name, list(members))
        except RuntimeError as error:
            raise CommunicationError(
                f"could not make a group of ranks {some_of(list(members))}, which a balanced load needs: {error}"
            ) from error
        self._subgroups[members] = name

    def close_subgroups(self) -> None:
        """On Ascend, each takes hundreds of megabytes of card memory."""
        for members in list(self._subgroups):
            destroy_group(name := self._subgroups.pop(members))
            _remove_group_info(name)  # or MindSpore's fault recovery would build the group again

    def _all_reduce_asleep(self, values: Array) -> Array:
        """MindSpore waits by spinning, which starves the threads that communicate and the ranks that still work.

        Its CPU ring delivers the sum in one part per rank. So each part ends in a count of the ranks that it
        includes, and we sleep until all are full. That is only a hint: `asnumpy` does the real waiting.
        """
        parts = np.ones((self.size, -(-len(values) // self.size) + 1), np.int32)
        parts[:, :-1] = np.resize(values, (self.size, parts.shape[1] - 1))
        tensor = _start_all_reduce(ms.from_numpy(parts))
        for _ in polls(_LONGEST_SLEEP, longest_pause=0.005, shortest_pause=0.0002):
            if (parts[:, -1] == self.size).all():
                break
        summed: Array = tensor.asnumpy()[:, :-1].flatten()[: len(values)]
        MindSporeGroup.sees_progress = bool((parts[:, -1] == self.size).all())
        return summed


def _start_all_reduce(tensor: Any) -> Any:
    distributed.all_reduce(tensor, group=GlobalComm.WORLD_COMM_GROUP)
    return tensor


def is_communicating() -> bool:
    # `INITED` stays true after `destroy_process_group()`.
    return bool(GlobalComm.INITED and distributed.is_initialized())
