"""The weighted mean of several checkpoints' tensors, slab by slab. Its memory does not grow with their number."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mindformers_ckpt.errors import DivergedError, MismatchError
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import DTYPES, ITEMSIZE, Array, as_bytes
from mindformers_ckpt.layout.finiteness import is_finite
from mindformers_ckpt.layout.writes import WriteItem
from mindformers_ckpt.offline import streaming
from mindformers_ckpt.offline.streaming import Origin, stream
from mindformers_ckpt.store.buffers import aligned_buffer
from mindformers_ckpt.threads import run_all, thread_count

_CHUNK_ELEMENTS = 1 << 17  # these stay in the processor's cache from one operation to the next
_AVERAGED = ("bfloat16", "float16", "float32", "float64", "complex64")


class Term(NamedTuple):
    """One step's tensor, and how much it counts."""

    origin: Origin
    weight: float


def can_be_averaged(dtype: str) -> bool:
    """Floats of eight bits cannot: they are quantised, and mean nothing without their scales."""
    return dtype in _AVERAGED


class Mean:
    """`terms` lists the newest step's tensor first. A tensor that cannot be averaged gets that one's values."""

    def __init__(self, terms: Mapping[str, Sequence[Term]]) -> None:
        self.unequal: set[str] = set()  # tensors that could not be averaged, and have turned out to differ
        self._terms = terms
        self._sum, self._result = (aligned_buffer(2 * streaming.BATCH_BYTES) for _ in range(2))

    def slabs(self, items: Iterable[WriteItem]) -> Iterator[tuple[object, list[Array]]]:
        """What `stream` would give. The steps are read in turn, so that the slabs stay large however many there are."""
        wanted = (
            ((item, slab, number), slab, [term.origin])
            for item in items
            if item.box.size
            for terms in [self._terms[item.tensor.name]]
            for slab in item.box.slabs(streaming.BATCH_BYTES // max(ITEMSIZE[term.origin.dtype] for term in terms))
            for number, term in enumerate(terms)
        )
        for (item, slab, number), (values,) in stream(wanted):
            terms, dtype = self._terms[item.tensor.name], item.tensor.dtype
            if len(terms) == 1 and values.dtype.name == dtype:
                yield item, [values]
                continue
            mean: Array = np.ndarray(values.size, _working_dtype(terms), self._sum)
            if number == 0:
                np.copyto(mean, values.reshape(-1))
            elif can_be_averaged(dtype):
                _move_towards(
                    mean, values.reshape(-1), terms[number].weight / sum(t.weight for t in terms[: number + 1])
                )
            elif not np.array_equal(as_bytes(mean), as_bytes(values)):
                self._note_unequal(item, terms[number].origin)
            if number == len(terms) - 1:
                yield item, [self._finished(item, slab, mean)]

    def _finished(self, item: WriteItem, slab: Box, mean: Array) -> Array:
        name, dtype = item.tensor.name, item.tensor.dtype
        if can_be_averaged(dtype) and not is_finite(as_bytes(mean), mean.dtype.name):
            _mend(mean, slab, self._terms[name])
        if mean.dtype.name == dtype:
            return mean
        result: Array = np.ndarray(mean.size, DTYPES[dtype].numpy, self._result)
        copy_values(name, result, mean)
        return result

    def _note_unequal(self, item: WriteItem, origin: Origin) -> None:
        tensor = item.tensor
        if ITEMSIZE[tensor.dtype] == 1 and tensor.dtype != "bool" and len(tensor.shape) > 1:
            raise MismatchError(
                f"{tensor.name!r} is a {tensor.dtype} matrix that differs between the steps. Quantised weights cannot "
                "be averaged; if it is something else, leave it out with `exclude`",
                file=origin.source.path,
                tensor=tensor.name,
            )
        self.unequal.add(tensor.name)


def _working_dtype(terms: Sequence[Term]) -> "np.dtype[np.generic]":
    dtypes = {term.origin.dtype for term in terms}
    if not all(map(can_be_averaged, dtypes)):
        return DTYPES[terms[0].origin.dtype].numpy
    return np.dtype(next((wide for wide in ("complex64", "float64") if wide in dtypes), "float32"))


def _move_towards(mean: Array, values: Array, share: float) -> None:
    """A running mean. Unlike a sum that is divided, it leaves a value that all steps agree on exactly as it is."""

    def move(start: int, end: int) -> None:
        scratch = np.empty(min(_CHUNK_ELEMENTS, end - start), mean.dtype)
        with np.errstate(all="ignore"):  # `_mend` sees to that
            for first in range(start, end, _CHUNK_ELEMENTS):
                part = mean[first : min(first + _CHUNK_ELEMENTS, end)]
                gap, other = scratch[: len(part)], values[first : first + len(part)]
                if other.dtype != mean.dtype:
                    gap[:], other = other, gap
                np.subtract(part, other, out=gap)
                gap *= share
                part -= gap

    if len(mean) <= _CHUNK_ELEMENTS or (threads := thread_count(spare_cores=1)) == 1:
        move(0, len(mean))
        return
    each = _CHUNK_ELEMENTS * -(-len(mean) // (threads * _CHUNK_ELEMENTS))
    run_all(partial(move, start, min(start + each, len(mean))) for start in range(0, len(mean), each))


def _mend(mean: Array, slab: Box, terms: Sequence[Term]) -> None:
    """Work out again the elements that are not finite. An infinity that all steps share, as in a mask, stays."""
    wrong, total = ~np.isfinite(mean), sum(term.weight for term in terms)
    mean[wrong] = 0
    for term in terms:
        values = np.empty(slab.shape, DTYPES[term.origin.dtype].numpy)
        term.origin.source.fill(term.origin.requests(slab, values))
        own = values.reshape(-1)[wrong].astype(mean.dtype)
        if term is terms[0]:
            first, culprit = own, term
        elif (np.isinf(own) & (own != first)).any() or np.isnan(own).any():
            culprit = term
        with np.errstate(all="ignore"):
            is_shared = (own == first) | (np.isfinite(own) & np.isfinite(first))
            mean[wrong] = np.where(np.isinf(first), first, mean[wrong] + own * (term.weight / total))
        if not is_shared.all():
            source, name = culprit.origin.source, culprit.origin.name
            raise DivergedError(
                f"{name!r} in {source.path} is not finite, so the mean would not be. Choose other steps, or leave "
                "that weight out with `exclude`",
                step=source.step,
                file=source.path,
                tensor=name,
            )
