"""Starts MindSpore's CPU collectives, and fills the gaps that keep MindFormers off the CPU.

The library keeps MindSpore's real `distributed` module. MindFormers gets a copy of it that also knows a default
group, groups of one rank, and bfloat16, none of which the CPU backend has.
"""

import contextlib
import importlib
import pickle
import sys
import types

import mindspore as ms
import numpy as np
from mindspore.communication import GlobalComm, get_group_size, get_rank, init
from mindspore.mint import distributed

ms.set_device("CPU")
init("mccl")
RANK, SIZE = get_rank(), get_group_size()
ALONE, WORLD = "alone", GlobalComm.WORLD_COMM_GROUP


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def values_of(tensor):
    return local(tensor).asnumpy().astype("f4")


def assign(tensor, values):
    with ms._no_grad():
        local(tensor).copy_(ms.Tensor(np.array(values, "f4")).astype(tensor.dtype))


def zeros(*shape, dtype=None, **_):
    return ms.Tensor(np.zeros(shape[0] if len(shape) == 1 else shape, "f4")).astype(dtype or ms.float32)


def group_of(ranks, **_):
    assert len(ranks) in (1, SIZE), "these tests have two ranks"
    return ALONE if len(ranks) == 1 else WORLD


def from_every_rank(value):
    gathered = [None] * SIZE
    distributed.all_gather_object(gathered, pickle.dumps(value), group=WORLD)
    return [pickle.loads(one) for one in gathered]


def combined(values, group=None, op="sum"):
    if group == ALONE:
        return values
    flat = ms.Tensor(np.array(values, "f4").ravel())
    distributed.all_reduce(flat, op=op, group=WORLD)
    return flat.asnumpy().reshape(np.shape(values)).copy()


def _all_reduce(tensor, op="sum", group=None, async_op=False):
    assign(tensor, combined(values_of(tensor), group, op))


def _broadcast(tensor, src, group=None, async_op=False):
    assign(tensor, combined(values_of(tensor) * (src == RANK), group))


def _gather_object(value, gathered=None, dst=0, group=None):
    values = from_every_rank(value)
    if dst == RANK:
        gathered[:] = values


def _scatter_object_list(received, values=None, src=0, group=None):
    received[0] = from_every_rank(values)[src][RANK]


def _all_gather_object(gathered, value, group=None):
    gathered[:] = from_every_rank(value)


def _adapt_collectives():
    importlib.import_module("mindformers_ckpt.runtimes.mindspore.runtime")
    adapted = types.ModuleType(distributed.__name__)
    vars(adapted).update(
        vars(distributed),
        all_reduce=_all_reduce,
        broadcast=_broadcast,
        gather_object=_gather_object,
        scatter_object_list=_scatter_object_list,
        all_gather_object=_all_gather_object,
        barrier=lambda *_, **__: combined(np.zeros(1)),
        new_group=group_of,
        get_rank=lambda group=None: RANK,
        get_world_size=lambda group=None: SIZE,
        # One process runs many Trainers, each of which would open and close the communication.
        init_process_group=lambda *_, **__: None,
        destroy_process_group=lambda *_, **__: None,
    )
    sys.modules[distributed.__name__] = ms.mint.distributed = adapted


def _clone(tensor, *init):
    return ms.Parameter.clone(tensor, *init) if isinstance(tensor, ms.Parameter) else ms.Tensor(tensor.asnumpy().copy())


def _add_kernels():
    ms.DeviceCtx = lambda *_: contextlib.nullcontext()
    ms.mint.empty = zeros
    ms.mint.zeros_like = lambda like, **_: zeros(local(like).shape, dtype=like.dtype)
    ms.mint.ones_like = lambda like, **_: zeros(local(like).shape, dtype=like.dtype) + 1
    ms.mint.addcmul = lambda base, first, second, value=1: base + first * second * value
    ms.mint.stack = lambda tensors, dim=0: ms.ops.stack(list(tensors), dim)
    ms.ops.vstack = lambda tensors: ms.Tensor(np.stack([values_of(one) for one in tensors]))
    ms.Tensor.add_ = lambda self, other, alpha=1: assign(self, values_of(self) + values_of(ms.Tensor(other)) * alpha)
    ms.Tensor.zero_ = lambda self: assign(self, np.zeros(local(self).shape))
    ms.Tensor.clone = _clone


_adapt_collectives()
_add_kernels()
