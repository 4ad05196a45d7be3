"""From a device mesh to boxes."""

import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from msgspec import Struct

from mindformers_ckpt.errors import LayoutError
from mindformers_ckpt.layout.box import Grid, Shape
from mindformers_ckpt.layout.dtypes import Array

MAX_DIMS = 16
MAX_RANKS = 1 << 20

TensorMap = Sequence[int | Sequence[int]]


class Sharding(Struct, frozen=True, array_like=True, cache_hash=True, omit_defaults=True):
    """How a mesh cuts a tensor, whichever ranks are on the mesh.

    `axes` lists for each leading tensor dim the mesh axes that cut it, counted from the left,
    outermost cut first. Mesh axes that cut nothing hold replicas.

    Where a length does not divide, an axis gives its first parts one more each. An axis in `chunked` follows PyTorch
    instead: it gives each part the rounded-up share until nothing is left.

    With `flat`, the mesh cuts the flattened tensor, which has one dim.
    """

    mesh_shape: Shape
    axes: tuple[Shape, ...]
    chunked: Shape = ()
    flat: "Flat | None" = None

    def __post_init__(self) -> None:
        used = self.cutting_axes
        if len(self.mesh_shape) > MAX_DIMS or min(self.mesh_shape, default=1) < 1 or prod(self.mesh_shape) > MAX_RANKS:
            raise ValueError(f"mesh shape {self.mesh_shape} is empty or too large")
        if len(set(used)) < len(used) or not all(0 <= axis < len(self.mesh_shape) for axis in used):
            raise ValueError(f"each axis of mesh {self.mesh_shape} may cut at most once, and no other")
        if not set(self.chunked) <= set(used):
            raise ValueError("only an axis that cuts can be chunked")
        if self.flat and (len(self.axes) != 1 or len(self.flat.shares) not in (0, self.piece_count)):
            raise ValueError("a flat tensor has one dim, and one share for each piece")

    @property
    def cutting_axes(self) -> list[int]:
        return [axis for entry in self.axes for axis in entry]

    @property
    def piece_count(self) -> int:
        return prod(self.mesh_shape[axis] for axis in self.cutting_axes)

    def fragments(self, ndim: int) -> Shape:
        cut = tuple(prod(self.mesh_shape[axis] for axis in entry) for entry in self.axes)
        return cut + (1,) * (ndim - len(cut))

    def fits(self, shape: Shape) -> bool:
        return self.flat.fits(shape) if self.flat else len(self.axes) <= len(shape)

    def without_replicas(self) -> "Sharding":
        """The same cuts by a mesh that has one rank for each piece, in the pieces' order."""
        cutting = self.cutting_axes
        axes = tuple(tuple(map(cutting.index, entry)) for entry in self.axes)
        chunked = tuple(sorted(map(cutting.index, self.chunked)))
        return Sharding(tuple(self.mesh_shape[axis] for axis in cutting), axes, chunked, self.flat)

    def grid(self, shape: Shape) -> Grid:
        return _grid(self, shape)

    def arrange(self, meshes: Sequence[Sequence[int]]) -> Array:
        """Rank lists as an array indexed [mesh, piece, replica]."""
        cutting = self.cutting_axes
        order = cutting + [axis for axis in range(len(self.mesh_shape)) if axis not in cutting]
        ranks = np.array(meshes, np.int32).reshape(len(meshes), *self.mesh_shape)
        return ranks.transpose(0, *(axis + 1 for axis in order)).reshape(len(meshes), self.piece_count, -1)

    def tensor_map(self, ndim: int) -> tuple[int | Shape, ...]:
        """In hyper-parallel's notation, which counts mesh axes from the right."""
        entries = [tuple(len(self.mesh_shape) - 1 - axis for axis in entry) or (-1,) for entry in self.axes]
        entries += [(-1,)] * (ndim - len(entries))
        return tuple(entry if len(entry) > 1 else entry[0] for entry in entries)


