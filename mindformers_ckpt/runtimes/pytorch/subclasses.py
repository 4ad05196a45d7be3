"""Tensor subclasses that consist of several tensors, such as quantized weights and low-bit optimizer state.

Each inner tensor is stored under a name of its own, and is sharded as far as its shape shows how.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.sharding import UNSHARDED, Flat, Placement, Sharding
from mindformers_ckpt.runtimes.marks import NO_MARKS, Marks
from mindformers_ckpt.runtimes.pytorch.tensors import CACHES, inner_tensors, is_plain, local_of, unwrapped
from mindformers_ckpt.runtimes.runtime import Located

_SMALLEST_QUANTIZED = 4096  # torchao leaves smaller shards as they are, and those that are not whole blocks
_LOCAL_SHAPE = "the local shape"


def weight_pieces(name: str, local: torch.Tensor, marks: Marks, *, is_trained: bool) -> Iterator[tuple[str, Any]]:
    """The inner tensors of a weight, named `<weight>.<attribute>`."""
    for attribute, inner in inner_tensors(local).items():
        inner, own = unwrapped(inner), _marks_by_dims(tuple(inner.shape), tuple(local.shape), marks)
        if inner_tensors(inner):
            yield from weight_pieces(f"{name}.{attribute}", inner, own, is_trained=is_trained)
        else:
            yield f"{name}.{attribute}", Located(inner, own, is_trained)


def drop_caches(weight: torch.Tensor) -> None:
    local = local_of(weight)
    for attribute in CACHES:
        if getattr(local, attribute, None) is not None:
            setattr(local, attribute, None)


class Recipe(NamedTuple):
    """How to put an optimizer's state together again from its inner tensors."""

    kind: str  # the class's module and name
    context: Any  # as `__tensor_flatten__` gives it
    blocks: dict[str, int | None]  # by attribute: the state's elements for each of its own, if it is cut into blocks
    order: bytes  # the sharding whose pieces the blocks run through, encoded


