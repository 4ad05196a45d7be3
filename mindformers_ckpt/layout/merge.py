"""Merging all ranks' shards into one picture of the job, and checking that it covers every tensor.

A rank describes itself in blobs that do not mention it: a table of tensors, and each of its rank
lists. Ranks of one stage produce the same table and ranks of one mesh the same list, so the
distinct blobs grow with tensors + ranks.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from sys import intern

import msgspec
from msgspec import Struct

from mindformers_ckpt.errors import LayoutError, some_of
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.shard import Role, Shard
from mindformers_ckpt.layout.sharding import UNSHARDED, Placement, Sharding


class Layout(Struct, frozen=True, array_like=True, cache_hash=True):
    """A sharding, and the rank list of each mesh that holds a copy cut that way.

    An unsharded tensor has one mesh of one rank for each rank that holds it.
    """

    sharding: Sharding
    meshes: tuple[Shape, ...]


class GlobalTensor(Struct, frozen=True, array_like=True, gc=False):
    name: str
    dtype: str
    shape: Shape
    role: Role
    layouts: Shape  # indexes into JobLayout.layouts; the first is the one that is stored
    packing: Packing | None = None
    scratch: bool = False
    buffer: bool = False
    unequal: bool = False  # its declared replicas were found to differ

    @property
    def replicas_may_differ(self) -> bool:
        """Then each replica counts as a copy: it is compared by its checksums, and kept if it differs."""
        return self.scratch or self.unequal


class JobLayout(Struct, frozen=True, omit_defaults=True):
    world_size: int
    layouts: tuple[Layout, ...]
    tensors: tuple[GlobalTensor, ...]
    adapts: bool = False  # only at a load: the ranks describe themselves again once they have seen the step

    def with_unequal(self, names: Collection[str]) -> "JobLayout":
        tensors = (msgspec.structs.replace(t, unequal=True) if t.name in names else t for t in self.tensors)
        return JobLayout(self.world_size, self.layouts, tuple(tensors)) if names else self

    def replicated(self) -> set[str]:
        """The tensors of which several ranks hold the same elements."""
        repeats = [sum(map(len, layout.meshes)) > layout.sharding.piece_count for layout in self.layouts]
        return {tensor.name for tensor in self.tensors if len(tensor.layouts) > 1 or repeats[tensor.layouts[0]]}


class _Table(Struct, array_like=True):
    cuts: list[tuple[Sharding, int] | None]  # with the number of the blob that holds the rank list
    tensors: list[GlobalTensor]  # here `layouts` holds one index into `cuts`
    adapts: bool


_Claim = tuple[int, int]  # a table's blob, and one of its cuts


def describe(shards: Iterable[Shard]) -> list[bytes]:
    shards = list(shards)
    cuts: dict[Placement | None, tuple[int]] = {}
    tensors = [
        GlobalTensor(
            s.name,
            s.dtype,
            s.global_shape,
            s.role,
            cuts.setdefault(s.placement, (len(cuts),)),
            s.packing,
            s.scratch,
            s.buffer,
        )
        for s in shards
    ]
    meshes: dict[Shape, int] = {}
    numbered = [(cut.sharding, meshes.setdefault(cut.ranks, len(meshes) + 1)) if cut else None for cut in cuts]
    table = _Table(numbered, tensors, any(shard.adapts for shard in shards))
    return [msgspec.msgpack.encode(blob) for blob in (table, *meshes)]


def merge(blobs: Sequence[bytes], blobs_by_rank: Sequence[Sequence[int]]) -> JobLayout:
    """Join the ranks' descriptions. `blobs_by_rank[r]` points at what `describe` gave on rank r."""
    return _Merger(blobs, blobs_by_rank).merge()


