"""Takes the place of the hyper-parallel package. MindFormers' own plans decide how each weight is cut.

The DTensor is the real one where that package can be imported. The rest of it needs a card.
"""

import contextlib
import importlib
import importlib.util
import sys
from types import SimpleNamespace
from typing import NamedTuple

import mindspore as ms
import numpy as np

from tests.compat.inside.main import STUBS, StubFinder
from tests.compat.on_ranks.cpu import RANK, from_every_rank, zeros
from tests.compat.on_ranks.mesh import Mesh, init_device_mesh

IS_REAL = importlib.util.find_spec("hyper_parallel") is not None
dtensors = importlib.import_module(f"{__package__}.{'real' if IS_REAL else 'own'}_dtensor")


class Cut(NamedTuple):
    """How a weight was distributed. The tests' own record, which the library never sees."""

    shape: tuple
    mesh: Mesh
    placements: tuple

    @property
    def slices(self):
        spans = [range(length) for length in self.shape]
        for parts, at, placement in zip(self.mesh.mesh_shape, self.mesh.get_coordinate(), self.placements, strict=True):
            if placement.is_shard():
                length = len(spans[placement.dim]) // parts
                spans[placement.dim] = spans[placement.dim][at * length : (at + 1) * length]
        return tuple(slice(span.start, span.stop) for span in spans)


def slices_of(weight):
    return weight.cut.slices if hasattr(weight, "cut") else tuple(slice(0, length) for length in weight.shape)


def distribute_tensor(tensor, device_mesh, placements):
    cut = Cut(tuple(tensor.shape), device_mesh, tuple(placements))
    blank = zeros(tuple(one.stop - one.start for one in cut.slices), dtype=tensor.dtype)
    return dtensors.from_local(blank, device_mesh, placements)


def _replace(cell, key, mesh, placements):
    old = cell._params[key]
    new = ms.Parameter(distribute_tensor(old, mesh, placements), name=old.name, requires_grad=old.requires_grad)
    new.cut = Cut(tuple(old.shape), mesh, tuple(placements))
    cell._params[key] = new
    return new


def shard_module(root, mesh, sharding_plan):
    cells = dict(root.cells_and_names())
    for path, placements in sharding_plan.plan.items():
        parent, _, key = path.rpartition(".")
        if parent in cells and cells[parent]._params.get(key) is not None:
            _replace(cells[parent], key, mesh, placements)


def fully_shard(root, *, mesh, shard_placement_fn=None, ignored_params=None, replicate_params=None, **_):
    ignored, replicated = ({id(one) for one in params or ()} for params in (ignored_params, replicate_params))
    for _, cell in root.cells_and_names():
        for key, weight in list(cell._params.items()):
            if weight is None or id(weight) in ignored or hasattr(weight, "is_fully_sharded"):
                continue
            placements = [dtensors.Replicate()] * mesh.ndim
            if id(weight) not in replicated and mesh.mesh_shape[-1] > 1:
                placements[-1] = (shard_placement_fn and shard_placement_fn(weight)) or dtensors.Shard(0)
            whole = mesh
            if isinstance(weight, dtensors.DTensor):
                assert mesh.size() == 1, "two ranks leave none for FSDP on top of TP or EP"
                inner = weight.device_mesh
                ranks = np.reshape(inner.rank_list, mesh.mesh_shape + tuple(inner.mesh_shape))
                whole = Mesh(ranks, mesh.mesh_dim_names + tuple(inner.mesh_dim_names))
                placements += weight.placements
            _replace(cell, key, whole, placements).is_fully_sharded = True


def get_current_layout(cell):
    """For MindFormers' own saver."""
    layouts = {}
    for weight in cell.parameters_dict().values():
        layouts[weight.name] = {"type": str(weight.dtype), "full_shape": tuple(weight.shape)}
        if isinstance(weight, dtensors.DTensor):
            layout = weight.layout
            layouts[weight.name] |= {"device_matrix": layout.mesh_shape, "interleaved_parallel": False}
            layouts[weight.name] |= {name: getattr(layout, name) for name in ("tensor_map", "rank_list", "alias_name")}
    return {str(RANK): layouts}


def get_global_layout(cell):
    return {rank: own for layouts in from_every_rank(get_current_layout(cell)) for rank, own in layouts.items()}


class PipelineStage:
    def __init__(self, submodule, stage_index, stage_num, **_):
        self.submodule, self.stage_index, self.is_last = submodule, stage_index, stage_index == stage_num - 1


class Schedule:
    """Holds the stages. The Trainer in these tests works out their losses and gradients by itself."""

    exec_order = None

    def __init__(self, stages, micro_batch_num):
        self.stages, self.micro_batch_num = stages, micro_batch_num

    def build_exec_order(self):
        pass


def install():
    """From now on, `import hyper_parallel` gives these names, and a stub for any other."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "hyper_parallel"]:
        del sys.modules[name]
    sys.meta_path.insert(0, StubFinder())
    STUBS.update(
        DTensor=dtensors.DTensor,
        Shard=dtensors.Shard,
        Replicate=dtensors.Replicate,
        DeviceMesh=Mesh,
        init_device_mesh=init_device_mesh,
        distribute_tensor=distribute_tensor,
        shard_module=shard_module,
        ShardingPlan=SimpleNamespace,
        fully_shard=fully_shard,
        get_current_layout=get_current_layout,
        get_global_layout=get_global_layout,
        PipelineStage=PipelineStage,
        Schedule1F1B=Schedule,
        ScheduleInterleaved1F1B=Schedule,
        SkipDTensorDispatch=contextlib.nullcontext,
    )
