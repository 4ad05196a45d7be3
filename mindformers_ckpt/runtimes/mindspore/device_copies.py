"""Copies between an accelerator and host memory that have ended by the time they return.

Any view operator would move a host tensor to the card. So the host side of a copy is shaped in NumPy, and the
card side is viewed as integers of the same width, which both know. A view that changes the width crashes
MindSpore on a scalar.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host import blocks, cann
from mindformers_ckpt.runtimes.host.transfer import Range
from mindformers_ckpt.runtimes.mindspore import pinned_memory
from mindformers_ckpt.runtimes.mindspore.pinned_memory import has_accelerator

STAGING_BYTES = 16 << 20  # the most that one call pins, for buffers that are not pinned themselves
_SLOT_ALIGNMENT = 16
_INTEGERS = {1: (ms.uint8, np.uint8), 2: (ms.int16, np.int16), 4: (ms.int32, np.int32), 8: (ms.int64, np.int64)}


def copy_to_host(ranges: Iterable[Range]) -> None:
    direct, staged = _by_route(ranges)
    _run(_queue_to_host, direct)
    for batch in _staging_batches(staged):
        _run(_queue_to_host, [slot for _, slot in batch])
        for buffer, slot in batch:
            buffer[:] = slot.buffer[: len(buffer)]


def copy_to_device(ranges: Sequence[Range]) -> None:
    """Overwrite the tensors in place, so that every alias of a parameter sees the new values."""
    direct, staged = _by_route(ranges)
    _run(_queue_to_device, direct)
    for batch in _staging_batches(staged):
        for buffer, slot in batch:
            slot.buffer[:] = buffer
        _run(_queue_to_device, [slot for _, slot in batch])


def wait_for_card() -> None:
    """Wait for the current stream, and raise if anything on it has failed.

    `synchronize` alone only logs a kernel's fault, after which the buffers hold old bytes. A blocking copy raises it.
    """
    ms.from_numpy(np.empty(1, np.int32)).copy_(_word_on_card())
    ms.runtime.current_stream().synchronize()


@cache
def _word_on_card() -> Any:
    word = ms.mint.empty((1,), dtype=ms.int32)
    word.data_ptr()  # raises here, where nothing is cached yet, if MindSpore has dropped the allocation
    return word


def _queue_to_host(on_device: Any, on_host: Any, scratch: Any) -> None:
    if not on_device.is_contiguous():
        on_device = _shaped_like(on_device, scratch).copy_(on_device)
    on_host.copy_(on_device, non_blocking=True)


def _queue_to_device(on_device: Any, on_host: Any, scratch: Any) -> None:
    if on_device.is_contiguous():
        on_device.copy_(on_host, non_blocking=True)
    else:
        on_device.copy_(_shaped_like(on_device, scratch).copy_(on_host, non_blocking=True))


def _run(queue: Callable[[Any, Any, Any], None], ranges: Sequence[Range]) -> None:
    """Even after an interrupt or an error, no copy is left in flight into memory that the caller will reuse."""
    if not ranges:
        return
    try:
        scratch = _scratch_for(ranges)
        for one in ranges:
            for on_device, on_host in _both_sides(one):
                queue(on_device, on_host, scratch)
        _wait_for_copies(ranges[0].tensor)
    except BaseException:
        _wait_for_copies(ranges[0].tensor)
        raise


def _scratch_for(ranges: Sequence[Range]) -> Any:
    """Card memory for one strided block at a time. Temporary copies would pile up in MindSpore's queue."""
    largest = max((len(one.buffer) for one in ranges if not one.tensor.is_contiguous()), default=0)
    nbytes = _round_up(min(largest, blocks.BLOCK_BYTES), _SLOT_ALIGNMENT)
    return ms.mint.empty((nbytes,), dtype=ms.uint8) if nbytes else None


def _shaped_like(block: Any, scratch: Any) -> Any:
    return scratch.view(block.dtype).narrow(0, 0, block.size).view(block.shape)


def _wait_for_copies(tensor: Any) -> None:
    if has_accelerator():
        wait_for_card()
    else:
        tensor.data_ptr()  # the CPU has no streams, but this waits for every queued operator


def _both_sides(one: Range) -> Iterator[tuple[Any, Any]]:
    """Views of the range on the card and on the host, in pairs of one shape. A strided tensor's are small."""
    tensor, width = one.tensor, one.tensor.itemsize
    device_type, host_type = _INTEGERS[width]
    on_device, values, first = tensor.view(device_type), one.buffer.view(host_type), one.start // width
    if not tensor.is_contiguous():
        for block in blocks.strided_blocks(on_device, first, first + values.size):
            yield block, ms.from_numpy(values[: block.size].reshape(block.shape))
            values = values[block.size :]
    elif values.size == tensor.size:
        yield on_device, ms.from_numpy(values.reshape(tensor.shape))
    else:
        yield on_device.view(-1).narrow(0, first, values.size), ms.from_numpy(values)


def _by_route(ranges: Iterable[Range]) -> tuple[list[Range], list[Range]]:
    """Separate the ranges that can be copied as they are from those that pass through a staging buffer."""
    direct: list[Range] = []
    staged: list[Range] = []
    needs_pinning = has_accelerator()
    for one in ranges:
        if len(one.buffer):
            is_reachable = not needs_pinning or cann.is_pinned(one.buffer)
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
