"""A DTensor that follows hyper-parallel's protocol, for where that package cannot be had."""

from dataclasses import dataclass
from types import SimpleNamespace

import mindspore as ms

from tests.compat.on_ranks.cpu import zeros


@dataclass(frozen=True)
class Replicate:
    def is_shard(self):
        return False

    def is_replicate(self):
        return True


@dataclass(frozen=True)
class Shard:
    dim: int

    def is_shard(self):
        return True

    def is_replicate(self):
        return False


class DTensor(ms.Tensor):
    """Has the global `shape`. Its values are behind `to_local()`."""

    def __new__(cls, source, mesh=None, placements=None):
        """`Parameter` passes a DTensor alone, and asks for a subclass of both."""
        if isinstance(source, DTensor):
            source, mesh, placements = source.to_local(), source.device_mesh, source.placements
        tensor = ms.Tensor._make_subclass(cls, source)
        tensor._local, tensor.device_mesh, tensor.placements = source, mesh, tuple(placements)
        tensor.layout = _layout(source.ndim, mesh, placements)
        return tensor

    def __init__(self, *_):
        pass

    @property
    def local_shape(self):
        return self._local.shape

    @property
    def shape(self):
        shape = list(self.local_shape)
        for size, placement in zip(self.device_mesh.mesh_shape, self.placements, strict=True):
            if placement.is_shard():
                shape[placement.dim] *= size
        return tuple(shape)

    def to_local(self):
        return self._local

    def asnumpy(self):
        return self._local.asnumpy()

    def float(self):
        return DTensor(ms.Tensor(self.asnumpy().astype("f4")), self.device_mesh, self.placements)

    def clone(self, init):
        assert init == "zeros"
        blank = DTensor(zeros(self.local_shape, dtype=self.dtype), self.device_mesh, self.placements)
        return ms.Parameter(blank, name=self.name)


from_local = DTensor


def _layout(ndim, mesh, placements):
    """Mesh axes are counted from the right."""
    axes = [[mesh.ndim - 1 - axis for axis, one in enumerate(placements) if one == Shard(dim)] for dim in range(ndim)]
    tensor_map = tuple(tuple(own) if len(own) > 1 else next(iter(own), -1) for own in axes)
    return SimpleNamespace(
        mesh_shape=mesh.mesh_shape, tensor_map=tensor_map, rank_list=mesh.rank_list, alias_name=mesh.mesh_dim_names
    )