UNSHARDED = Sharding((), ())


class Flat(Struct, frozen=True, array_like=True, cache_hash=True):
    """How a tensor is flattened before a mesh cuts it: the pieces of `order` follow one another, each row-major.

    The ranks' lengths are in proportion to `shares`. Without those, the mesh's own rule decides.
    """

    order: Sharding = UNSHARDED
    shares: Shape = ()

    def __post_init__(self) -> None:
        if self.order.flat or min(self.shares, default=0) < 0:
            raise ValueError("a tensor is flattened once, and no share is negative")

    def fits(self, shape: Shape) -> bool:
        size, total = prod(shape), sum(self.shares)
        is_shared_out = not self.shares or not size or (total and all(size * one % total == 0 for one in self.shares))
        return self.order.fits(shape) and bool(is_shared_out)


class Placement(Struct, frozen=True, array_like=True, cache_hash=True):
    """A sharding on particular ranks, listed row-major over the mesh."""

    sharding: Sharding
    ranks: Shape

    def piece_of(self, rank: int) -> int:
        if rank not in self.ranks:
            raise LayoutError(f"rank {rank} holds it but is not in its rank_list")
        return int(np.argwhere(self.sharding.arrange([self.ranks])[0] == rank)[0, 0])


def read_sharding(mesh_shape: Sequence[int], tensor_map: TensorMap, chunked: Iterable[int] = ()) -> Sharding:
    """From hyper-parallel's notation. The `chunked` axes are counted from the left."""
    try:
        mesh = _integers(mesh_shape)
        axes = [
            tuple(len(mesh) - 1 - axis for axis in _integers(np.atleast_1d(entry)) if axis != -1)
            for entry in tensor_map
        ]
        while axes and not axes[-1]:
            axes.pop()
        return Sharding(mesh, tuple(axes), tuple(sorted(set().union(*axes).intersection(chunked))))
    except (TypeError, ValueError) as error:
        raise LayoutError(f"tensor_map {tensor_map!r} on mesh {mesh_shape!r} is not valid: {error}") from None


def place(
    mesh_shape: Sequence[int],
    tensor_map: TensorMap,
    rank_list: Sequence[int] | None = None,
    chunked: Iterable[int] = (),
) -> Placement:
    """Ranks default to 0, 1, 2..."""
    sharding = read_sharding(mesh_shape, tensor_map, chunked)
    size = prod(sharding.mesh_shape)
    with suppress(TypeError):
        ranks = _integers(range(size) if rank_list is None else rank_list)
        if len(ranks) == len(set(ranks)) == size and min(ranks) >= 0:
            return Placement(sharding, ranks)
    raise LayoutError(f"rank_list must name {size} different ranks, one for each place of mesh {sharding.mesh_shape}")


def _integers(values: Any) -> Shape:
    return tuple(map(operator.index, values))


def _split(length: int, ways: int, is_chunked: bool) -> list[int]:
    if is_chunked:
        share = -(-length // ways)
        return [max(0, min(share, length - part * share)) for part in range(ways)]
    return [length // ways + (part < length % ways) for part in range(ways)]


@lru_cache(maxsize=1024)
def _grid(sharding: Sharding, shape: Shape) -> Grid:
    flattens = None
    if flat := sharding.flat:
        flattens, shape = flat.order.grid(shape), (prod(shape),)
        if flat.shares:
            total = sum(flat.shares) or 1
            return Grid((tuple(shape[0] * edge // total for edge in accumulate(flat.shares, initial=0)),), flattens)
    edges = []
    for dim, length in enumerate(shape):
        lengths = [length]
        for axis in sharding.axes[dim] if dim < len(sharding.axes) else ():
            ways, is_chunked = sharding.mesh_shape[axis], axis in sharding.chunked
            lengths = [part for length in lengths for part in _split(length, ways, is_chunked)]
        edges.append((0, *accumulate(lengths)))
    return Grid(tuple(edges), flattens)
