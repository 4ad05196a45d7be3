"""Copies between a card and host memory, on the current stream, that have ended by the time they return.

Each copy costs about as much as moving 100 KB. So small tensors are joined on the card, and cross together.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host.transfer import Range

SMALL_BYTES = 64 << 10
JOINED_BYTES = 8 << 20  # the most card memory that joining takes
_POLL_SECONDS = 0.001
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_Pair = tuple[Any, Array]  # a tensor, and as many flat bytes in host memory


def copy_to_host(ranges: Sequence[Range]) -> None:
    small: list[_Pair] = []
    with _waiting_for(one.tensor for one in ranges):
        for tensor, start, buffer in ranges:
            if len(buffer) >= SMALL_BYTES:
                torch.from_numpy(buffer).copy_(_bytes_of(tensor, start, len(buffer)), non_blocking=True)
            elif len(buffer):
                small.append(
                    (tensor if len(buffer) == tensor.nbytes else _bytes_of(tensor, start, len(buffer)), buffer)
                )
        for batch in _batches(small):
            joined = _flatten_dense_tensors([tensor for tensor, _ in batch])
            data, end = _bytes_of(joined, 0, joined.nbytes).cpu().numpy().data, 0
            for _, buffer in batch:
                buffer.data[:] = data[end : (end := end + len(buffer))]


def copy_to_device(ranges: Sequence[Range]) -> None:
    """Overwrite the tensors in place, so that every alias of a parameter sees the new values."""
    small: list[_Pair] = []
    with _waiting_for(one.tensor for one in ranges):
        for tensor, start, data in ranges:
            if tensor.nbytes == len(data) < SMALL_BYTES:
                small.append((tensor, data))
            elif tensor.is_contiguous():
                _bytes_of(tensor, start, len(data)).copy_(torch.from_numpy(data), non_blocking=True)
            else:
                tensor.copy_(torch.from_numpy(data).to(tensor.device).view(tensor.dtype).view(tensor.shape))
        for batch in _batches(small):
            # As integers, since CUDA's joined copy lacks some dtypes, and converts others, which changes a NaN's bits.
            targets = [tensor.view(_INTEGERS[tensor.itemsize]) for tensor, _ in batch]
            joined = torch.from_numpy(np.concatenate([data for _, data in batch])).to(targets[0].device)
            torch._foreach_copy_(targets, _unflatten_dense_tensors(joined.view(targets[0].dtype), targets))


def wait_for(device: Any, stream: Any = None) -> None:
    """Wait for the work that is queued on a stream, by default the current one, and not for any other."""
    module = torch.get_device_module(device)
    (event := module.Event()).record(stream or module.current_stream(device))
    event.synchronize()


def sleep_until(event: Any) -> None:
    """For a thread beside training. The event's own wait would spin on a core."""
    while not event.query():
        time.sleep(_POLL_SECONDS)


def words_of(tensor: Any) -> Any:
    """A flat view of a contiguous tensor as 32-bit words."""
    return tensor.view(-1).view(torch.int32)


@contextmanager
def _waiting_for(tensors: Iterable[Any]) -> Iterator[None]:
    """Even after an interrupt, no copy is left in flight into memory that the caller will reuse."""
    devices = {tensor.device for tensor in tensors}
    try:
        with torch.no_grad():
            yield
    finally:
        for device in devices:
            wait_for(device)


def _bytes_of(tensor: Any, start: int, count: int) -> Any:
    """A view of some of the row-major bytes, or a copy of them if the tensor is strided."""
    data = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return data if count == tensor.nbytes else data[start : start + count]


def _batches(pairs: Sequence[_Pair]) -> Iterator[list[_Pair]]:
    """Tensors that can be joined have one device and one dtype."""
    alike: dict[tuple[Any, Any], list[_Pair]] = defaultdict(list)
    for pair in pairs:
        alike[pair[0].device, pair[0].dtype].append(pair)
    for members in alike.values():
        first, used = 0, 0
        for number, (_, buffer) in enumerate(members):
            if used + len(buffer) > JOINED_BYTES:
                yield members[first:number]
                first, used = number, 0
            used += len(buffer)
        yield members[first:]
