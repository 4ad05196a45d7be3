"""Bringing an optimizer's copies of the weights up to date after a load that did not fill them.

Otherwise its next step would write the old values back. A copy is known by its name, or by having the weight's values.
"""

import gc
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.errors import CheckpointError
from mindformers_ckpt.formats.extra_tensors import is_optimizer_state
from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.layout.shard import Shard
from mindformers_ckpt.runtimes.conventions import CONVENTIONS
from mindformers_ckpt.runtimes.runtime import Runtime, WeightCopy

_SAMPLE_ELEMENTS = 256
_MASTER = re.compile(r"master|main_?(param|weight)|fp32_?(param|weight|copy)", re.IGNORECASE)
_MOMENTS = frozenset(kind for moment in CONVENTIONS.moments for kind in moment)


class _Pair(NamedTuple):
    """The local tensors of a `WeightCopy`."""

    name: str
    weight: Any
    copy: Any


def is_master_name(kind: str) -> bool:
    return _MASTER.search(kind) is not None and "grad" not in kind and "remainder" not in kind


def may_be_master(kind: str) -> bool:
    return kind not in _MOMENTS and "grad" not in kind


def live_objects(is_wanted: Callable[[type], bool]) -> list[Any]:
    """The process's objects of the wanted classes. A weight has no link to the optimizer that copied it."""
    objects = gc.get_objects()
    kinds = set(filter(is_wanted, set(map(type, objects))))
    return [one for one in objects if type(one) in kinds] if kinds else []


class Masters:
    """Build this before a load, while the copies still equal their weights."""

    def __init__(self, runtime: Runtime, candidates: Iterable[WeightCopy]) -> None:
        self._runtime, self._transfer = runtime, runtime.transfer
        by_kind: dict[str, dict[Hashable, _Pair]] = defaultdict(dict)  # a copy may be found in several ways
        for kind, name, weight, copy in candidates:
            try:
                own, local = runtime.inspect(name, weight, False)
                its, local_copy = runtime.inspect(f"{kind}.{name}", copy, False)
            except CheckpointError:
                if is_master_name(kind):
                    raise
                continue  # such as state that is quantized or swapped out
            dtypes = [DTYPES.get(runtime.dtype_name(traits[2])) for traits in (own, its)]
            if own[1] == its[1] and all(dtype and dtype.is_float for dtype in dtypes):
                by_kind[kind][name, self._transfer.storage_id(local_copy)] = _Pair(name, local, local_copy)
        pairs = {kind: list(own.values()) for kind, own in by_kind.items()}
        self._masters = {kind: own for kind, own in pairs.items() if is_master_name(kind) or self._are_copies(own)}

    def refresh(self, report: LoadReport, shards: Sequence[Shard]) -> None:
        """A weight that is not among the shards is set by its module's own code, from other tensors."""
        if not self._masters:
            return
        loaded, held = set(report.loaded), {shard.name for shard in shards}
        filled = loaded.union(report.refreshed_masters)
        has_optimizer = any(shard.name in loaded for shard in shards if is_optimizer_state(shard.name, shard.role))
        for kind, pairs in self._masters.items():
            if has_optimizer and not is_master_name(kind) and all(map(self._is_like_its_weight, pairs)):
                continue  # such as the first weights, which a penalty pulls towards, and which a resume has to leave
            for name, weight, copy in pairs:
                if f"{kind}.{name}" not in filled and (name in filled or name not in held):
                    values = self._transfer.to_array(weight)
                    assert values is not None
                    self._transfer.copy_in([copy], [values.astype(self._dtype(copy))])
                    report.refreshed_masters.append(f"{kind}.{name}")

    def _are_copies(self, pairs: list[_Pair]) -> bool:
        """Zeros prove nothing, since a bias and its momentum both start there."""
        has_evidence = False
        for _, weight, copy in pairs:
            if not (self._transfer.has_values(weight) and self._transfer.has_values(copy)):
                return False
            ours, theirs = self._sample(weight), self._sample(copy)
            limits = ml_dtypes.finfo(self._dtype(weight))
            if not np.allclose(ours, theirs, rtol=float(limits.eps), atol=float(limits.tiny), equal_nan=True):
                return False
            has_evidence |= bool(ours.any())
        return has_evidence

    def _is_like_its_weight(self, pair: _Pair) -> bool:
        """A master has a reason to exist: another dtype, or another device."""
        devices = {str(getattr(one, "device", "")) for one in (pair.weight, pair.copy)}
        return len(devices) == 1 and self._dtype(pair.weight) == self._dtype(pair.copy)

    def _sample(self, tensor: Any) -> Array:
        sample = np.empty(min(_SAMPLE_ELEMENTS, int(np.prod(tensor.shape))), self._dtype(tensor))
        if sample.size:
            self._transfer.copy_ranges_out([tensor], [0], [as_bytes(sample)])
        return sample.astype(np.float64)

    def _dtype(self, tensor: Any) -> "np.dtype[Any]":
        return DTYPES[self._runtime.dtype_name(tensor.dtype)].numpy
