"""From the placements of a `torch.distributed.tensor` DTensor to a sharding."""

from itertools import accumulate
from operator import mul
from typing import Any

from mindformers_ckpt.errors import LayoutError
from mindformers_ckpt.layout.sharding import Placement, place
from mindformers_ckpt.runtimes.marks import ATTRIBUTE, NO_MARKS, Marks, unusable_placement


class DTensorLayouts:
    """Works each layout out once. The tensors keep their meshes alive for as long as this is used."""

    def __init__(self) -> None:
        self._placements: dict[tuple[Any, ...], Placement] = {}

    def marks_of(self, name: str, tensor: Any) -> Marks:
        spec, shape, own = tensor._spec, tuple(tensor.shape), getattr(tensor, ATTRIBUTE, NO_MARKS)
        key = id(spec.mesh), spec.placements, _shard_order(spec), len(shape)
        if (placement := self._placements.get(key)) is None:
            placement = self._placements[key] = _placement(name, spec, len(shape))
        return Marks(shape, placement, own.packing, own.is_padded)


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
