"""Real MindSpore tensors and cells for tests."""

from types import SimpleNamespace

import mindspore as ms
import numpy as np

from mindformers_ckpt import mark_sharded
from tests.support.oracle import oracle_slice

_VIEWED = {"bfloat16": ms.bfloat16, "float8_e4m3fn": ms.float8_e4m3fn, "float8_e5m2": ms.float8_e5m2}


def tensor(array):
    array = np.array(array, order="C")
    if array.dtype.name in _VIEWED:
        return ms.Tensor.from_numpy(array.view(f"u{array.itemsize}")).view(_VIEWED[array.dtype.name])
    return ms.Tensor.from_numpy(array)


def parameter(array, name, trainable=True):
    return ms.Parameter(tensor(array), name=name, requires_grad=trainable)


def raw_bytes(value):
    value = value.to_local() if hasattr(value, "to_local") else value
    return (value.view(ms.uint8) if "Float8" in str(value.dtype) else value).asnumpy().tobytes()


def sharded(name, whole, mesh_shape, tensor_map, rank_list, rank):
    local = parameter(oracle_slice(whole, mesh_shape, tensor_map, rank_list, rank), name)
    return mark_sharded(local, whole.shape, mesh_shape, tensor_map, rank_list)


def cell_of(params):
    cell = ms.nn.Cell(auto_prefix=False)
    for number, param in enumerate(params):
        name = param.name
        cell.insert_param_to_cell(f"p{number}", param)
        param.name = name
    return cell


def placement(kind):
    return SimpleNamespace(is_shard=lambda: kind == "shard", is_replicate=lambda: kind == "replicate", kind=kind)


class DTensorParameter(ms.Parameter):
    """Follows hyper-parallel's protocol: a global `shape`, and the values behind `to_local()`."""

    @property
    def shape(self):
        return vars(self).get("global_shape", (1,))

    def to_local(self):
        return self.local


def dtensor(name, local, global_shape, mesh_shape, tensor_map, rank_list, placements=None):
    param = ms.Parameter(ms.Tensor(np.zeros(1, np.float32)), name=name)
    param.__class__ = DTensorParameter
    param.local = tensor(local)
    param.global_shape = tuple(global_shape)
    param.layout = SimpleNamespace(mesh_shape=mesh_shape, tensor_map=tensor_map, rank_list=rank_list)
    param.placements = placements or [placement("shard") for _ in mesh_shape]
    return param
