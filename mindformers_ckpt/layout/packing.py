"""Tensors whose rows depend on the TP size: fused per rank, or padded.

The *packed* tensor is the ranks' shards laid end to end. The *plain* tensor is the same on every
layout: each part whole, one after the other, with no repeats and no padding.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from msgspec import Struct

from mindformers_ckpt.layout.box import Shape, with_dim

MAX_RUNS = 1 << 16


class Run(NamedTuple):
    packed: int
    plain: int
    length: int


class Packing(Struct, frozen=True, array_like=True):
    """Along `dim`, each of `groups` holds its share of every part; rows after the last are padding.

    A part has `heads[i]` indivisible heads. With fewer heads than groups, neighbours repeat a head.
    """

    dim: int
    parts: Shape
    heads: Shape
    groups: int

    def __post_init__(self) -> None:
        if self.dim < 0 or not self.parts or len(self.parts) != len(self.heads):
            raise ValueError("give a dim of 0 or more, and as many head counts as parts")
        if min(*self.parts, *self.heads, self.groups) < 1 or self.groups * len(self.parts) > MAX_RUNS:
            raise ValueError(f"sizes must be positive, and ranks x parts at most {MAX_RUNS}")
        for rows, heads in zip(self.parts, self.heads, strict=True):
            if rows % heads or (heads % self.groups and self.groups % heads):
                raise ValueError(f"{rows} rows in {heads} heads cannot be shared among {self.groups} ranks")

    @property
    def packed_length(self) -> int:
        """Without padding."""
        return self.groups * sum(
            rows // min(heads, self.groups) for rows, heads in zip(self.parts, self.heads, strict=True)
        )

    def fits(self, packed_shape: Shape) -> bool:
        return self.dim < len(packed_shape) and self.packed_length <= packed_shape[self.dim]

    def plain_shape(self, packed_shape: Shape) -> Shape:
        return with_dim(packed_shape, self.dim, sum(self.parts))

    def runs(self, *, repeats: bool) -> Iterator[Run]:
        packed = 0
        for group in range(self.groups):
            for start, rows, heads in zip(accumulate(self.parts, initial=0), self.parts, self.heads, strict=False):
                shares = min(heads, self.groups)
                share, repeat = divmod(group, self.groups // shares)
                if repeats or not repeat:
                    yield Run(packed, start + share * (rows // shares), rows // shares)
                packed += rows // shares
