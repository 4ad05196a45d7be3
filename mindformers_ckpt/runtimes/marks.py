"""Telling the library what a tensor's type does not say."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import mindspore as ms

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.sharding import Placement, TensorMap, place

_T = TypeVar("_T")
ATTRIBUTE = "_mindformers_ckpt_marks"
NOTES = "_mindformers_ckpt_notes"


class Marks(NamedTuple):
    global_shape: Shape | None = None
    placement: Placement | None = None
    packing: Packing | None = None
    is_padded: bool = False


NO_MARKS = Marks()


def mark_sharded(
    param: _T,
    global_shape: Sequence[int],
    mesh_shape: Sequence[int],
    tensor_map: TensorMap,
    rank_list: Sequence[int] | None = None,
) -> _T:
    """Say that a plain Parameter is this rank's shard of a global tensor. Its optimizer state follows.

    `tensor_map` has one entry per dim: -1, a mesh axis counted from the right, or a tuple of axes,
    outermost cut first. `rank_list` is row-major over the mesh, and defaults to 0, 1, 2...
    """
    shape = _lengths("global_shape", global_shape)
    return _update(param, global_shape=shape, placement=checked_placement(shape, mesh_shape, tensor_map, rank_list))


def mark_fused(
    param: _T, parts: Sequence[int], tp_size: int, *, heads: Sequence[int] | None = None, dim: int = 0
) -> _T:
    """Say that each TP rank holds its share of every part, as in `[q_r | k_r | v_r]`.

    `parts` are the parts' global lengths along `dim`. Give `heads` if a part, such as K, can have
    fewer heads than there are ranks, which then repeat them.
    """
    groups, lengths = whole_number("tp_size", tp_size, least=1), _lengths("parts", parts)
    counts = (groups,) * len(lengths) if heads is None else _lengths("heads", heads)
    return _update(param, packing=_packing(dim, lengths, counts, groups), is_padded=False)


def mark_padded(param: _T, size: int, *, dim: int = 0) -> _T:
    """Say that only the first `size` rows of the global tensor count, as in a vocabulary padded for TP."""
    return _update(param, packing=_packing(dim, (whole_number("size", size, least=1),), (1,), 1), is_padded=True)


def checked_placement(
    shape: Shape, mesh_shape: Sequence[int], tensor_map: TensorMap, rank_list: Sequence[int] | None
) -> Placement:
    placement = place(mesh_shape, tensor_map, rank_list)
    if len(tensor_map) != len(shape):
        raise LayoutError(f"tensor_map {tensor_map} needs one entry for each dim of shape {shape}")
    return placement


def _lengths(name: str, values: Sequence[int]) -> Shape:
    if not isinstance(values, Sequence):
        raise InvalidArgumentError(f"{name} must be a tuple of whole numbers, not {values!r}")
    return tuple(whole_number(f"each entry of {name}", value) for value in values)


def _packing(dim: int, parts: Shape, heads: Shape, groups: int) -> Packing:
    try:
        return Packing(whole_number("dim", dim), parts, heads, groups)
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from None


def _update(param: _T, **changes: Any) -> _T:
    if not isinstance(param, ms.Tensor) and not hasattr(param, "to_local"):
        raise InvalidArgumentError(f"only a MindSpore Parameter or Tensor can be marked, not a {type(param).__name__}")
    vars(param)[ATTRIBUTE] = vars(param).get(ATTRIBUTE, NO_MARKS)._replace(**changes)
    return param
