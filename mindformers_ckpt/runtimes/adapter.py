"""Describing a rank's tensors as shards. After this, the library never sees a DTensor."""

from collections.abc import Iterable, Mapping
from typing import Any

import mindspore as ms
import numpy as np
from msgspec.structs import replace

from mindformers_ckpt.engine.save.savable import name_clash
from mindformers_ckpt.engine.state import LocalState, Twin
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.formats.native.reader import RESERVED
from mindformers_ckpt.formats.tensor_file.header import METADATA
from mindformers_ckpt.layout import names
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.dtypes import DTYPES, FROM_MINDSPORE
from mindformers_ckpt.layout.shard import OPTIMIZER, Shard
from mindformers_ckpt.layout.sharding import MAX_DIMS, Placement
from mindformers_ckpt.runtimes.marks import ATTRIBUTE, NO_MARKS, NOTES, Marks, checked_placement
from mindformers_ckpt.runtimes.mindspore.collect import Found, collect
from mindformers_ckpt.runtimes.mindspore.rates import note_scheduler, origin_of, records_of_moved_rates
from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer

# All that decides a tensor's shard record: name, local shape, dtype, marks, and whether it trains.
_Facts = tuple[str, Shape, Any, Marks, bool]


class StateAdapter:
    """Looks at every tensor each time, but builds the shard records only when something has changed."""

    def __init__(self, rank: int, scratch: Iterable[str] = ()) -> None:
        self.notes: dict[str, Any] = {}  # for every save, besides those that the tensors carry
        self._rank = rank
        self._scratch = names.SCRATCH.union(scratch)
        self._facts: list[tuple[str, bool, list[_Facts]]] | None = None
        self._shards: list[Shard] = []
        self._firsts: list[int] = []
        self._twins: list[tuple[int, int, tuple[str, str]]] = []

    def state(self, stages: Any, optimizer: Any = None, *, for_load: bool = False, extra: Any = None) -> LocalState:
        found, local_tensors = collect(stages, optimizer, for_load=for_load), []
        for part in [] if for_load else [part for part in found if part.role == OPTIMIZER]:
            if records := records_of_moved_rates(part.names, part.tensors):
                found.append(Found(part.origin, OPTIMIZER, list(records), list(records.values())))
        inspector = _Inspector(for_load)
        facts = []
        for part in found:
            pairs = list(map(inspector.inspect, part.names, part.tensors))
            facts.append((part.role, part.are_buffers, [pair[0] for pair in pairs]))
            local_tensors += [pair[1] for pair in pairs]
        if facts != self._facts:
            self._facts = None
            self._describe(found, [part[2] for part in facts])
            self._facts = facts  # type: ignore[assignment]
        twins = [Twin(index, local_tensors[position], origins) for index, position, origins in self._twins]
        tensors = [local_tensors[position] for position in self._firsts] if twins else local_tensors
        has_optimizer = any(part.role == OPTIMIZER for part in found)
        notes = {k: v for part in found for first in part.tensors[:1] for k, v in getattr(first, NOTES, {}).items()}
        state = LocalState(self._shards, tensors, MindSporeTransfer(), twins, has_optimizer, self.notes | notes)
        if for_load:
            for value in extra.values() if isinstance(extra, Mapping) else ():
                note_scheduler(value)
            pairs_ = zip(state.shards, state.tensors, strict=True)
            state.rate_origins = {s.name: origin for s, t in pairs_ if s.role == OPTIMIZER and (origin := origin_of(t))}
        return state

    def _describe(self, found: list[Found], facts: list[list[_Facts]]) -> None:
        shards: list[Shard] = []
        self._firsts, self._twins = [], []
        first_seen: dict[str, tuple[int, str]] = {}
        sharded_weights: dict[str, Shard] = {}
        weights: set[str] = set()
        geometry = _Geometry(self._rank)
        position = -1
        for part, part_facts in zip(found, facts, strict=True):
            for name, local_shape, dtype, marks, trainable in part_facts:
                position += 1
                if (
                    not isinstance(name, str)
                    or not name.isprintable()
                    or name.startswith((RESERVED, METADATA))
                    or not name
                ):
                    raise InvalidArgumentError(f"{name!r} in {part.origin} cannot be the name of a tensor")
                if (
                    part.role == OPTIMIZER
                    and sharded_weights
                    and not (names.is_learning_rate(name) or names.is_rate_record(name))
                ):
                    marks = _inherit(marks, local_shape, sharded_weights.get(names.weight_of(name, weights) or ""))
                try:
                    dtype_name, shape, box = geometry.of(local_shape, dtype, marks)
                except LayoutError as error:
                    raise LayoutError(f"{name!r} in {part.origin}: {error}") from None
                is_scratch = names.leaf(name) in self._scratch
                shard = Shard(
                    name,
                    dtype_name,
                    shape,
                    box,
                    part.role,
                    marks.placement,
                    marks.packing,
                    is_scratch,
                    part.are_buffers,
                    trainable,
                )
                if part.role != OPTIMIZER:
                    weights.add(name)
                    if marks is not NO_MARKS:
                        sharded_weights[name] = shard
                index, origin = first_seen.setdefault(name, (len(shards), part.origin))
                if index == len(shards):
                    shards.append(shard)
                    self._firsts.append(position)
                elif replace(shard, trainable=shards[index].trainable) == shards[index]:
                    self._twins.append((index, position, (origin, part.origin)))
                else:
                    raise name_clash(name, (origin, part.origin))
        self._shards = shards


