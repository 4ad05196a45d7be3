"""Telling the library what a tensor's type does not say."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, Literal, NamedTuple, TypeVar

from mindformers_ckpt.arguments import whole_number
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.sharding import Flat, Placement, Sharding, TensorMap, place
from mindformers_ckpt.model_types import Tensor

_Tensor = TypeVar("_Tensor", bound=Tensor)
ATTRIBUTE = "_mindformers_ckpt_marks"


class Marks(NamedTuple):
    global_shape: Shape | None = None
    placement: Placement | None = None
    packing: Packing | None = None
    is_padded: bool = False
    is_inherited: bool = False  # from the weight that the tensor is a copy of
    flat_range: tuple[int, int] | None = None  # within the piece that `placement` gives, if there is one


NO_MARKS = Marks()


def mark_sharded(
    param: _Tensor,
    global_shape: Sequence[int],
    mesh_shape: Sequence[int] | None = None,
    tensor_map: TensorMap | None = None,
    rank_list: Sequence[int] | None = None,
    *,
    flat_range: Sequence[int] | None = None,
    uneven: Literal["balanced", "chunk"] = "balanced",
) -> _Tensor:
    """Declare that a plain parameter is this rank's shard of a global tensor, and return it.

    Its optimizer state is then sharded in the same way. Mesh axes that cut nothing hold replicas, a shard may be empty,
    and the tensors of one stage may use different meshes. Mark a weight again if you resize it, and mark the entries if
    a `state_dict` hook replaces it. Do not turn a marked weight into a DTensor: use `DTensor.from_local` instead.

    Args:
        param: A framework's parameter or tensor. A DTensor needs no mark.
        global_shape: The shape of the whole tensor.
        mesh_shape: The size of each axis of the device mesh.
        tensor_map: For each dim of the tensor: -1 for no cut, a mesh axis counted from the right, or a tuple of axes
            with the outermost cut first.
        rank_list: The mesh's ranks in the whole job, row-major. By default they are the first of the group that saves.
        flat_range: The start and the stop of the row-major elements that `param`, which then has one dim, holds. It may
            be empty. It counts within the whole tensor, or within this rank's shard if a mesh is given too. The ranks'
            ranges must cover the tensor, once or several times over.
        uneven: How a dim that does not divide is cut. 10 rows on 4 ranks are 3, 3, 2, 2 if "balanced", as in
            `numpy.array_split`, and 3, 3, 3, 1 with "chunk", as in `torch.chunk`.

    Raises:
        LayoutError: The mesh, the map, the ranks and the range do not go together.

    Example:
        >>> import mindspore as ms
        >>> half = ms.Parameter(ms.ops.zeros((4, 6)), name="head.weight")
        >>> half = mark_sharded(half, global_shape=(8, 6), mesh_shape=(2,), tensor_map=(0, -1))
        >>> tail = mark_sharded(ms.ops.zeros(14), global_shape=(8, 8), flat_range=(50, 64))
    """
    if uneven not in ("balanced", "chunk"):
        raise InvalidArgumentError(f"uneven must be 'balanced' or 'chunk', not {uneven!r}")
    shape, placement = _lengths("global_shape", global_shape), None
    if mesh_shape is not None and tensor_map is not None:
        placement = _placed(shape, mesh_shape, tensor_map, rank_list, range(len(mesh_shape) * (uneven == "chunk")))
    elif flat_range is None or not (mesh_shape is tensor_map is rank_list is None):
        raise InvalidArgumentError("give mesh_shape and tensor_map together, or flat_range, or all three")
    own_range = None if flat_range is None else _lengths("flat_range", flat_range)
    if own_range is not None and not (len(own_range) == 2 and own_range[0] <= own_range[1] <= prod(shape)):
        raise LayoutError(f"flat_range must be a start and a stop among {prod(shape)} elements, not {flat_range!r}")
    return _update(param, global_shape=shape, placement=placement, flat_range=own_range)


def mark_fused(
    param: _Tensor, parts: Sequence[int], tp_size: int, *, heads: Sequence[int] | None = None, dim: int = 0
) -> _Tensor:
    """Say that each TP rank holds its share of every part, as in `[q_r | k_r | v_r]`, and return the parameter.

    Args:
        param: A framework's parameter or DTensor.
        parts: The parts' global lengths along `dim`.
        tp_size: The number of ranks that share the parts.
        heads: Each part's number of heads. Give it if a part can have fewer than `tp_size`, so that ranks repeat them.
        dim: The dim along which the parts lie.

    Raises:
        InvalidArgumentError: The parts cannot be shared among that many ranks.

    Example:
        >>> import mindspore as ms
        >>> qkv = mark_fused(ms.Parameter(ms.ops.zeros((16, 8))), parts=(8, 4, 4), tp_size=1)
    """
    groups, lengths = whole_number("tp_size", tp_size, least=1), _lengths("parts", parts)
    counts = (groups,) * len(lengths) if heads is None else _lengths("heads", heads)
    return _update(param, packing=_packing(dim, lengths, counts, groups), is_padded=False)


def mark_padded(param: _Tensor, size: int, *, dim: int = 0) -> _Tensor:
    """Declare that a global tensor ends in padding, as a vocabulary that is padded for TP does, and return it.

    Args:
        param: A framework's parameter or DTensor.
        size: The number of rows before the padding. A load on another layout fills the others with zeros.
        dim: The dim that is padded.

    Raises:
        InvalidArgumentError: `size` is not a positive whole number.

    Example:
        >>> import mindspore as ms
        >>> embedding = mark_padded(ms.Parameter(ms.ops.zeros((104, 8))), size=101)
    """
    return _update(param, packing=_packing(dim, (whole_number("size", size, least=1),), (1,), 1), is_padded=True)


class HyperParallelLayouts:
    """Reads hyper-parallel's DTensors by duck typing, and works each layout out once."""

    def __init__(self) -> None:
        # Layouts are shared between parameters. Holding each keeps its id from being reused.
        self._placements: dict[tuple[int, int], tuple[Any, Placement]] = {}

    def marks_of(self, name: str, tensor: Any) -> Marks:
        shape, layout = tuple(tensor.shape), getattr(tensor, "layout", None)
        if not hasattr(layout, "tensor_map"):
            raise LayoutError(f"the DTensor {name!r} has no layout", tensor=name)
        placements = getattr(tensor, "placements", None) or ()
        for placement in placements:
            if not (placement.is_shard() or placement.is_replicate() or _is_ragged(placement)):
                raise unusable_placement(name, placement)
        if (key := (id(layout), len(shape))) not in self._placements:
            self._placements[key] = layout, self._placement(name, shape, layout, placements)
        return with_placement(name, getattr(tensor, ATTRIBUTE, NO_MARKS), shape, self._placements[key][1])

    def _placement(self, name: str, shape: Shape, layout: Any, placements: Sequence[Any]) -> Placement:
        chunked = getattr(layout, "uneven_shard_mesh_dims", ())
        try:
            if any(map(_is_ragged, placements)):
                return _ragged(layout, placements)
            return _placed(shape, layout.mesh_shape, layout.tensor_map, layout.rank_list, chunked)
        except LayoutError as error:
            raise LayoutError(f"the DTensor {name!r}: {error}", tensor=name) from None


