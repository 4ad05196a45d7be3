"""MindFormers' views of a job's layout, over our own shard records. Saving and loading need none of them.

As there, `network` is a Cell or a list of them, and the list may include the optimizer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import msgspec
import numpy as np

from mindformers_ckpt.engine.collectives import share, together
from mindformers_ckpt.engine.group import Group, GroupLike, job_ranks_of
from mindformers_ckpt.engine.save.plan import merge_ranks
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.layout.balancing import assign_writers
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.dtypes import DTYPES
from mindformers_ckpt.layout.merge import GlobalTensor, JobLayout, describe
from mindformers_ckpt.layout.ownership import Holders
from mindformers_ckpt.layout.sharding import UNSHARDED, Placement
from mindformers_ckpt.model_types import Stages
from mindformers_ckpt.runtimes.runtime import group_of, runtime_of
from mindformers_ckpt.runtimes.state_builder import StateBuilder

NameFilter = Callable[[str], bool] | None
Layouts = dict[str, list[Any]]  # by name: a Layout or None, the dtype's name, and the global shape
_AxisNames = dict[str, tuple[str, ...]]


@dataclass
class ShardedTensor:
    """One rank's shard of one tensor, with the fields of MindFormers' class of this name.

    Attributes:
        key: The tensor's name.
        org_key: MindFormers' field for the name before any renaming.
        dtype: MindSpore's name for the dtype, such as "Float32".
        local_shape: The shard's shape.
        global_shape: The whole tensor's shape.
        global_offset: One number: the shard's index, row-major over `axis_fragmentations`.
        axis_fragmentations: Into how many pieces each dim is cut.
        replica_id: For each place in the rank list, which copy of its shard that is.
        allow_shape_mismatch: A field of MindFormers', which this library does not use.
        allow_to_save: Likewise.
        layout: A `mindspore.Layout`, or None if the tensor is not sharded.
    """

    key: str
    org_key: str
    dtype: str
    local_shape: Shape
    global_shape: Shape
    global_offset: Shape
    axis_fragmentations: Shape | None
    replica_id: int | Shape = 0
    allow_shape_mismatch: bool = False
    allow_to_save: bool = True
    layout: Any = None


class LayoutAdapter:
    """How a MindSpore job's parameters are sharded, in the form that MindFormers' class of this name gives.

    Its methods raise a `LayoutError` if the ranks' shards do not add up to whole, distinct tensors.

    Example:
        >>> layouts_by_rank = LayoutAdapter.get_all_layouts(stages)
    """

    @staticmethod
    def is_pynative_mode() -> bool:
        """Whether MindSpore runs eagerly."""
        return bool(_mindspore().is_pynative_mode())

    @staticmethod
    def get_current_layout(network: Stages, *, group: GroupLike | None = None) -> Layouts:
        """Return this rank's layouts by name. One rank may call this alone.

        Args:
            network: As for `get_all_sharded_tensor`.
            group: As for `get_all_sharded_tensor`.
        """
        axis_names = _axis_names(network)
        return {
            s.name: [
                _mindspore().as_layout(s.placement, s.global_shape, axis_names.get(s.name)),
                DTYPES[s.dtype].mindspore,
                s.global_shape,
            ]
            for s in _parameters(network, group_of(group)).shards
        }

    @staticmethod
    def get_all_layouts(network: Stages, *, group: GroupLike | None = None) -> dict[int, Layouts]:
        """Return every rank's layouts, by rank and name. Every rank must call this.

        Args:
            network: As for `get_all_sharded_tensor`.
            group: As for `get_all_sharded_tensor`.
        """
        return {
            rank: {name: [shard.layout, shard.dtype, shard.global_shape] for name, shard in shards.items()}
            for rank, shards in get_all_sharded_tensor(network, group=group).items()
        }

    @staticmethod
    def get_all_layouts_on_rank0(
        network: Stages, *, group: GroupLike | None = None
    ) -> tuple[Layouts, dict[int, list[str]]] | None:
        """Return each name's layout on its lowest rank, and each rank's names.

        Every rank must call this, and all but rank 0 get None.

        Args:
            network: As for `get_all_sharded_tensor`.
            group: As for `get_all_sharded_tensor`.
        """
        by_rank = LayoutAdapter.get_all_layouts(network, group=group)
        if group_of(group).rank:
            return None
        lowest = {name: layout for layouts in reversed(by_rank.values()) for name, layout in layouts.items()}
        return lowest, {rank: list(layouts) for rank, layouts in by_rank.items()}

    @staticmethod
    def preprocess_params(network: Stages, *, group: GroupLike | None = None) -> dict[str, Any]:
        """Return this rank's values as plain Parameters, by name.

        Args:
            network: As for `get_all_sharded_tensor`.
            group: As for `get_all_sharded_tensor`.
        """
        state = _parameters(network, group_of(group))
        return {
            shard.name: _mindspore().as_parameter(local, shard.name, trainable=shard.trainable)
            for shard, local in zip(state.shards, state.tensors, strict=True)
        }


def get_all_sharded_tensor(
    network: Stages, filter_func: NameFilter = None, *, group: GroupLike | None = None
) -> dict[int, dict[str, ShardedTensor]]:
    """Collective. Return every rank's shards, by rank and name.

    Args:
        network: This rank's Cell or list of Cells, which may include the optimizer.
        filter_func: Chooses, by name, the tensors to describe.
        group: The ranks to ask. By default that is all of the job's.

    Raises:
        LayoutError: The ranks' shards do not add up to whole, distinct tensors.

    Example:
        >>> shapes = {name: shard.local_shape for name, shard in get_all_sharded_tensor(stages)[0].items()}
    """
    job = _Job(network, filter_func, group_of(group))
    shards: dict[int, dict[str, ShardedTensor]] = {rank: {} for rank in range(job.layout.world_size)}
    for tensor in job.layout.tensors:
        for rank, shard in job.shards(tensor):
            shards[rank][tensor.name] = shard
    return shards


def apply_balance_shard_strategy(
    network: Stages, filter_func: NameFilter = None, *, group: GroupLike | None = None
) -> dict[int, dict[str, tuple[ShardedTensor, Shape]]]:
    """Return what each rank would write, by shard id, with the ranks that hold it. Every rank must call this.

    Args:
        network: As for `get_all_sharded_tensor`.
        filter_func: As for `get_all_sharded_tensor`.
        group: As for `get_all_sharded_tensor`.

    Raises:
        LayoutError: The ranks' shards do not add up to whole, distinct tensors.

    Example:
        >>> written_by_rank_0 = apply_balance_shard_strategy(stages)[0]
    """
    job = _Job(network, filter_func, group_of(group))
    holders = Holders(job.layout)
    assigned: dict[int, dict[str, tuple[ShardedTensor, Shape]]] = {}
    for tensor, rule in zip(job.layout.tensors, assign_writers(job.layout).writers, strict=True):
        shards = dict(job.shards(tensor))
        for writer, peers in zip(holders.writers(tensor, rule).tolist(), holders.candidates(tensor), strict=True):
            shard_id = str((tensor.name, shards[writer].global_offset))
            assigned.setdefault(writer, {})[shard_id] = shards[writer], tuple(sorted(peers.tolist()))
    return dict(sorted(assigned.items()))


class _Job:
    def __init__(self, network: Any, wanted: NameFilter, group: Group) -> None:
        def own_shards() -> list[bytes]:
            return describe(s for s in _parameters(network, group).shards if wanted is None or wanted(s.name))

        self.layout: JobLayout = merge_ranks(group, together(group, own_shards))
        self._axis_names = share(group, lambda: [msgspec.msgpack.encode(_axis_names(network))])
        self._decoded = [msgspec.msgpack.decode(blob, type=_AxisNames) for blob in self._axis_names.blobs]

    def shards(self, tensor: GlobalTensor) -> Iterator[tuple[int, ShardedTensor]]:
        name, dtype, shape = tensor.name, DTYPES[tensor.dtype].mindspore, tensor.shape
        for layout in (self.layout.layouts[index] for index in tensor.layouts):
            sharding = layout.sharding
            grid, fragments = sharding.grid(shape), sharding.fragments(len(shape))
            for mesh in layout.meshes:
                placement = None if sharding == UNSHARDED else Placement(sharding, mesh)
                axis_names = self._decoded[self._axis_names.by_rank[mesh[0]][0]].get(name)
                described = _mindspore().as_layout(placement, shape, axis_names)
                seats = {int(rank): seat for seat, rank in np.ndenumerate(sharding.arrange([mesh])[0])}
                replicas = tuple(seats[rank][1] for rank in mesh) if placement else 0
                for rank, (piece, _) in seats.items():
                    box = grid.box(piece)
                    yield (
                        rank,
                        ShardedTensor(
                            name, name, dtype, box.shape, shape, (piece,), fragments, replicas, layout=described
                        ),
                    )


def _split(network: Any) -> tuple[list[Any], Any]:
    cells = list(network) if isinstance(network, list | tuple) else [network]
    optimizers = [cell for cell in cells if _mindspore().is_optimizer(cell)]
    stages = [cell for cell in cells if not _mindspore().is_optimizer(cell)]
    # In a list, a lone optimizer's learning rate would get other names than a save gives it.
    return stages, optimizers[0] if len(optimizers) == 1 else optimizers or None


def _parameters(network: Any, group: Group) -> LocalState:
    builder = StateBuilder(group.rank, job_ranks=job_ranks_of(group))
    return builder.state(*_split(network), for_load=True).select(lambda shard: not shard.buffer)


def _axis_names(network: Any) -> _AxisNames:
    """Only labels, so the shard records do not keep them."""
    return {
        name: tuple(axis_names)
        for part in runtime_of(network).collect(*_split(network), for_load=True).parts
        for name, tensor in zip(part.names, part.tensors, strict=True)
        if hasattr(tensor, "to_local") and (axis_names := getattr(tensor.layout, "alias_name", None))
    }


def _mindspore() -> Any:
    return import_module("mindformers_ckpt.runtimes.mindspore.runtime")
