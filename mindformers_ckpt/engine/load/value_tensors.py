"""Loading the tensors within values, such as those of `extra`, which may be sharded here, there or both."""

import re
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mindformers_ckpt.engine.load.copies import Whose
from mindformers_ckpt.engine.load.filling import fill
from mindformers_ckpt.engine.load.matching import Match
from mindformers_ckpt.engine.load.options import LoadOptions
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.dtypes import DTYPES, Array, is_lossless
from mindformers_ckpt.layout.names import suffixes
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.shard import MODEL, Shard
from mindformers_ckpt.layout.sharding import Sharding


class ValueTensors:
    """Gathers the named tensors that one rank's values need, and then reads them in one pass."""

    def __init__(self, source: Source, state: LocalState, options: LoadOptions, rank: int, same_layout: bool) -> None:
        assert state.extra_tensors is not None
        self.takes_first, self.may_cast = options.differing_copies == "first", options.cast
        # Whether a tensor that was whole when it was saved, and is stored within its value, may be sharded now.
        self.may_be_shards = not same_layout and any(map(_is_sharded, state.shards))
        self._source, self._state, self._runtime = source, state, state.extra_tensors
        self._rank, self._same_layout, self._budget = rank, same_layout, options.memory_budget
        self._renamed = options.renamed
        self._shards: list[Shard] = []
        self._locals: list[Any] = []
        self._matches: dict[str, Match] = {}

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, np.ndarray) or self._runtime.is_tensor(value)

    def is_shard(self, value: Any, where: str) -> bool:
        return self._runtime.is_tensor(value) and _is_sharded(self._runtime.describe(_dotted(where), value)[0])

    def is_for_other_stage(self, key: Any) -> bool:
        """Whether a mapping's key names a weight of a module that the step has and this rank has not."""
        if self._same_layout or not isinstance(key, str):
            return False
        stored, own = self._stored_modules, self._own_modules
        module = next((module for name in suffixes(f".{key}") if (module := _module_of(name)) in stored), None)
        return module is not None and self._renamed(module) not in own

    def own_part(self, given: Any, values: Array, where: str) -> tuple[Any, Array]:
        """The local part of a tensor, and what it is to get of `values`, which may be all of a sharded one."""
        if isinstance(given, np.ndarray):
            return given, values
        shard, local = self._runtime.describe(_dotted(where), given)
        if values.shape != shard.global_shape or _fused_parts(shard.packing):
            return local, values
        if shard.flat_order is None:
            return local, np.ascontiguousarray(values[shard.box.slices]).reshape(local.shape)
        boxes = shard.flat_order.grid(shard.global_shape).unflattened(shard.box)
        return local, np.concatenate([values.ravel()[:0], *(values[box.slices].ravel() for _, box in boxes)])

    def place(self, given: Any, name: str, where: str, *, may_replace: bool) -> Any:
        """Return the tensor that `fill` will give a stored one's values: `given`, or else a new one.

        With `may_replace`, `given` gives way if it is whole and has another shape, or if it is a weight's own memory.
        """
        if (info := self._source.tensors.get(name)) is None:
            raise MismatchError(f"{self._source.path} lacks {name!r}, which is {where} (see `exclude`)", tensor=name)
        if not self.is_tensor(given) or (may_replace and not self._can_take(given, name, info)):
            given = self._runtime.new(name, info, self._shardings.get(name))
        shard, local = self._runtime.describe(name, given)
        self._check(shard, info, where)
        repack = (info.shape, info.packing) != (shard.global_shape, shard.packing)
        self._matches[name] = Match(name, repack, self._whose(name))
        self._shards.append(shard)
        self._locals.append(local)
        return given

    def fill(self) -> None:
        if self._shards:
            own = replace(self._state, shards=self._shards, tensors=self._locals, duplicates=[])
            fill(own, self._source, self._matches, self._rank, self._budget)

    @cached_property
    def _shardings(self) -> dict[str, Sharding]:
        job = self._source.job
        return {tensor.name: job.layouts[tensor.layouts[0]].sharding for tensor in job.tensors} if job else {}

    @cached_property
    def _stored_modules(self) -> set[str]:
        return {_module_of(name) for name, info in self._source.tensors.items() if info.role == MODEL}

    @cached_property
    def _own_modules(self) -> set[str]:
        return {_module_of(shard.name) for shard in self._state.shards if shard.role == MODEL}

    @cached_property
    def _memory_in_use(self) -> set[Hashable]:
        return set(map(self._state.transfer.storage_id, self._state.tensors))

    def _can_take(self, given: Any, name: str, info: TensorInfo) -> bool:
        shard, local = self._runtime.describe(name, given)
        fits = _is_sharded(shard) or (shard.global_shape, shard.dtype) == (info.shape, info.dtype)
        return fits and self._state.transfer.storage_id(local) not in self._memory_in_use

    def _check(self, shard: Shard, info: TensorInfo, where: str) -> None:
        shape = shard.plain_shape
        if shape != info.plain_shape:
            raise MismatchError(f"{where} has shape {shape} here but {info.plain_shape} there", tensor=shard.name)
        if _fused_parts(shard.packing) != _fused_parts(info.packing):
            raise MismatchError(f"{where} needs the same mark_fused as when it was saved", tensor=shard.name)
        are_floats = DTYPES[info.dtype].is_float and DTYPES[shard.dtype].is_float
        if not (is_lossless(info.dtype, shard.dtype) or (are_floats and self.may_cast)):
            advice = " (pass cast=True to convert)" * are_floats
            raise MismatchError(f"{where} is {shard.dtype} here but {info.dtype} there{advice}", tensor=shard.name)

    def _whose(self, name: str) -> Whose:
        if name not in self._source.differing:
            return Whose.ANY
        if not (self._same_layout or self.takes_first):
            raise MismatchError(self._source.why_copies_differ(name), tensor=name)
        return Whose.OWN if self._same_layout else Whose.FIRST


def _module_of(weight: str) -> str:
    """A weight at the top of the model stands for itself."""
    return weight.rpartition(".")[0] or weight


def _is_sharded(shard: Shard) -> bool:
    return bool(shard.placement or shard.flat_order)


def _dotted(where: str) -> str:
    """A place such as `extra['ema']['head.weight']` as a name, which ends with its weight's if it has one."""
    return re.sub(r"\['?(.*?)'?\]", r".\1", where)


def _fused_parts(packing: Packing | None) -> object:
    return (packing.dim, packing.parts) if packing and len(packing.parts) > 1 else None
