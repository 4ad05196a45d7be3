"""Merging all ranks' shards into one picture of the job, and checking that it covers every tensor.

A rank describes itself in blobs that do not mention it: a table of tensors, and each of its rank
lists. Ranks of one stage produce the same table and ranks of one mesh the same list, so the
distinct blobs grow with tensors + ranks. Flat ranges that no mesh explains go in a last blob of their own.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from math import prod
from sys import intern

import msgspec
from msgspec import Struct

from mindformers_ckpt.errors import LayoutError, some_of
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.flat_ranges import FlatRange, join_ranges
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.shard import OPTIMIZER, Role, Shard
from mindformers_ckpt.layout.sharding import UNSHARDED, Flat, Placement, Sharding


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
    def plain_shape(self) -> Shape:
        """The shape without padding and repeated heads."""
        return self.packing.plain_shape(self.shape) if self.packing else self.shape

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


class _Cut(Struct, array_like=True):
    """How a rank holds some of its tensors."""

    sharding: Sharding  # for a flat range, the one whose pieces are flattened
    mesh: int | None  # the number of the blob that holds the rank list
    is_flat_range: bool
    is_idle: bool


class _Table(Struct, array_like=True):
    cuts: list[_Cut]
    tensors: list[GlobalTensor]  # here `layouts` holds one index into `cuts`
    adapts: bool


_Claim = tuple[int, int]  # a table's blob, and one of its cuts
_Range = tuple[int, int, int]  # a tensor's place in the table, and the start and the length of the rank's range


def describe(shards: Iterable[Shard]) -> list[bytes]:
    shards = list(shards)
    kinds: dict[tuple[Placement | None, Sharding | None, bool], tuple[int]] = {}
    tensors = [
        GlobalTensor(
            s.name,
            s.dtype,
            s.global_shape,
            s.role,
            kinds.setdefault((s.placement, s.flat_order, s.idle), (len(kinds),)),
            s.packing,
            s.scratch,
            s.buffer,
        )
        for s in shards
    ]
    meshes: dict[Shape, int] = {}
    cuts = [
        _Cut(placement.sharding, meshes.setdefault(placement.ranks, len(meshes) + 1), False, is_idle)
        if placement
        else _Cut(flat_order or UNSHARDED, None, flat_order is not None, is_idle)
        for placement, flat_order, is_idle in kinds
    ]
    blobs: list[object] = [_Table(cuts, tensors, any(shard.adapts for shard in shards)), *meshes]
    if any(cut.is_flat_range for cut in cuts):
        ranged = ((place, s.box) for place, s in enumerate(shards) if s.flat_order and not s.placement and s.box.size)
        blobs.append([(place, *box.offset, *box.shape) for place, box in ranged])
    return [msgspec.msgpack.encode(blob) for blob in blobs]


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
        self._resolved: dict[object, Shape] = {}
        self._has_ranges = any(cut.is_flat_range for table in self._tables.values() for cut in table.cuts)
        self._ranges = self._flat_ranges()

    def merge(self) -> JobLayout:
        tensors = self._of_one_table() if len(self._tables) == 1 and not self._has_ranges else self._of_all_tables()
        adapts = any(table.adapts for table in self._tables.values())
        return JobLayout(len(self._blobs_by_rank), tuple(self._layouts), tuple(tensors), adapts)

    def _of_one_table(self) -> list[GlobalTensor]:
        """All ranks hold the same tensors in the same way, so there is nothing to compare."""
        ((blob, table),) = self._tables.items()
        resolved: dict[object, tuple[str, Shape, Shape]] = {}
        tensors = []
        for one in table.tensors:
            if (alike := resolved.get(key := (one.dtype, one.shape, one.role, one.layouts))) is None:
                alike = resolved[key] = intern(one.dtype), one.shape, self._layouts_of(one, ((blob, one.layouts[0]),))
            dtype, shape, layouts = alike
            tensors.append(
                GlobalTensor(one.name, dtype, shape, one.role, layouts, one.packing, one.scratch, one.buffer)
            )
        return tensors

    def _of_all_tables(self) -> list[GlobalTensor]:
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
        shapes: dict[Shape, Shape] = {}  # the job lasts as long as its plan, so tensors that are alike share theirs
        tensors = []
        for name, claim in claims.items():
            first = first_seen[name]
            shape, layouts = shapes.setdefault(first.shape, first.shape), self._layouts_of(first, claim)
            tensors.append(msgspec.structs.replace(first, dtype=intern(first.dtype), shape=shape, layouts=layouts))
        return tensors

    def _layouts_of(self, tensor: GlobalTensor, claims: tuple[_Claim, ...]) -> Shape:
        key = claims, tensor.role, tensor.name if self._has_ranges else None
        if key not in self._resolved:
            self._resolved[key] = self._resolve(tensor, claims)
        return self._resolved[key]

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

    def _flat_ranges(self) -> dict[str, dict[Sharding, list[FlatRange]]]:
        """The ranges that are not empty, by the tensor's name and the way in which it is flattened."""
        found: dict[str, dict[Sharding, list[FlatRange]]] = defaultdict(lambda: defaultdict(list))
        for blob, table in self._tables.items():
            for rank in self._ranks_of_table[blob] if any(cut.is_flat_range for cut in table.cuts) else ():
                own = msgspec.msgpack.decode(self._blobs[self._blobs_by_rank[rank][-1]], type=list[_Range])
                for place, start, length in own:
                    tensor = table.tensors[place]
                    found[tensor.name][table.cuts[tensor.layouts[0]].sharding].append(FlatRange(start, length, rank))
        return found

    def _resolve(self, tensor: GlobalTensor, claims: Sequence[_Claim]) -> Shape:
        """The layouts of one tensor, lowest rank first, once every mesh is known to be complete."""
        holders: dict[tuple[Sharding, int], list[int]] = defaultdict(list)  # by the blob of their mesh
        copies: list[tuple[Sharding, Shape]] = []
        active: set[int] = set()
        for table, index in claims:
            cut, ranks = self._tables[table].cuts[index], self._ranks_of_table[table]
            active.update(() if cut.is_idle else ranks)
            if cut.mesh is not None:
                for rank in ranks:
                    holders[cut.sharding, self._blobs_by_rank[rank][cut.mesh]].append(rank)
            elif not cut.is_flat_range:
                copies += [(UNSHARDED, (rank,)) for rank in ranks]
            elif not prod(tensor.shape):
                copies += [(Sharding((1,), ((0,),), flat=Flat()), (rank,)) for rank in ranks]
        for (sharding, blob), ranks in holders.items():
            mesh = msgspec.msgpack.decode(self._blobs[blob], type=Shape)
            copies += self._copies_on(Placement(sharding, mesh), tensor, set(ranks), active)
        for order, ranges in self._ranges.get(tensor.name, {} if copies else {UNSHARDED: []}).items():
            copies += join_ranges(tensor.name, prod(tensor.shape), order, ranges)
        meshes: dict[Sharding, list[Shape]] = defaultdict(list)
        for sharding, mesh in [copy for copy in copies if not active.isdisjoint(copy[1])] or copies:
            meshes[sharding].append(mesh)
        layouts = [Layout(sharding, tuple(sorted(found, key=min))) for sharding, found in meshes.items()]
        layouts.sort(key=lambda layout: min(layout.meshes[0]))
        return tuple(self._layouts.setdefault(layout, len(self._layouts)) for layout in layouts)

    def _copies_on(
        self, placement: Placement, tensor: GlobalTensor, holders: set[int], active: set[int]
    ) -> list[tuple[Sharding, Shape]]:
        """The mesh itself, or only its replicas that own the tensor, if this is optimizer state that others lack."""
        sharding, mesh = placement.sharding, placement.ranks
        strangers = sorted(holders.symmetric_difference(mesh))
        if not strangers and (active >= holders or active.isdisjoint(holders)):
            return [(sharding, mesh)]
        owners = []
        for replicas in sharding.arrange([mesh])[0].tolist():
            holding = [rank for rank in replicas if rank in holders]
            owners.append([rank for rank in holding if rank in active] or holding)
        if tensor.role != OPTIMIZER or not all(owners):
            raise LayoutError(
                f"the shards of {tensor.name!r} are missing or overlap: rank {min(holders)} declares it on a mesh of "
                f"shape {sharding.mesh_shape}, but rank {some_of(strangers)} of that rank_list holds no such "
                f"shard (the job has {len(self._blobs_by_rank)} ranks). Every rank of a mesh must declare the "
                "same mesh_shape, tensor_map and rank_list.",
                tensor=tensor.name,
            )
        return [(sharding.without_replicas(), copy) for copy in zip(*owners, strict=False)]
