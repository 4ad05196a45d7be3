"""From the placements of a `torch.distributed.tensor` DTensor to a sharding."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING, Any

import torch

from mindformers_ckpt.errors import LayoutError
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.sharding import Placement, Sharding, place

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor
from mindformers_ckpt.runtimes.columns import column
from mindformers_ckpt.runtimes.marks import ATTRIBUTE, NO_MARKS, Marks, unusable_placement, with_placement


class DTensorLayouts:
    """Works each layout out once. The tensors keep their meshes alive for as long as this is used."""

    def __init__(self) -> None:
        self._placements: dict[tuple[Any, ...], Placement] = {}
        self._marks: dict[tuple[Any, ...], Marks] = {}

    def marks_of(self, name: str, tensor: "DTensor") -> Marks:
        spec, shape, own = tensor._spec, tuple(tensor.shape), getattr(tensor, ATTRIBUTE, NO_MARKS)
        key = id(spec.mesh), spec.placements, _shard_order(spec), len(shape)
        if (placement := self._placements.get(key)) is None:
            placement = self._placements[key] = _placement(name, spec, len(shape))
        if (marks := self._marks.get((placement, shape, own))) is None:
            marks = self._marks[placement, shape, own] = _interned(with_placement(name, own, shape, placement))
        return marks

    def marks_of_all(self, names: Sequence[str], tensors: Sequence["DTensor"], own: Sequence[Marks]) -> list[Marks]:
        """`own` are the marks that the user has given each. Tensors share their specs, so few need a look."""
        keys = list(zip(map(id, column(tensors, "_spec")), column(tensors, "shape"), map(id, own), strict=True))
        positions: dict[object, int] = {}
        firsts = list(map(positions.setdefault, keys, range(len(keys))))
        marks = {first: self.marks_of(names[first], tensors[first]) for first in positions.values()}
        return list(map(marks.__getitem__, firsts))


@lru_cache(maxsize=4096)
def _interned(marks: Marks) -> Marks:
    """The same object at every save, so that comparing two saves' marks does not go through a mesh's ranks."""
    return marks


def zeros_like(tensor: Any, dtype: Any) -> Any:
    """`torch.zeros_like`, which on a DTensor spends most of its time working out that the layout stays the same."""
    kind: Any = type(tensor)
    if _is_dtensor(kind) and type(local := tensor._local_tensor) is torch.Tensor:
        spec = tensor._spec
        if dtype is local.dtype is spec.tensor_meta.dtype and local.is_contiguous():
            # Its `__init__` only tells the compiler about it, and takes longer than all the rest.
            return kind.__new__(kind, torch.zeros_like(local), spec, requires_grad=False)
    return torch.zeros_like(tensor, dtype=dtype)


@lru_cache(maxsize=64)
def _is_dtensor(kind: Any) -> bool:
    return bool(kind.__name__ == "DTensor" and kind.__module__.startswith("torch.distributed."))


def zeros_on_mesh(weights: Sequence["DTensor"], info: TensorInfo, sharding: Sharding) -> Any:
    """A DTensor on the mesh of one of the weights that is cut along the same dims as a stored one, or None."""
    weights = [weight for weight in weights if hasattr(weight, "_spec")]
    if not weights:
        return None
    from torch.distributed import tensor as dtensor  # which a job with DTensors has imported

    meshes = [weight.device_mesh for weight in weights]
    mesh = next((one for one in meshes if one.ndim == len(sharding.mesh_shape)), meshes[0])
    placements: list[Any] = [dtensor.Replicate()] * mesh.ndim
    for dim, axes in enumerate(() if sharding.flat else sharding.axes):
        for axis in axes:
            placements[axis - len(sharding.mesh_shape) if mesh.ndim >= len(sharding.mesh_shape) else -1] = (
                dtensor.Shard(dim)
            )
    return dtensor.zeros(info.shape, dtype=getattr(torch, info.dtype), device_mesh=mesh, placements=placements)


def _shard_order(spec: Any) -> Any:
    """Before PyTorch 2.10 there is none, and the mesh's own order holds."""
    return getattr(spec, "shard_order", None) or ()


def _placement(name: str, spec: Any, ndim: int) -> Placement:
    ranks = spec.mesh.mesh
    mesh_shape = tuple(ranks.shape)
    cuts: list[list[int]] = [[] for _ in range(ndim)]  # for each dim, the mesh axes that cut it, outermost first
    is_strided = False
    for axis, placement in reversed(list(enumerate(spec.placements))):
        if placement.is_replicate():
            continue
        # Subclasses are left out, since they may lay their elements out in any way.
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise unusable_placement(name, placement)
        # A strided shard is cut inside the pieces that later axes make, as FSDP's is inside TP's.
        outer_pieces, later = getattr(placement, "split_factor", 1), cuts[placement.dim]
        piece_counts = list(accumulate((mesh_shape[other] for other in later), mul, initial=1))
        if outer_pieces not in piece_counts:
            message = f"{name!r} has the placements {spec.placements}, so that a rank's shard is not one block"
            raise LayoutError(f"{message}; redistribute it to Shard or Replicate", tensor=name)
        later.insert(piece_counts.index(outer_pieces), axis)
        is_strided |= outer_pieces > 1
    for dim, axes in () if is_strided else _shard_order(spec):
        cuts[dim] = list(axes)
    tensor_map = [tuple(len(mesh_shape) - 1 - axis for axis in axes) or -1 for axes in cuts]
    return place(mesh_shape, tensor_map, ranks.flatten().tolist(), chunked=range(len(mesh_shape)))
