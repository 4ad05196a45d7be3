"""A source that restates each request as requests on another source."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import DTYPES, as_bytes
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.reads import Request

SLAB_ELEMENTS = 1 << 20  # of a result that is worked out from temporary arrays
_BATCH_BYTES = 16 << 20  # of such arrays


class Derived(NamedTuple):
    """For what no view of the destination can express: read into temporary arrays, then call `finish`."""

    inputs: list[Request]
    finish: Callable[..., object]  # takes the arrays


class View(Source):
    """Requests that it makes of `inner` are for plain tensors, with no padding and no per-rank fusing."""

    def __init__(self, inner: Source) -> None:
        self.inner = inner
        self.format, self.location = inner.format, inner.location

    @abstractmethod
    def restate(self, request: Request) -> Iterator[Request | Derived]: ...

    def fill(self, requests: Iterable[Request], *, shared: bool = False) -> None:
        reads: list[Request] = []
        pending: list[Derived] = []
        held = 0
        for step in (step for request in requests if request.out.size for step in self.restate(request)):
            if isinstance(step, Request):
                reads.append(step)
                continue
            reads += step.inputs
            pending.append(step)
            held += sum(request.out.nbytes for request in step.inputs)
            if held >= _BATCH_BYTES:
                self._carry_out(reads, pending, shared)
                reads, pending, held = [], [], 0
        self._carry_out(reads, pending, shared)

    @property
    def bytes_read(self) -> int:
        return self.inner.bytes_read

    def check_files(self, *, optimizer: bool = True, part: int = 0, parts: int = 1) -> None:
        self.inner.check_files(optimizer=False, part=part, parts=parts)

    def weights_digest(self) -> str:
        return self.inner.weights_digest()

    def _carry_out(self, reads: list[Request], pending: list[Derived], shared: bool) -> None:
        self.inner.fill((stored for request in reads for stored in self.inner.as_stored(request)), shared=shared)
        for inputs, finish in pending:
            finish(*(request.out for request in inputs))


def as_plain(info: TensorInfo) -> TensorInfo:
    """Describe a tensor without its repeats and padding, but with the parts that it is made of."""
    packing = info.packing and Packing(info.packing.dim, info.packing.parts, info.packing.heads, 1)
    return TensorInfo(info.dtype, info.plain_shape, info.role, packing)


def are_equal(source: Source, pair: Mapping[str, TensorInfo]) -> bool:
    """Whether the first of two tensors is the second, bit for bit, once that has been cast to the first's dtype."""
    first, second = pair.values()
    if first.plain_shape != second.plain_shape:
        return False
    for slab in Box.whole(first.plain_shape).slabs(4 * SLAB_ELEMENTS):
        ours, theirs = (temporary(name, slab, DTYPES[info.dtype].numpy) for name, info in pair.items())
        source.fill([ours, theirs])
        if not np.array_equal(as_bytes(ours.out), as_bytes(theirs.out.astype(ours.out.dtype, copy=False))):
            return False
    return True


def temporary(name: str, box: Box, dtype: Any) -> Request:
    return Request(name, box, np.empty(box.shape, dtype))