class _Merger:
    def __init__(self, blobs: Sequence[bytes], blobs_by_rank: Sequence[Sequence[int]]) -> None:
        self._blobs = blobs
        self._blobs_by_rank = blobs_by_rank
        self._ranks_of_table: dict[int, list[int]] = defaultdict(list)
        for rank, own in enumerate(blobs_by_rank):
            self._ranks_of_table[own[0]].append(rank)
        self._tables = {blob: msgspec.msgpack.decode(blobs[blob], type=_Table) for blob in self._ranks_of_table}
        self._layouts: dict[Layout, int] = {}

    def merge(self) -> JobLayout:
        first_seen: dict[str, GlobalTensor] = {}
        claims: dict[str, tuple[_Claim, ...]] = {}
        for blob, table in self._tables.items():
            own_claims = [((blob, cut),) for cut in range(len(table.cuts))]
            for tensor in table.tensors:
                first = first_seen.setdefault(tensor.name, tensor)
                if first is tensor:
                    claims[tensor.name] = own_claims[tensor.layouts[0]]
                else:
                    self._check_same(first, claims[tensor.name][0][0], tensor, blob)
                    claims[tensor.name] += own_claims[tensor.layouts[0]]
        resolved: dict[tuple[_Claim, ...], Shape] = {}
        shapes: dict[Shape, Shape] = {}  # the job lasts as long as its plan, so tensors that are alike share theirs
        tensors = []
        for name, claim in claims.items():
            if claim not in resolved:
                resolved[claim] = self._resolve(name, claim)
            first = first_seen[name]
            shape = shapes.setdefault(first.shape, first.shape)
            tensors.append(
                msgspec.structs.replace(first, dtype=intern(first.dtype), shape=shape, layouts=resolved[claim])
            )
        adapts = any(table.adapts for table in self._tables.values())
        return JobLayout(len(self._blobs_by_rank), tuple(self._layouts), tuple(tensors), adapts)

    def _check_same(self, first: GlobalTensor, first_table: int, other: GlobalTensor, other_table: int) -> None:
        for field in ("shape", "dtype", "role", "packing", "scratch"):
            if getattr(first, field) != getattr(other, field):
                raise LayoutError(
                    f"ranks disagree on the {field} of {first.name!r}: rank {self._ranks_of_table[first_table][0]} "
                    f"has {getattr(first, field)}, rank {self._ranks_of_table[other_table][0]} has "
                    f"{getattr(other, field)}. Declare shards with mark_sharded, and give different tensors "
                    "different names (see renumber_layers).",
                    tensor=first.name,
                )

    def _resolve(self, name: str, claims: Sequence[_Claim]) -> Shape:
        """The layouts of one tensor, lowest rank first, once every mesh is known to be complete."""
        meshes: dict[Sharding, list[Shape]] = defaultdict(list)
        claimants: dict[tuple[Sharding, int], list[int]] = defaultdict(list)
        for table, index in claims:
            cut, ranks = self._tables[table].cuts[index], self._ranks_of_table[table]
            if cut is None:
                meshes[UNSHARDED] += [(rank,) for rank in ranks]
                continue
            for rank in ranks:
                claimants[cut[0], self._blobs_by_rank[rank][cut[1]]].append(rank)
        for (sharding, blob), ranks in claimants.items():
            mesh = msgspec.msgpack.decode(self._blobs[blob], type=Shape)
            if strangers := sorted(set(mesh).symmetric_difference(ranks)):
                raise LayoutError(
                    f"the shards of {name!r} are missing or overlap: rank {ranks[0]} declares it on a mesh of "
                    f"shape {sharding.mesh_shape}, but rank {some_of(strangers)} of that rank_list holds no such "
                    f"shard (the job has {len(self._blobs_by_rank)} ranks). Every rank of a mesh must declare the "
                    "same mesh_shape, tensor_map and rank_list.",
                    tensor=name,
                )
            meshes[sharding].append(mesh)
        layouts = [Layout(sharding, tuple(sorted(found, key=min))) for sharding, found in meshes.items()]
        layouts.sort(key=lambda layout: min(layout.meshes[0]))
        return tuple(self._layouts.setdefault(layout, len(self._layouts)) for layout in layouts)
