"""Real MindSpore tensors and cells for tests. `make quick` has no MindSpore, and gets NumPy arrays for tensors."""

from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np

from mindformers_ckpt import mark_sharded
from tests.support.oracle import oracle_slice

HAS_MINDSPORE = find_spec("mindspore") is not None
_VIEWED = ("bfloat16", "float8_e4m3fn", "float8_e5m2")

if HAS_MINDSPORE:
    import mindspore as ms


class MarkableArray(np.ndarray):
    """An array that takes attributes, as a framework's tensor does."""

    def asnumpy(self):
        return self.view(np.ndarray)


def tensor(array):
    array = np.array(array, order="C")
    if not HAS_MINDSPORE:
        return array.view(MarkableArray)
    if array.dtype.name in _VIEWED:
        return ms.Tensor.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(ms, array.dtype.name))
    return ms.Tensor.from_numpy(array)


def parameter(array, name, trainable=True):
    if not HAS_MINDSPORE:
        weight = tensor(array)
        weight.name, weight.requires_grad = name, trainable
        return weight
    return ms.Parameter(tensor(array), name=name, requires_grad=trainable)


def raw_bytes(value):
    if not HAS_MINDSPORE:
        return value.tobytes()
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


@cache
def _dtensor_class():
    class DTensorParameter(ms.Parameter):
        """Follows hyper-parallel's protocol: a global `shape`, and the values behind `to_local()`."""

        @property
        def shape(self):
            return vars(self).get("global_shape", (1,))

        def to_local(self):
            return self.local

    return DTensorParameter


def dtensor(name, local, global_shape, mesh_shape, tensor_map, rank_list, placements=None):
    param = ms.Parameter(ms.Tensor(np.zeros(1, np.float32)), name=name)
    param.__class__ = _dtensor_class()
    param.local = tensor(local)
    param.global_shape = tuple(global_shape)
    param.layout = SimpleNamespace(mesh_shape=mesh_shape, tensor_map=tensor_map, rank_list=rank_list)
    param.placements = placements or [placement("shard") for _ in mesh_shape]
    return param