def attach_notes(stages: Any, notes: dict[str, Any]) -> None:
    """The rules of an import stay with the weights, so that whichever call saves them records those too."""
    for part in collect(stages, None) if notes else ():
        for tensor in part.tensors:
            if hasattr(tensor, "__dict__"):
                vars(tensor)[NOTES] = notes


class _Inspector:
    def __init__(self, for_load: bool) -> None:
        self._for_load = for_load
        # Layouts are shared between parameters. Holding each keeps its id from being reused.
        self._placements: dict[tuple[int, int], tuple[Any, Placement]] = {}

    def inspect(self, name: str, tensor: Any) -> tuple[_Facts, Any]:
        if isinstance(tensor, np.ndarray):
            if self._for_load and not tensor.flags.writeable:
                raise InvalidArgumentError(f"{name!r} is a read-only array")
            return (name, tensor.shape, tensor.dtype.name if tensor.dtype.isnative else "?", NO_MARKS, False), tensor
        local, marks = tensor, getattr(tensor, ATTRIBUTE, NO_MARKS)
        if (to_local := getattr(tensor, "to_local", None)) is not None:
            local, shape = to_local(), tuple(tensor.shape)
            marks = marks._replace(global_shape=shape, placement=self._placement(name, tensor, shape))
            if not self._for_load and getattr(local, "init", None) is not None:
                raise LayoutError(f"{name!r} is not initialised yet, so it cannot be saved")
        if not isinstance(local, ms.Tensor):
            raise InvalidArgumentError(f"{name!r} is a {type(local).__name__}, not a tensor; pass it in `extra`")
        if local.is_meta:
            raise LayoutError(f"{name!r} is on the meta device, so it has no storage; call to_empty() first")
        return (name, local.shape, local.dtype, marks, getattr(tensor, "requires_grad", False)), local

    def _placement(self, name: str, tensor: Any, shape: Shape) -> Placement:
        if (layout := getattr(tensor, "layout", None)) is None:
            raise LayoutError(f"the DTensor {name!r} has no layout")
        for placement in getattr(tensor, "placements", None) or ():
            if not placement.is_shard() and not placement.is_replicate():
                raise LayoutError(f"{name!r} has the placement {placement!r}; redistribute it to Shard or Replicate")
        if (key := (id(layout), len(shape))) not in self._placements:
            try:
                placed = checked_placement(shape, layout.mesh_shape, layout.tensor_map, layout.rank_list)
            except LayoutError as error:
                raise LayoutError(f"the DTensor {name!r}: {error}") from None
            self._placements[key] = layout, placed
        return self._placements[key][1]


class _Geometry:
    """Works out, once for all tensors that are alike, the dtype, global shape and box."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._known: dict[tuple[Shape, Any, Marks], tuple[str, Shape, Box]] = {}

    def of(self, local_shape: Shape, dtype: Any, marks: Marks) -> tuple[str, Shape, Box]:
        if (known := self._known.get(key := (local_shape, dtype, marks))) is None:
            known = self._known[key] = self._work_out(local_shape, dtype, marks)
        return known

    def _work_out(self, local_shape: Shape, dtype: Any, marks: Marks) -> tuple[str, Shape, Box]:
        if (dtype_name := FROM_MINDSPORE.get(str(dtype), str(dtype))) not in DTYPES:
            raise LayoutError(f"safetensors cannot hold its dtype, {dtype}")
        if len(local_shape) > MAX_DIMS:
            raise LayoutError(f"it has more than {MAX_DIMS} dims")
        shape, box = local_shape, Box.whole(local_shape)
        if marks.placement and marks.global_shape is not None:
            shape = marks.global_shape
            box = marks.placement.sharding.grid(shape).box(marks.placement.piece_of(self._rank))
        if box.shape != local_shape:
            raise LayoutError(
                f"its shard on rank {self._rank} has shape {local_shape}, but its layout gives that rank {box.shape} "
                f"of {shape}. Where a dim does not divide, the first ranks must hold one more row each."
            )
        if (packing := marks.packing) and not (
            packing.fits(shape) and (marks.is_padded or packing.packed_length == shape[packing.dim])
        ):
            raise LayoutError(
                f"its mark needs {packing.packed_length} rows on dim {packing.dim}, but its shape is {shape}"
            )
        return dtype_name, shape, box


def _inherit(marks: Marks, local_shape: Shape, weight: Shard | None) -> Marks:
    """Optimizer state of a weight's shape is sharded, fused and padded like that weight."""
    if weight is None or local_shape != weight.box.shape:
        return marks
    if marks.placement is None and weight.placement:
        marks = marks._replace(global_shape=weight.global_shape, placement=weight.placement)
    if marks.packing is None and weight.packing:
        marks = marks._replace(packing=weight.packing, is_padded=True)
    return marks
