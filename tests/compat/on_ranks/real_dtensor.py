"""hyper-parallel's own DTensor, Layout and placements, moved from the card to the CPU."""

import os

import mindspore as ms

from tests.compat.on_ranks.cpu import RANK, values_of

os.environ["HYPER_PARALLEL_PLATFORM"] = "mindspore"

import hyper_parallel
from hyper_parallel.core.placement_types import Replicate, Shard
from hyper_parallel.platform.mindspore.dtensor import DTensorBase

__all__ = ["DTensor", "Replicate", "Shard", "from_local"]

DTensor = hyper_parallel.DTensor
DTensorBase.__new__.__defaults__ = (None, None, "CPU")
type(hyper_parallel.get_platform()).get_rank = staticmethod(lambda: RANK)
DTensor.float = lambda self: DTensor.from_local(ms.Tensor(values_of(self)), self.device_mesh, self.placements)


def from_local(values, mesh, placements):
    real = hyper_parallel.DeviceMesh("cpu", mesh.ranks, mesh_dim_names=mesh.mesh_dim_names, _init_backend=False)
    return DTensor.from_local(values, real, tuple(placements))
