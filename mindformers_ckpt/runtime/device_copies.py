"""Copies between an accelerator and host memory, on MindSpore's device-neutral API."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np

from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.storage.buffers import ALIGNMENT, aligned_buffer

_MINDSPORE_DTYPES = {"bfloat16": ms.bfloat16, "float8_e4m3fn": ms.float8_e4m3fn, "float8_e5m2": ms.float8_e5m2}
_FLOAT8 = (ms.float8_e4m3fn, ms.float8_e5m2)


def has_accelerator() -> bool:
    return bool(ms.get_context("device_target") != "CPU")


def allocate(nbytes: int) -> Array:
    """Pinned where there is a device, so that copies need not block."""
    if not has_accelerator():
        return aligned_buffer(nbytes)
    pinned: Array = ms.mint.empty((nbytes + ALIGNMENT,), dtype=ms.uint8, pin_memory=True).asnumpy()
    start = -pinned.ctypes.data % ALIGNMENT
    return pinned[start : start + nbytes]


def over(array: Array) -> Any:
    """A host tensor that is the array's own memory. MindSpore does not know ml_dtypes' types."""
    if (dtype := _MINDSPORE_DTYPES.get(array.dtype.name)) is None:
        return ms.Tensor.from_numpy(array)
    return ms.Tensor.from_numpy(array.view(f"u{array.itemsize}")).view(dtype)


def copy_to_host(tensors: Sequence[Any], buffers: Sequence[Array]) -> None:
    if not tensors:
        return
    if _queued_copies_arrive():
        _wait_for(_queue_copies(tensors, buffers))
        return
    for tensor, buffer in zip(tensors, buffers, strict=True):
        buffer[:] = as_bytes(_copyable(tensor).asnumpy())


def start_copy_to_host(tensors: Sequence[Any], buffers: Sequence[Array]) -> Callable[[], None]:
    """On a side stream, so that the copies run beside the next forward pass."""
    if not (tensors and has_accelerator() and _queued_copies_arrive()):
        copy_to_host(tensors, buffers)
        return lambda: None
    stream, copied = _side_stream(), ms.runtime.Event()
    stream.wait_stream(ms.runtime.current_stream())
    with ms.runtime.StreamCtx(stream):
        in_use = [*tensors, *_queue_copies(tensors, buffers)]
        copied.record(stream)

    def finish() -> None:
        copied.synchronize()
        in_use.clear()

    return finish


def copy_to_device(tensors: Sequence[Any], arrays: Sequence[Array]) -> None:
    """In place and whole, so that every alias of a parameter sees it."""
    sources = [_copyable(over(array)) for array in arrays]
    with ms._no_grad():
        for tensor, source in zip(tensors, sources, strict=True):
            _copyable(tensor).copy_(source, non_blocking=True)
    _wait_for(sources)


def _copyable(tensor: Any) -> Any:
    return tensor.view(ms.uint8) if tensor.dtype in _FLOAT8 else tensor


def _queue_copies(tensors: Sequence[Any], buffers: Sequence[Array]) -> list[Any]:
    targets = []
    with ms._no_grad():
        for tensor, buffer in zip(tensors, buffers, strict=True):
            if len(buffer):
                source = _copyable(tensor)
                target = ms.Tensor.from_numpy(buffer).view(source.dtype).reshape(source.shape)
                target.copy_(source if source.is_contiguous() else source.contiguous(), non_blocking=True)
                targets.append(target)
    return targets


def _wait_for(host_tensors: Sequence[Any]) -> None:
    if host_tensors:
        host_tensors[-1].data_ptr()  # drains the queue of operators that are not yet launched
        if has_accelerator():
            ms.runtime.current_stream().synchronize()


@cache
def _side_stream() -> Any:
    return ms.runtime.Stream()


@cache
def _queued_copies_arrive() -> bool:
    """Found by trying: a runtime that moved the host tensor instead would leave the buffer as it was."""
    pattern, buffer = np.arange(256, dtype=np.float32), allocate(1024)
    buffer[:] = 0
    try:
        _wait_for(_queue_copies([ms.Tensor(pattern) * 1], [buffer]))
    except (RuntimeError, TypeError, ValueError):
        return False
    return np.array_equal(buffer, as_bytes(pattern))
