"""Copies between a card and host memory, on the current stream, that have ended by the time they return.

Each copy costs about as much as moving 100 KB. So small tensors are joined on the card, and cross together. A strided
tensor crosses a block at a time, so that it needs no second copy of itself on the card.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host.blocks import BLOCK_BYTES, strided_blocks
from mindformers_ckpt.runtimes.host.transfer import Range
from mindformers_ckpt.store.buffers import in_batches

SMALL_BYTES = 64 << 10
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_Pair = tuple[Any, Array]  # a tensor, and as many flat bytes in host memory


def copy_to_host(ranges: Sequence[Range]) -> None:
    for device, own in by_device(ranges).items():
        with working_on(device):
            small: list[_Pair] = []
            for block, buffer in _blocks(own):
                if len(buffer) < SMALL_BYTES:
                    small.append((block, buffer))
                else:
                    torch.from_numpy(buffer).copy_(_bytes_of(block.contiguous()), non_blocking=True)
            for batch in _joinable(small):
                data = _bytes_of(_flatten_dense_tensors([block for block, _ in batch]).contiguous()).cpu().numpy().data
                end = 0
                for _, buffer in batch:
                    buffer.data[:] = data[end : (end := end + len(buffer))]


def copy_to_device(ranges: Sequence[Range]) -> None:
    """Overwrite the tensors in place, so that every alias of a parameter sees the new values."""
    for device, own in by_device(ranges).items():
        with working_on(device):
            small: list[_Pair] = []
            for block, data in _blocks(own):
                if len(data) < SMALL_BYTES:
                    small.append((block, data))
                elif block.is_contiguous():
                    _bytes_of(block).copy_(torch.from_numpy(data), non_blocking=True)
                else:
                    block.copy_(
                        torch.from_numpy(data).to(device, non_blocking=True).view(block.dtype).view(block.shape)
                    )
            for batch in _joinable(small):
                _upload_together(batch)


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Make a card this thread's own, and afterwards wait for its current stream.

    Even after an interrupt, no copy is then left in flight into memory that the caller will reuse.
    """
    with on_card(device), torch.no_grad():
        try:
            yield
        finally:
            wait_for(device)


def on_card(device: torch.device) -> Any:
    """A context in which nothing falls back on card 0, the current device of every new thread."""
    return nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)


def wait_for(device: torch.device, stream: Any = None) -> None:
    """Wait for the work that is queued on a stream, by default the current one. Raise if the card has failed.

    After an operator has failed, torch_npu drops all later work. A wait for an event then never ends, and one for the
    stream may succeed. So the event serves only as proof that the stream has done its work.
    """
    if device.type == "cpu":
        return
    module = torch.get_device_module(device)
    stream = stream or module.current_stream(device)
    if device.type != "npu":
        stream.synchronize()
        return
    proof = stream.record_event()
    stream.synchronize()
    if not proof.query():
        module.synchronize(device)  # which raises the operator's error, unless the job has caught that already
        raise RuntimeError(f"{device} does no more work, because an earlier operator has failed on it")


def words_of(tensor: torch.Tensor) -> Any:
    """A flat view of a contiguous tensor as 32-bit words."""
    return tensor.view(-1).view(torch.int32)


def by_device(ranges: Sequence[Range]) -> dict[Any, list[Range]]:
    found = defaultdict(list)
    for one in ranges:
        found[one.tensor.device].append(one)
    return found


def _blocks(ranges: Sequence[Range]) -> Iterator[_Pair]:
    """Views that make up the ranges, each with its part of the buffer."""
    for tensor, start, buffer in ranges:
        if not len(buffer):
            continue
        if len(buffer) == tensor.nbytes <= BLOCK_BYTES:
            yield tensor, buffer
        elif tensor.is_contiguous():
            yield _bytes_of(tensor)[start : start + len(buffer)], buffer
        else:
            used = 0
            for block in strided_blocks(tensor, start // tensor.itemsize, (start + len(buffer)) // tensor.itemsize):
                yield block, buffer[used : used + block.nbytes]
                used += block.nbytes
            if used < len(buffer):  # the range ends within an element
                (last,) = strided_blocks(tensor, index := (start + used) // tensor.itemsize, index + 1)
                yield _bytes_of(last)[: len(buffer) - used], buffer[used:]


def _bytes_of(contiguous: Any) -> Any:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def _joinable(pairs: Sequence[_Pair]) -> Iterator[list[_Pair]]:
    """Batches of one dtype."""
    alike: dict[Any, list[tuple[_Pair, int]]] = defaultdict(list)
    for pair in pairs:
        alike[pair[0].dtype].append((pair, len(pair[1])))
    for members in alike.values():
        yield from in_batches(members, BLOCK_BYTES)


def _upload_together(batch: Sequence[_Pair]) -> None:
    # As integers, since CUDA's joined copy lacks some dtypes, and converts others, which changes a NaN's bits.
    targets = [block.view(_INTEGERS[block.itemsize]) for block, _ in batch]
    joined = torch.from_numpy(np.concatenate([data for _, data in batch])).to(targets[0].device)
    torch._foreach_copy_(targets, _unflatten_dense_tensors(joined.view(targets[0].dtype), targets))
