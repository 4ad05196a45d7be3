"""MindSpore's collectives."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from mindspore import Tensor
from mindspore.communication import GlobalComm, get_group_size, get_rank
from mindspore.mint import distributed

from mindformers_ckpt.engine.group import Group, SingleProcess
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtime import device_copies
from mindformers_ckpt.storage.attempt import polls

_LONGEST_SLEEP = 2.0  # a failed collective raises only in MindSpore's own wait


class MindSporeGroup:
    sees_progress: ClassVar[bool] = True  # until this MindSpore turns out not to sum in place

    def __init__(self) -> None:
        self.rank: int = get_rank()
        self.size: int = get_group_size()

    def all_reduce(self, values: Array) -> Array:
        if MindSporeGroup.sees_progress and not device_copies.has_accelerator():
            return self._all_reduce_asleep(values)
        summed: Array = _start_all_reduce(Tensor(values)).asnumpy().copy()
        return summed

    def broadcast(self, values: Array, source: int, ranks: Sequence[int]) -> None:
        # MindSpore keeps the groups it has made, so asking again is cheap.
        group = GlobalComm.WORLD_COMM_GROUP if len(ranks) == self.size else distributed.new_group(list(ranks))
        tensor = Tensor(values)
        distributed.broadcast(tensor, source, group=group)
        values[:] = tensor.asnumpy()

    def _all_reduce_asleep(self, values: Array) -> Array:
        """MindSpore waits by spinning, which starves the threads that communicate and the ranks that still work.

        Its CPU ring delivers the sum in one part per rank. So each part ends in a count of the ranks that it
        includes, and we sleep until all are full. That is only a hint: `asnumpy` does the real waiting.
        """
        parts = np.ones((self.size, -(-len(values) // self.size) + 1), np.int32)
        parts[:, :-1] = np.resize(values, (self.size, parts.shape[1] - 1))
        tensor = _start_all_reduce(Tensor.from_numpy(parts))
        for _ in polls(_LONGEST_SLEEP, longest_pause=0.005, shortest_pause=0.0002):
            if (parts[:, -1] == self.size).all():
                break
        summed: Array = tensor.asnumpy()[:, :-1].flatten()[: len(values)]
        MindSporeGroup.sees_progress = bool((parts[:, -1] == self.size).all())
        return summed


def _start_all_reduce(tensor: Any) -> Any:
    distributed.all_reduce(tensor, group=GlobalComm.WORLD_COMM_GROUP)
    return tensor


def can_meet(group: Group) -> bool:
    """False once MindSpore's communication has been shut down."""
    return not isinstance(group, MindSporeGroup) or bool(GlobalComm.INITED)


def world() -> Group:
    if GlobalComm.INITED:
        return MindSporeGroup() if get_group_size() > 1 else SingleProcess()
    if os.environ.get("MS_WORKER_NUM", "1") != "1":
        raise InvalidArgumentError(
            "this process is one of several that msrun started, but communication is not set up; call "
            "mindspore.communication.init() first"
        )
    return SingleProcess()
