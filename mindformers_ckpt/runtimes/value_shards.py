"""The tensors within values, such as those of `extra`: which are stored by name, and where each lies."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mindformers_ckpt.engine.extra import place_of
from mindformers_ckpt.errors import CheckpointError, InvalidArgumentError, LayoutError
from mindformers_ckpt.formats.extra_tensors import prefix_of
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.formats.values import Path
from mindformers_ckpt.layout.dtypes import DTYPES
from mindformers_ckpt.layout.names import weight_of
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER, Shard
from mindformers_ckpt.layout.sharding import Sharding
from mindformers_ckpt.runtimes.geometry import geometry_of, in_group
from mindformers_ckpt.runtimes.like_weights import inherited
from mindformers_ckpt.runtimes.marks import NO_MARKS, Marks
from mindformers_ckpt.runtimes.runtime import Collected, Located, NamedTensors, Runtime, Traits


class _Weight(NamedTuple):
    tensor: Any
    traits: Traits


class ValueShards:
    """The `ExtraTensors` of one save or load. `traits` are those of the collected tensors, in their order."""

    def __init__(
        self,
        runtime: Runtime,
        collected: Collected,
        traits: list[Traits],
        rank: int,
        job_ranks: tuple[int, ...] | None,
    ) -> None:
        self.named = NamedTensors("extra", OPTIMIZER, [], [], are_buffers=True)  # those that `name_of` has named
        self._runtime, self._collected, self._traits = runtime, collected, traits
        self._rank, self._job_ranks = rank, job_ranks

    def is_tensor(self, value: Any) -> bool:
        return self._runtime.is_tensor(value)

    def name_of(self, key: str, path: Path, value: Any) -> str | None:
        """The name under which a save stores a part of a value, if that is a shard or a copy of a weight."""
        if not self.is_tensor(value):
            return None
        steps = [step if isinstance(step, str) and step.isprintable() else repr(step) for step in path]
        if not all(isinstance(step, str) for step in path):
            steps.insert(0, self._stage)  # a position means other tensors on other stages
        name = prefix_of(key) + (".".join(steps) or "tensor")
        try:
            traits, _ = self._runtime.inspect(name, value, False)
        except CheckpointError as error:
            raise InvalidArgumentError(f"{place_of(key)} cannot be stored: {error}", tensor=name) from None
        if traits[3] is NO_MARKS and self._namesake(name, traits) is None:
            return None
        self.named.names.append(name)
        self.named.tensors.append(value)
        return name

    def describe(self, name: str, tensor: Any) -> tuple[Shard, Any]:
        traits, local = self._inspect(name, tensor, for_load=True)
        marks = traits[3]
        if weight := self._namesake(name, traits):
            marks = inherited(marks, weight.traits[3])
        try:
            where = geometry_of(tuple(traits[1]), self._runtime.dtype_name(traits[2]), marks, self._rank)
        except LayoutError as error:
            raise LayoutError(f"{name!r}: {error}", tensor=name) from None
        dtype, shape, box, placement, flat_order = where
        return Shard(name, dtype, shape, box, OPTIMIZER, placement, marks.packing, flat_order=flat_order), local

    def new(self, name: str, info: TensorInfo, sharding: Sharding | None) -> Any:
        sharded = {key: one for key, one in self._weights.items() if one.traits[3].global_shape is not None}
        alike = {key: one for key, one in sharded.items() if _plain_shape(one.traits[3]) == info.plain_shape}
        was_sharded = sharding is not None and bool(sharding.mesh_shape)
        if (namesake := weight_of(name, alike)) is not None:
            return self._runtime.zeros_like(alike[namesake].tensor, info.dtype)
        if was_sharded and (model := _most_alike(alike, info, sharding)) is not None:
            return self._runtime.zeros_like(model.tensor, info.dtype)
        if sharding is not None and was_sharded and weight_of(name, self._weights) is None:
            tensors = [one.tensor for one in sharded.values() if not isinstance(one.tensor, Located)]
            if (spread := self._runtime.zeros_on_mesh(tensors, info, sharding)) is not None:
                return spread
        return self._runtime.transfer.to_tensor(np.zeros(info.plain_shape, DTYPES[info.dtype].numpy))

    @cached_property
    def _weights(self) -> dict[str, _Weight]:
        tensors = ((part.role, tensor) for part in self._collected.parts for tensor in part.tensors)
        pairs = zip(tensors, self._traits, strict=False)
        weights = {traits[0]: _Weight(tensor, traits) for (role, tensor), traits in pairs if role == MODEL}
        for name, weight in self._collected.hidden_weights.items():
            with suppress(CheckpointError):  # it need not be storable
                weights[name] = _Weight(weight, self._inspect(name, weight, for_load=False)[0])
        return weights

    @cached_property
    def _stage(self) -> str:
        """The same on all ranks that hold the same part of the model."""
        return "@" + xxhash.xxh32_hexdigest(repr(sorted(map(str, self._weights))).encode())

    def _inspect(self, name: str, tensor: Any, *, for_load: bool) -> tuple[Traits, Any]:
        (_, shape, dtype, marks, is_trained), local = self._runtime.inspect(name, tensor, for_load)
        return (name, shape, dtype, in_group(name, marks, self._job_ranks), is_trained), local

    def _namesake(self, name: str, traits: Traits) -> _Weight | None:
        """The weight with whose name this tensor's ends, if the two have one shape here."""
        weight = self._weights.get(weight_of(name, self._weights) or "")
        return weight if weight and tuple(weight.traits[1]) == tuple(traits[1]) else None


def _plain_shape(marks: Marks) -> Any:
    return marks.packing.plain_shape(marks.global_shape) if marks.packing and marks.global_shape else marks.global_shape


def _most_alike(weights: Mapping[str, _Weight], info: TensorInfo, sharding: Sharding | None) -> _Weight | None:
    """Of the weights that have a stored tensor's shape, one that is cut along the same dims if there is any."""

    def cut_dims(own: Sharding | None) -> list[bool]:
        return [bool(axes) for axes in own.axes] if own else []

    fitting = [one for one in weights.values() if bool(one.traits[3].packing) == bool(info.packing)]
    placed = [
        one for one in fitting if (own := one.traits[3].placement) and cut_dims(own.sharding) == cut_dims(sharding)
    ]
    return next(iter(placed or fitting), None)
