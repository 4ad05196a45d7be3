"""Sharding a tensor like the weight that it was made from: optimizer state, a moving average, or a factored moment.

A factored moment, as in AdaFactor, is a mean over one dim of its weight. Where that dim is cut, each rank has the mean
of its own piece. A step then keeps the dim, with one entry for each piece, and a load on another layout averages the
entries that its own piece overlaps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from mindformers_ckpt.engine.state import StoredState, Transfer
from mindformers_ckpt.layout.box import Shape, with_dim
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.sharding import Placement, Sharding
from mindformers_ckpt.runtimes.marks import NO_MARKS, Marks
from mindformers_ckpt.runtimes.runtime import Traits


class Described(NamedTuple):
    """What the engine gets for a tensor. If that is a stand-in, `finish` fills the tensor from it after a load."""

    traits: Traits
    tensor: Any
    finish: Callable[[], None] | None = None


def inherited(marks: Marks, weight: Marks) -> Marks:
    """A tensor of a weight's shape is sharded, fused and padded like that weight, unless it says otherwise."""
    if marks.global_shape is None and weight.global_shape is not None:
        marks = weight._replace(packing=marks.packing, is_padded=marks.is_padded, is_inherited=True)
    if marks.packing is None and weight.packing:
        marks = marks._replace(packing=weight.packing, is_padded=True, is_inherited=True)
    return marks


def as_stored(traits: Traits, stored: StoredState) -> Traits:
    """Format 1 did not know that a copy of a weight is a shard, and stored each rank's as a whole tensor."""
    name, shape, dtype, marks, trainable = traits
    info = stored.tensors.get(name) if marks.is_inherited and stored.has_layout else None
    is_plain = info and info.shape == shape and not info.packing
    if is_plain and (marks.packing or marks.global_shape != shape):
        return name, shape, dtype, NO_MARKS, trainable
    return traits


class FactoredMoment:
    """One rank's mean over `dim` of its shard of a weight. `weight` is that one's traits."""

    def __init__(self, own: Described, weight: Traits, dim: int, rank: int, transfer: Transfer) -> None:
        self._own, self._rank, self._transfer = own, rank, transfer
        self._local_shape, self._marks = tuple(weight[1]), weight[3]
        self._shape = self._marks.global_shape or self._local_shape
        self._dim = dim + len(self._shape)
        self._placement = self._marks.placement

    def to_save(self) -> Described:
        if not self._is_factored() or self._pieces(_sharding(self._placement)) == 1:
            return self.as_one_mean()
        return self._stand_in(np.expand_dims(self._values(), self._dim).copy(), self._placement)

    def to_load(self, stored: StoredState) -> Described:
        name = self._own.traits[0]
        info = stored.tensors.get(name)
        if not (self._is_factored() and info and len(info.shape) == len(self._shape) and info.shape[self._dim]):
            return self.as_one_mean()
        count, sharding = info.shape[self._dim], stored.sharding_of(name)
        if self._pieces(sharding) != count:  # as after `mfckpt reshard`
            sharding = Sharding((count,), ((),) * self._dim + ((0,),))
        edges, (start, end) = np.array(self._edges(sharding)), self._own_span()
        if self._edges(_sharding(self._placement)) == tuple(edges):
            shares, placement = np.ones(1), self._placement
        else:
            shares, placement = np.diff(edges.clip(start, end)), self._uncut(keeps_dim=True)
        means = np.zeros(with_dim(self._local_shape, self._dim, len(shares)), self._values().dtype)
        return self._stand_in(means, placement)._replace(finish=partial(self._average, means, shares))

    def as_one_mean(self) -> Described:
        """The tensor itself, which the ranks that cut the dim all hold."""
        if not self._is_factored():
            return self._own
        name, shape, dtype, _, trainable = self._own.traits
        if packing := self._packing():
            packing = replace(packing, dim=packing.dim - (packing.dim > self._dim))
        marks = Marks(self._without_dim(self._shape), self._uncut(keeps_dim=False), packing, is_padded=True)
        return self._own._replace(traits=(name, shape, dtype, marks, trainable))

    def _is_factored(self) -> bool:
        """A weight with one dim has a placeholder instead."""
        _, shape, _, marks, _ = self._own.traits
        return len(self._shape) > 1 and marks.placement is None and shape == self._without_dim(self._local_shape)

    def _stand_in(self, means: Array, placement: Placement | None) -> Described:
        name, *_, trainable = self._own.traits
        count = means.shape[self._dim] * self._pieces(_sharding(placement))
        marks = Marks(with_dim(self._shape, self._dim, count), placement, self._packing(), is_padded=True)
        return Described((name, means.shape, means.dtype, marks, trainable), means)

    def _average(self, means: Array, shares: Array) -> None:
        if shares.any():  # an empty piece has no mean
            overlapped = np.compress(shares > 0, means, self._dim).astype(np.float64)
            mean = np.average(overlapped, self._dim, shares[shares > 0]).astype(means.dtype)
            self._transfer.copy_in([self._own.tensor], [np.ascontiguousarray(mean)])

    def _values(self) -> Array:
        values = self._transfer.to_array(self._own.tensor)
        assert values is not None
        return values

    def _packing(self) -> Any:
        return packing if (packing := self._marks.packing) and packing.dim != self._dim else None

    def _pieces(self, sharding: Sharding | None) -> int:
        return sharding.fragments(len(self._shape))[self._dim] if sharding else 1

    def _edges(self, sharding: Sharding | None) -> Shape:
        return sharding.grid(self._shape).edges[self._dim] if sharding else (0, self._shape[self._dim])

    def _own_span(self) -> tuple[int, int]:
        start = 0
        if placement := self._placement:
            start = placement.sharding.grid(self._shape).box(placement.piece_of(self._rank)).offset[self._dim]
        return start, start + self._local_shape[self._dim]

    def _uncut(self, *, keeps_dim: bool) -> Placement | None:
        """The weight's placement, in which the axes that cut the dim hold replicas."""
        if self._placement is None:
            return None
        sharding = self._placement.sharding
        axes = list(sharding.axes)
        axes[self._dim : self._dim + 1] = [()] * keeps_dim
        while axes and not axes[-1]:
            axes.pop()
        chunked = tuple(axis for axis in sharding.chunked if any(axis in entry for entry in axes))
        return Placement(Sharding(sharding.mesh_shape, tuple(axes), chunked), self._placement.ranks)

    def _without_dim(self, shape: Shape) -> Shape:
        return shape[: self._dim] + shape[self._dim + 1 :]


def _sharding(placement: Placement | None) -> Sharding | None:
    return placement.sharding if placement else None
