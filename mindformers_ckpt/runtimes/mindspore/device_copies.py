"""Copies between an accelerator and host memory that have ended by the time they return.

Any view operator would move a host tensor to the card. So the host side of a copy is shaped in NumPy, and the
card side is viewed as integers of the same width, which both know. A view that changes the width crashes
MindSpore on a scalar.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host.transfer import Range
from mindformers_ckpt.runtimes.mindspore import pinned_memory
from mindformers_ckpt.runtimes.mindspore.pinned_memory import has_accelerator

STAGING_BYTES = 16 << 20  # the most that one call pins, for buffers that are not pinned themselves
_SLOT_ALIGNMENT = 16
_INTEGERS = {1: (ms.uint8, np.uint8), 2: (ms.int16, np.int16), 4: (ms.int32, np.int32), 8: (ms.int64, np.int64)}


def copy_to_host(ranges: Iterable[Range]) -> None:
    direct, staged = _by_route(ranges)
    _run(queue_to_host, direct)
    for batch in _staging_batches(staged):
        _run(queue_to_host, [slot for _, slot in batch])
        for buffer, slot in batch:
            buffer[:] = slot.buffer[: len(buffer)]


def copy_to_device(ranges: Sequence[Range]) -> None:
    """Overwrite the tensors in place, so that every alias of a parameter sees the new values."""
    direct, staged = _by_route(one for one in ranges if one.tensor.is_contiguous())
    # A strided tensor has no flat view through which to write a part of it.
    _run(_queue_to_device, direct + [one for one in ranges if not one.tensor.is_contiguous()])
    for batch in _staging_batches(staged):
        for buffer, slot in batch:
            slot.buffer[:] = buffer
        _run(_queue_to_device, [slot for _, slot in batch])


def queue_to_host(one: Range) -> None:
    """Only queue the copy, on the current stream."""
    on_device, on_host = _both_sides(one)
    on_host.copy_(on_device if on_device.is_contiguous() else on_device.contiguous(), non_blocking=True)


def _queue_to_device(one: Range) -> None:
    on_device, on_host = _both_sides(one)
    on_device.copy_(on_host, non_blocking=True)


def _run(queue: Callable[[Range], None], ranges: Sequence[Range]) -> None:
    """Even after an interrupt, no copy is left in flight into memory that the caller will reuse."""
    if not ranges:
        return
    try:
        for one in ranges:
            queue(one)
        _wait_for_stream(ranges[0].tensor)
    except BaseException:
        _wait_for_stream(ranges[0].tensor)
        raise


def _wait_for_stream(tensor: Any) -> None:
    if has_accelerator():
        ms.runtime.current_stream().synchronize()
    else:
        tensor.data_ptr()  # the CPU has no streams, but this waits for every queued operator


def _both_sides(one: Range) -> tuple[Any, Any]:
    tensor, width = one.tensor, one.tensor.itemsize
    device_type, host_type = _INTEGERS[width]
    on_device, values = tensor.view(device_type), one.buffer.view(host_type)
    if values.size != tensor.size:
        return _elements(on_device, one.start // width, values.size), ms.from_numpy(values)
    return on_device, ms.from_numpy(values.reshape(tensor.shape))


def _elements(tensor: Any, first: int, count: int) -> Any:
    if not tensor.is_contiguous():  # gather only the rows that hold the elements
        row = tensor.size // tensor.shape[0]
        top, bottom = first // row, -(-(first + count) // row)
        tensor, first = tensor.narrow(0, top, bottom - top).contiguous(), first % row
    return tensor.view(-1).narrow(0, first, count)


def _by_route(ranges: Iterable[Range]) -> tuple[list[Range], list[Range]]:
    """Separate the ranges that can be copied as they are from those that pass through a staging buffer."""
    direct: list[Range] = []
    staged: list[Range] = []
    needs_pinning = has_accelerator()
    for one in ranges:
        if len(one.buffer):
            is_reachable = not needs_pinning or pinned_memory.is_pinned(one.buffer)
            (direct if is_reachable and not len(one.buffer) % one.tensor.itemsize else staged).append(one)
    return direct, staged


def _staging_batches(ranges: Sequence[Range]) -> Iterator[list[tuple[Array, Range]]]:
    """Pair each part of the callers' buffers with a slot of whole elements in one reused staging buffer."""
    if not ranges:
        return
    needed = sum(_round_up(len(one.buffer), _SLOT_ALIGNMENT) for one in ranges)
    staging = pinned_memory.allocate(min(needed, STAGING_BYTES))
    batch: list[tuple[Array, Range]] = []
    used = 0
    for tensor, start, buffer in ranges:
        for done in range(0, len(buffer), STAGING_BYTES):
            part = buffer[done : done + STAGING_BYTES]
            size = _round_up(len(part), tensor.itemsize)
            if used + size > len(staging):
                yield batch
                batch, used = [], 0
            batch.append((part, Range(tensor, start + done, staging[used : used + size])))
            used += _round_up(size, _SLOT_ALIGNMENT)
    yield batch


def _round_up(nbytes: int, unit: int) -> int:
    return nbytes + -nbytes % unit
