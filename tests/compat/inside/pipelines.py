"""A pipeline of sharded stages on simulated ranks, and what hyper-parallel would tell MindFormers about it."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from math import prod
from unittest.mock import patch

import mindspore as ms
import numpy as np

from tests.support.oracle import oracle_slice, unique
from tests.support.tensors import cell_of, dtensor, parameter, sharded

LAYERS, AXES = 4, ("dp", "fsdp", "tp")
# On a mesh of those axes, counted from the right. None is a plain Parameter.
WEIGHTS = {
    "column": ((8, 6), ((0, 1), -1)),
    "row": ((4, 12), (1, 0)),
    "norm": ((4,), (-1,)),
    "expert_bias": ((3,), None),
}


def whole(name):
    shape = WEIGHTS[name.rpartition(".")[2]][0]
    return unique(name, shape)


@dataclass
class Pipeline:
    pp: int = 1
    mesh: tuple = (1, 1, 1)
    virtual: int = 1

    @property
    def size(self):
        return self.pp * prod(self.mesh)

    def names(self, rank, prefix=""):
        """For each of the rank's stages."""
        count = self.pp * self.virtual
        return [
            [
                f"{prefix}layers.{n}.{leaf}"
                for n in range(s * LAYERS // count, (s + 1) * LAYERS // count)
                for leaf in WEIGHTS
            ]
            for s in range(rank // prod(self.mesh), count, self.pp)
        ]

    def placement(self, name, rank):
        tensor_map, first = WEIGHTS[name.rpartition(".")[2]][1], rank - rank % prod(self.mesh)
        return tensor_map and (self.mesh, tensor_map, list(range(first, first + prod(self.mesh))))

    def local(self, name, rank):
        placed = self.placement(name, rank)
        return oracle_slice(whole(name), *placed, rank) if placed else whole(name)

    def marked(self, name, rank):
        placed = self.placement(name, rank)
        return sharded(name, whole(name), *placed, rank) if placed else parameter(whole(name), name)

    def as_dtensor(self, name, rank):
        if not (placed := self.placement(name, rank)):
            return parameter(whole(name), name)
        param = dtensor(name, self.local(name, rank), whole(name).shape, *placed)
        param.layout.alias_name = AXES
        return param

    def blank(self, name, rank):
        return parameter(np.zeros_like(self.local(name, rank)), name)

    def stages(self, rank, make):
        stages = [cell_of([make(name, rank) for name in names]) for names in self.names(rank)]
        for chunk, stage in enumerate(stages):
            stage.names_on = lambda rank, chunk=chunk: self.names(rank)[chunk]
        return stages

    def optimizer(self, rank, make):
        def names_on(rank):
            return [name for names in self.names(rank, "adam_m.") for name in names]

        optimizer = cell_of([make(name, rank) for name in names_on(rank)])
        optimizer.insert_param_to_cell("global_step", ms.Parameter(ms.Tensor([0], ms.int32), "global_step"))
        optimizer.names_on = names_on
        return optimizer

    def described(self, name, rank):
        facts = {"type": "Float32", "full_shape": whole(name).shape}
        if placed := self.placement(name, rank):
            facts |= dict(zip(("device_matrix", "tensor_map", "rank_list"), placed, strict=True), alias_name=AXES)
        return facts

    @contextmanager
    def seen_by_mindformers(self, rank):
        def layouts(cell, ranks):
            return {str(r): {name: self.described(name, r) for name in cell.names_on(r)} for r in ranks}

        utils, adapter = map(import_module, ("mindformers.tools.utils", "mindformers.checkpoint.layout_adapter"))
        with ExitStack() as stack:
            for module, name, value in [
                (utils, "get_rank", lambda: rank),
                (utils, "get_group_size", lambda: self.size),
                (adapter, "get_global_layout", lambda cell: layouts(cell, range(self.size))),
                (adapter, "get_current_layout", lambda cell: layouts(cell, [rank])),
            ]:
                stack.enter_context(patch.object(module, name, value, create=True))
            yield
