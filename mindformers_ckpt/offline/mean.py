"""The weighted mean of several checkpoints' tensors, slab by slab. Its memory does not grow with their number."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeVar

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
from mindformers_ckpt.threads import run_all

_CHUNK_ELEMENTS = 1 << 18  # these stay in the processor's cache from one operation to the next
_TASK_CHUNKS = 4
_READERS = 3  # far more is read than written, and one batch is too little to keep a store busy
_T = TypeVar("_T")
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

    def slabs(self, items: Iterable[WriteItem]) -> Generator[tuple[object, list[Array]], None, None]:
        """What `stream` would give. The steps are read in turn, so that the slabs stay large however many there are."""
        wanted = (
            ((item, slab), slab, [term.origin])
            for item in items
            if item.box.size
            for terms in [self._terms[item.tensor.name]]
            for slab in item.box.slabs(streaming.BATCH_BYTES // max(ITEMSIZE[term.origin.dtype] for term in terms))
            for term in terms
        )
        with closing(stream(wanted, _READERS)) as slabs:
            for (item, slab), (newest,) in slabs:
                terms, others = self._terms[item.tensor.name], (values.reshape(-1) for _, (values,) in slabs)
                if len(terms) == 1 and newest.dtype == DTYPES[item.tensor.dtype].numpy:
                    yield item, [newest]
                elif can_be_averaged(item.tensor.dtype):
                    yield item, [self._mean(item, slab, newest.reshape(-1), others)]
                else:
                    (kept := self._sum[: newest.nbytes])[:] = as_bytes(newest)
                    for term, values in zip(terms[1:], others, strict=False):
                        if not np.array_equal(kept, as_bytes(values)):
                            self._note_unequal(item, term.origin)
                    yield item, [kept]

    def _mean(self, item: WriteItem, slab: Box, newest: Array, others: Iterator[Array]) -> Array:
        """A slab that all steps agree on, such as a frozen weight's, is not divided, and so keeps every bit."""
        name, terms = item.tensor.name, self._terms[item.tensor.name]
        dtypes, wanted = {term.origin.dtype for term in terms}, DTYPES[item.tensor.dtype].numpy
        wide = next((dtype for dtype in ("complex64", "float64") if dtype in dtypes), "float32")
        total: Array = np.ndarray(len(newest), wide, self._sum)
        result: Array = total if wanted == wide else np.ndarray(len(newest), wanted, self._result)
        _in_chunks(np.copyto, total, newest)
        heaviest, is_sum = max(term.weight for term in terms), False
        weight = terms[0].weight / heaviest
        for term, values in zip(terms[1:], others, strict=False):
            if is_sum or not _are_equal(total, values):
                _in_chunks(partial(_add, 1 if is_sum else weight, term.weight / heaviest), total, values)
                is_sum = True
            weight += term.weight / heaviest
        if not all(_in_chunks(partial(_finish, name, weight if is_sum else 1), total, result)):
            _mend(total, slab, terms)
            _in_chunks(partial(_finish, name, 1), total, result)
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


def _in_chunks(work: Callable[[Array, Array], _T], one: Array, other: Array) -> list[_T]:
    """Call `work` with matching parts of two flat arrays, on every core."""

    def run(starts: range) -> list[_T]:
        with np.errstate(all="ignore"):  # `_mend` sees to that
            return [work(one[at : at + _CHUNK_ELEMENTS], other[at : at + _CHUNK_ELEMENTS]) for at in starts]

    if len(starts := range(0, len(one), _CHUNK_ELEMENTS)) == 1:
        return run(starts)
    shares = (partial(run, starts[first : first + _TASK_CHUNKS]) for first in range(0, len(starts), _TASK_CHUNKS))
    return [result for results in run_all(shares) for result in results]


def _are_equal(total: Array, values: Array) -> bool:
    """The first few values nearly always settle it."""
    return bool((total[:16] == values[:16].astype(total.dtype)).all()) and all(
        _in_chunks(lambda one, other: (one == other.astype(one.dtype, copy=False)).all(), total, values)
    )


def _add(own_weight: float, weight: float, total: Array, values: Array) -> None:
    values = values.astype(total.dtype, copy=False)
    if own_weight != 1:
        total *= own_weight
    total += values if weight == 1 else values * weight


def _finish(name: str, divisor: float, total: Array, result: Array) -> bool:
    """Returns whether the mean is finite."""
    if divisor != 1:
        total /= divisor
    if result.dtype != total.dtype:
        copy_values(name, result, total)
    return is_finite(total.view(np.uint8), total.dtype.name)


def _mend(mean: Array, slab: Box, terms: Sequence[Term]) -> None:
    """Work out again the elements that are not finite. An infinity that all steps share, as in a mask, stays."""
    wrong, total = ~np.isfinite(mean), sum(term.weight for term in terms)
    exact = np.zeros(wrong.sum(), np.promote_types(mean.dtype, "float64"))
    for term in terms:
        values = np.empty(slab.shape, DTYPES[term.origin.dtype].numpy)
        term.origin.source.fill(term.origin.requests(slab, values))
        own = values.reshape(-1)[wrong].astype(exact.dtype)
        if term is terms[0]:
            first, culprit = own, term
        elif (np.isinf(own) & (own != first)).any() or np.isnan(own).any():
            culprit = term
        with np.errstate(all="ignore"):
            is_shared = (own == first) | (np.isfinite(own) & np.isfinite(first))
            exact = np.where(np.isinf(first), first, exact + own * (term.weight / total))
        if not is_shared.all():
            source, name = culprit.origin.source, culprit.origin.name
            raise DivergedError(
                f"{name!r} in {source.path} is not finite, so the mean would not be. Choose other steps, or leave "
                "that weight out with `exclude`",
                step=source.step,
                file=source.path,
                tensor=name,
            )
    mean[wrong] = exact
