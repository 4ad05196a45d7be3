"""Turning the traits of a rank's tensors into shard records."""

from collections.abc import Container, Iterable, Sequence
from itertools import islice
from typing import Any

from msgspec.structs import replace

from mindformers_ckpt.engine.save.savable import name_clash
from mindformers_ckpt.errors import InvalidArgumentError, LayoutError
from mindformers_ckpt.formats.native.reader import RESERVED
from mindformers_ckpt.formats.tensor_file.header import METADATA
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.names import weight_of
from mindformers_ckpt.layout.shard import OPTIMIZER, Shard
from mindformers_ckpt.runtimes.conventions import CONVENTIONS
from mindformers_ckpt.runtimes.geometry import Geometry, geometry_of
from mindformers_ckpt.runtimes.like_weights import inherited
from mindformers_ckpt.runtimes.marks import NO_MARKS, Marks
from mindformers_ckpt.runtimes.runtime import NamedTensors, Runtime, Traits

_TAKEN = RESERVED, METADATA


class ShardTable:
    """One rank's shards. A tensor's position counts through all of the parts.

    Attributes:
        shards: One for each name.
        firsts: For each shard, the position of the first tensor with its name.
        duplicates: For each further tensor with a name: its shard's index, its position, and the origins of the two.
    """

    def __init__(self, rank: int, scratch: Container[str], *, adapts: bool = False, idle: Container[str] = ()) -> None:
        self.shards: list[Shard] = []
        self.firsts: list[int] = []
        self.duplicates: list[tuple[int, int, tuple[str, str]]] = []
        self._rank, self._scratch, self._adapts, self._idle = rank, scratch, adapts, idle

    def fill(self, runtime: Runtime, parts: Sequence[NamedTensors], traits: Iterable[Traits]) -> None:
        weights, geometries, remaining = _Weights(), dict[tuple[Shape, Any, Marks], Geometry](), iter(traits)
        for part in parts:
            _check_names(part)
            is_state = part.role == OPTIMIZER
            for name, local_shape, dtype, marks, trainable in islice(remaining, len(part.names)):
                if is_state and weights.marked and (marks.global_shape is None or weights.are_any_packed):
                    marks = weights.marks_for_state(name, local_shape, marks)
                if (geometry := geometries.get(key := (local_shape, dtype, marks))) is None:
                    try:
                        geometry = geometry_of(tuple(local_shape), runtime.dtype_name(dtype), marks, self._rank)
                    except LayoutError as error:
                        raise LayoutError(f"{name!r} in {part.origin}: {error}", tensor=name) from None
                    geometries[key] = geometry
                dtype_name, shape, box, placement, flat_order = geometry
                shard = Shard(
                    name,
                    dtype_name,
                    shape,
                    box,
                    part.role,
                    placement,
                    marks.packing,
                    name.rpartition(".")[2] in self._scratch,
                    part.are_buffers,
                    trainable,
                    self._adapts,
                    flat_order,
                    name in self._idle,
                )
                self.shards.append(shard)
                if not is_state:
                    weights.add(name, box.shape, marks)
        self.firsts = list(range(len(self.shards)))
        if len({shard.name for shard in self.shards}) < len(self.shards):
            self._set_duplicates_apart([part.origin for part in parts for _ in part.names])

    def _set_duplicates_apart(self, origins: list[str]) -> None:
        every, self.shards, self.firsts = self.shards, [], []
        indexes: dict[str, int] = {}
        for position, shard in enumerate(every):
            if (index := indexes.setdefault(shard.name, len(self.shards))) == len(self.shards):
                self.shards.append(shard)
                self.firsts.append(position)
                continue
            both = origins[self.firsts[index]], origins[position]
            if replace(shard, trainable=self.shards[index].trainable) != self.shards[index]:
                raise name_clash(shard.name, both)
            self.duplicates.append((index, position, both))


class _Weights:
    """The weights so far, whose marks their optimizer state inherits."""

    def __init__(self) -> None:
        self.marked: dict[str, tuple[Shape, Marks]] = {}
        self.are_any_packed = False
        self._names: set[str] = set()

    def add(self, name: str, local_shape: Shape, marks: Marks) -> None:
        self._names.add(name)
        if marks is not NO_MARKS:
            self.marked[name] = local_shape, marks
            self.are_any_packed |= marks.packing is not None

    def marks_for_state(self, name: str, local_shape: Shape, marks: Marks) -> Marks:
        shape, its = self.marked.get(weight_of(name, self._names) or "", (None, NO_MARKS))
        is_alike = local_shape == shape or (marks.flat_range and marks.global_shape == (its.global_shape or shape))
        # A setting or a counter can have the shape of its weight only by chance.
        if is_alike and not (CONVENTIONS.is_setting(name) or CONVENTIONS.is_counter(name)):
            return inherited(marks, its)
        return marks


def _check_names(part: NamedTensors) -> None:
    for name in part.names:
        if not (isinstance(name, str) and name and name.isprintable()) or name.startswith(_TAKEN):
            raise InvalidArgumentError(f"{name!r} in {part.origin} cannot be the name of a tensor", tensor=str(name))