def state_pieces(local: Any, marks: Marks) -> tuple[Recipe | None, dict[str, Any]]:
    """The inner tensors of an optimizer's state by attribute, and their recipe.

    With no recipe, the one tensor has the state's plain values. That is so if some other rank's shard may be plain.
    """
    inner, kind = inner_tensors(local), type(local)
    blocks: dict[str, int | None] = dict.fromkeys(inner)
    if kind.__module__.startswith("torchao.optim"):
        blocks |= {key: local.numel() // one.numel() for key, one in inner.items() if _is_blockwise(key, one, local)}
    sizes, block = _piece_sizes(marks, local.shape), max(filter(None, blocks.values()), default=None)
    is_mixed = len(set(sizes)) > 1 and block and any(size % block or size < _SMALLEST_QUANTIZED for size in sizes)
    if is_mixed or (block and (marks.packing or marks.flat_range)):
        return None, {"": Located(local.dequantize(local.dtype), marks)}
    context = local.__tensor_flatten__()[1]
    if isinstance(context, list | tuple):
        context = [_LOCAL_SHAPE if isinstance(one, tuple) and one == local.shape else one for one in context]
    recipe = Recipe(f"{kind.__module__}.{kind.__qualname__}", context, blocks, msgspec.msgpack.encode(_order(marks)))
    pieces = {key: Located(one, _state_marks(one.shape, local.shape, blocks[key], marks)) for key, one in inner.items()}
    return recipe, pieces


class StateRoom:
    """Room for the inner tensors of one weight's state. If its blocks do not suit this layout, for all of each."""

    def __init__(self, recipe: Recipe, infos: dict[str, TensorInfo], weight: Any, marks: Marks, shape: Shape) -> None:
        """`shape` is that of the weight when it was saved."""
        self._recipe, self._kind, self._weight, self._marks = recipe, _subclass_named(recipe.kind), weight, marks
        self._local, self._shape, self._infos = local_of(weight), shape, infos
        self._order = msgspec.msgpack.decode(recipe.order, type=Sharding)
        block = max(filter(None, recipe.blocks.values()), default=None)
        sizes = _piece_sizes(marks, self._local.shape)
        self._has_whole_blocks = not block or all(size and size % block == 0 for size in sizes)
        self._is_direct = not block or (self._has_whole_blocks and self._order == _order(marks))
        if self._is_direct:
            self.pieces = self._local_pieces()
        else:
            self.pieces = {key: torch.zeros(one.shape, dtype=getattr(torch, one.dtype)) for key, one in infos.items()}

    def state(self) -> Any:
        """The state, once the pieces are filled."""
        if self._is_direct:
            return self._like_weight(self._assembled({key: one.tensor for key, one in self.pieces.items()}))
        values = self._own_values().to(self._local.device)
        if not self._has_whole_blocks:
            return self._like_weight(values)
        inner = {key: one.tensor for key, one in self._local_pieces().items()}
        for key in (key for key, one in inner.items() if self._is_table(key)):
            inner[key].copy_(self.pieces[key])
        return self._like_weight(self._assembled(inner).copy_(values))

    def _local_pieces(self) -> dict[str, Any]:
        pieces, local = {}, self._local
        for key, info in self._infos.items():
            block = self._recipe.blocks[key]
            shape = (local.numel() // block,) if block else info.shape if self._is_table(key) else tuple(local.shape)
            zeros = torch.zeros(shape, dtype=getattr(torch, info.dtype), device=local.device)
            pieces[key] = Located(zeros, _state_marks(shape, local.shape, block, self._marks))
        return pieces

    def _is_table(self, key: str) -> bool:
        """Whether an inner tensor is the same whatever part of the state a rank has."""
        return not self._recipe.blocks[key] and (key == "qmap" or self._infos[key].shape != self._shape)

    def _assembled(self, inner: dict[str, Any], shape: Any = None) -> Any:
        shape, context = torch.Size(self._local.shape if shape is None else shape), self._recipe.context
        if isinstance(context, list):
            context = [shape if one == _LOCAL_SHAPE else one for one in context]
        return self._kind.__tensor_unflatten__(inner, context, shape, torch.empty(shape, device="meta").stride())

    def _own_values(self) -> Any:
        """Dequantize each stored piece by its own blocks, and cut this rank's shard from the whole."""
        grid, whole = self._order.grid(self._shape), None
        for piece in range(self._order.piece_count):
            box, start, inner = grid.box(piece), grid.flat_start(piece), dict(self.pieces)
            for key, block in self._recipe.blocks.items():
                if block:
                    inner[key] = inner[key][start // block : (start + box.size) // block]
                elif not self._is_table(key):
                    inner[key] = inner[key][box.slices].contiguous()
            values = self._assembled(inner, box.shape).dequantize(self._local.dtype)
            whole = values.new_zeros(self._shape) if whole is None else whole
            whole[box.slices] = values
        assert whole is not None
        if (placement := self._marks.placement) is None:
            return whole
        own = placement.sharding.grid(self._shape).box(placement.piece_of(torch.distributed.get_rank()))
        return whole[own.slices].clone().reshape(self._local.shape)

    def _like_weight(self, local: torch.Tensor) -> Any:
        weight = self._weight
        if not hasattr(weight, "_spec"):
            return local
        mesh, placements = weight.device_mesh, weight.placements
        return type(weight).from_local(local, mesh, placements, shape=weight.shape, stride=weight.stride())


def _is_blockwise(key: str, inner: Any, local: torch.Tensor) -> bool:
    """torchao's scales and packed codes run over the flattened shard."""
    return bool(key != "qmap" and inner.ndim == 1 and inner.shape != local.shape)


def _piece_sizes(marks: Marks, local_shape: Any) -> Shape:
    if marks.placement is None or marks.global_shape is None:
        return (prod(local_shape),)
    sharding = marks.placement.sharding
    grid = sharding.grid(marks.global_shape)
    return tuple(np.diff([grid.flat_start(piece) for piece in range(sharding.piece_count + 1)]).tolist())


def _order(marks: Marks) -> Sharding:
    """Pieces that are cut from the rows alone follow one another as the whole tensor's elements do."""
    sharding = marks.placement.sharding if marks.placement else UNSHARDED
    return sharding.without_replicas() if prod(sharding.fragments(len(sharding.axes))[1:]) > 1 else UNSHARDED


def _state_marks(shape: Any, local_shape: Any, block: int | None, marks: Marks) -> Marks:
    if not block:
        return marks if tuple(shape) == tuple(local_shape) else NO_MARKS
    if marks.placement is None or marks.global_shape is None:
        return NO_MARKS
    own = marks.placement.sharding
    sharding = Sharding(own.mesh_shape, (tuple(own.cutting_axes),), flat=Flat(shares=_piece_sizes(marks, local_shape)))
    return Marks((prod(marks.global_shape) // block,), Placement(sharding, marks.placement.ranks))


def _marks_by_dims(shape: Shape, local_shape: Shape, marks: Marks) -> Marks:
    """Scales for rows or for blocks are cut as their weight is. A single one along a dim is a rank's own."""
    if shape == local_shape:
        return marks
    is_by_rows = shape == local_shape[:1]
    if marks.placement is None or marks.global_shape is None or not (len(shape) == len(local_shape) or is_by_rows):
        return NO_MARKS
    sharding = marks.placement.sharding
    if marks.packing or sharding.flat or marks.flat_range:
        return NO_MARKS
    axes, whole = [], []
    for dim, length in enumerate(shape):
        is_cut = dim < len(sharding.axes) and (length != 1 or local_shape[dim] == 1)
        axes.append(sharding.axes[dim] if is_cut else ())
        is_same = length == local_shape[dim]
        whole.append(marks.global_shape[dim] if is_same else length * prod(sharding.mesh_shape[a] for a in axes[-1]))
    while axes and not axes[-1]:
        axes.pop()
    chunked = tuple(axis for axis in sharding.chunked if any(axis in entry for entry in axes))
    return Marks(tuple(whole), Placement(Sharding(sharding.mesh_shape, tuple(axes), chunked), marks.placement.ranks))


def _subclass_named(name: str) -> Any:
    """Only a class that the program has imported itself."""
    kinds: list[Any] = [torch.Tensor]
    for kind in kinds:
        if f"{kind.__module__}.{kind.__qualname__}" == name and hasattr(kind, "__tensor_unflatten__"):
            return kind
        kinds += kind.__subclasses__()
    raise MismatchError(f"the optimizer's state is stored as a {name}; import that class first")


def is_composite(local: torch.Tensor) -> bool:
    return not is_plain(local.__class__) and bool(inner_tensors(local))
