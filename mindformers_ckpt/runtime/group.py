"""MindSpore's collectives."""

import os
from collections.abc import Sequence

from mindspore import Tensor
from mindspore.communication import GlobalComm, get_group_size, get_rank
from mindspore.mint import distributed

from mindformers_ckpt.engine.group import Group, SingleProcess
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.layout.dtypes import Array


class MindSporeGroup:
    def __init__(self) -> None:
        self.rank: int = get_rank()
        self.size: int = get_group_size()

    def all_reduce(self, values: Array) -> Array:
        tensor = Tensor(values)
        distributed.all_reduce(tensor, group=GlobalComm.WORLD_COMM_GROUP)
        summed: Array = tensor.asnumpy().copy()
        return summed

    def broadcast(self, values: Array, source: int, ranks: Sequence[int]) -> None:
        # MindSpore keeps the groups it has made, so asking again is cheap.
        group = GlobalComm.WORLD_COMM_GROUP if len(ranks) == self.size else distributed.new_group(list(ranks))
        tensor = Tensor(values)
        distributed.broadcast(tensor, source, group=group)
        values[:] = tensor.asnumpy()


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