def with_placement(name: str, own: Marks, shape: Shape, placement: Placement) -> Marks:
    """The marks of a DTensor, which keeps those that say how it is fused or padded."""
    if own.global_shape not in (None, shape):
        raise LayoutError(
            f"{name!r} is a DTensor of shape {shape}, but mark_sharded makes it a shard of {own.global_shape}. "
            "In place of that mark, make it a DTensor with DTensor.from_local before you shard it further.",
            tensor=name,
        )
    return Marks(shape, placement, own.packing, own.is_padded)


def _is_ragged(placement: Any) -> bool:
    return hasattr(placement, "local_units")


def _ragged(layout: Any, placements: Sequence[Any]) -> Placement:
    """A `RaggedShard` gives each rank a row-major interval, in proportion to its units."""
    axes = [axis for axis, placement in enumerate(placements) if _is_ragged(placement) or placement.is_shard()]
    mesh = place(layout.mesh_shape, (), layout.rank_list)
    try:
        (axis,) = axes
        flat = Flat(shares=tuple(map(int, placements[axis].local_units)))
        return Placement(Sharding(mesh.sharding.mesh_shape, ((axis,),), flat=flat), mesh.ranks)
    except ValueError:
        raise LayoutError("a RaggedShard needs one unit count for each rank, and Replicate on all other axes") from None


def unusable_placement(name: str, placement: object) -> LayoutError:
    return LayoutError(f"{name!r} has the placement {placement!r}; redistribute it to Shard or Replicate", tensor=name)


def _placed(
    shape: Shape, mesh_shape: Sequence[int], tensor_map: TensorMap, ranks: Sequence[int] | None, chunked: Iterable[int]
) -> Placement:
    placement = place(mesh_shape, tensor_map, ranks, chunked)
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


def _update(param: _Tensor, **changes: Any) -> _Tensor:
    if not (hasattr(param, "requires_grad") or hasattr(param, "asnumpy") or hasattr(param, "to_local")):
        raise InvalidArgumentError(
            f"only a framework's parameter or tensor can be marked, not a {type(param).__name__}"
        )
    vars(param)[ATTRIBUTE] = vars(param).get(ATTRIBUTE, NO_MARKS)._replace(**changes, is_inherited=False)
    if not hasattr(param, "to_local"):
        vars(param)["__deepcopy__"] = _CopyWithMarks(param)
    from mindformers_ckpt.runtimes.runtime import runtime_of  # that module imports this one

    runtime_of(param).keep_marks(param)
    return param


class _CopyWithMarks:
    """The frameworks' own `__deepcopy__` drops a parameter's attributes, and a moving average begins as such a copy."""

    def __init__(self, param: Any) -> None:
        self._param = param  # not weakly, since PyTorch cannot swap a tensor that has a weak reference

    def __call__(self, memo: dict[int, Any]) -> Any:
        copy = type(self._param).__deepcopy__(self._param, memo)
        vars(copy)[ATTRIBUTE] = vars(self._param)[ATTRIBUTE]._replace(is_inherited=True)
        vars(copy)["__deepcopy__"] = _CopyWithMarks(copy)
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a parameter that is pickled must not refer to itself
