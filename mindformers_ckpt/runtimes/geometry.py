"""Working out from a tensor's marks where it lies in its global tensor."""

from math import prod
from typing import NamedTuple

from mindformers_ckpt.engine.group import within_group
from mindformers_ckpt.errors import LayoutError
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.dtypes import DTYPES
from mindformers_ckpt.layout.sharding import MAX_DIMS, UNSHARDED, Placement, Sharding
from mindformers_ckpt.runtimes.marks import Marks


class Geometry(NamedTuple):
    """The fields of a `Shard` that say where it lies."""

    dtype: str
    global_shape: Shape
    box: Box
    placement: Placement | None = None
    flat_order: Sharding | None = None


def in_group(name: str, marks: Marks, job_ranks: tuple[int, ...] | None) -> Marks:
    """Marks name the job's ranks, and the engine those of the group that saves."""
    if job_ranks is None or marks.placement is None:
        return marks
    try:
        return marks._replace(placement=within_group(marks.placement, job_ranks))
    except LayoutError as error:
        raise LayoutError(f"{name!r}: {error}", tensor=name) from None


def geometry_of(local_shape: Shape, dtype: str, marks: Marks, rank: int) -> Geometry:
    """Check a tensor against its marks, and say which part of the global tensor this rank has."""
    if dtype not in DTYPES:
        advice = "; keep it as pairs of real numbers, as view_as_real gives them" * dtype.startswith("complex")
        raise LayoutError(f"safetensors cannot hold its dtype, {dtype}{advice}")
    shape = local_shape if marks.global_shape is None else marks.global_shape
    if len(shape) > MAX_DIMS:
        raise LayoutError(f"it has more than {MAX_DIMS} dims")
    if marks.flat_range:
        geometry = _in_flat_range(Geometry(dtype, shape, Box.whole(local_shape)), marks, rank)
    elif marks.placement:
        geometry = _on_mesh(Geometry(dtype, shape, Box.whole(local_shape)), marks.placement, rank)
    else:
        geometry = Geometry(dtype, shape, Box.whole(local_shape))
    packing = marks.packing
    if packing and not (packing.fits(shape) and (marks.is_padded or packing.packed_length == shape[packing.dim])):
        raise LayoutError(f"its mark needs {packing.packed_length} rows on dim {packing.dim}, but its shape is {shape}")
    return geometry


def _on_mesh(own: Geometry, placement: Placement, rank: int) -> Geometry:
    sharding, local_shape = placement.sharding, own.box.shape
    if not sharding.fits(own.global_shape):
        raise LayoutError(f"its layout cannot cut the shape {own.global_shape}")
    box = sharding.grid(own.global_shape).box(placement.piece_of(rank))
    # PyTorch gives some empty shards another shape than their box has.
    if box.shape != local_shape and (box.size or 0 not in local_shape):
        rule = "be cut as torch.chunk does" if sharding.chunked else "give its first ranks one more"
        raise LayoutError(
            f"its shard on rank {rank} has shape {local_shape}, but its layout gives that rank {box.shape} "
            f"of {own.global_shape}. A dim that does not divide must {rule} (see `uneven` of mark_sharded)."
        )
    return own._replace(box=box, placement=placement, flat_order=sharding.flat.order if sharding.flat else None)


def _in_flat_range(own: Geometry, marks: Marks, rank: int) -> Geometry:
    assert marks.flat_range is not None
    start, stop = marks.flat_range
    order, piece = UNSHARDED, 0
    if marks.placement and marks.placement.sharding.piece_count > 1:
        order, piece = marks.placement.sharding.without_replicas(), marks.placement.piece_of(rank)
    grid = order.grid(own.global_shape)
    if stop > prod(outer := grid.box(piece).shape):
        raise LayoutError(f"its flat_range {marks.flat_range} goes beyond this rank's shard, whose shape is {outer}")
    if own.box.shape != (stop - start,):
        raise LayoutError(f"its flat_range needs the shape {(stop - start,)}, but it has {own.box.shape}")
    return own._replace(box=Box((grid.flat_start(piece) + start,), own.box.shape), flat_order=order)
