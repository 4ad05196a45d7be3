"""Copying tensors off a card on a side stream, beside the next step. `host/word_sums.py` explains the check.

`begin` only queues work, and waits for none of it. A tensor's version counter would be cheaper than the sums, but it
misses writes through `.data`, by a replayed graph, and by any kernel that is given a bare pointer.
"""

import time
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host import word_sums
from mindformers_ckpt.runtimes.host.word_sums import ROW_WORDS, SMALLEST_BYTES, WORD_BYTES
from mindformers_ckpt.runtimes.pytorch import device_copies, pinned_memory

_POLL_SECONDS = 0.001


class SideStreamCopy:
    """PyTorch's `DeviceOverlap`. It takes the tensors of one card."""

    def __init__(self) -> None:
        self._device: Any = None
        self._buffers: dict[int, Array] = {}  # as words
        self._checks: Any = None  # on the card: each tensor's column sums, row sums, and words after the last row
        self._copied: Any = None
        self._expected: dict[int, tuple[Array, list[Array]]] = {}

    def takes(self, tensor: Any, buffer: Array) -> bool:
        if len(buffer) < SMALLEST_BYTES or (len(buffer) | tensor.data_ptr()) % WORD_BYTES:
            return False
        self._device = self._device or tensor.device
        is_reachable = tensor.is_contiguous() and tensor.device == self._device and pinned_memory.is_pinned(buffer)
        return is_reachable and _sums_agree_with_the_host(self._device)

    def begin(self, copies: Mapping[int, tuple[Any, Array]]) -> None:
        module, side = torch.get_device_module(self._device), _side_stream(self._device)
        training = module.current_stream(self._device)
        self._buffers = {number: buffer.view(np.int32) for number, (_, buffer) in copies.items()}
        with torch.no_grad():
            sources = [tensor.view(-1).view(torch.int32) for tensor, _ in copies.values()]
            side.wait_stream(training)
            with module.stream(side):
                torch._foreach_copy_(list(map(torch.from_numpy, self._buffers.values())), sources, non_blocking=True)
            checks = []
            for words, (_, buffer) in zip(sources, copies.values(), strict=True):
                rows = word_sums.whole_rows(len(buffer))
                checks += [*_sums(words.as_strided((rows, ROW_WORDS), (ROW_WORDS, 1))), words[rows * ROW_WORDS :]]
            self._checks = torch.cat(checks)
        side.wait_stream(training)
        self._copied = module.Event()
        self._copied.record(side)

    def bytes_left(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def finish(self) -> None:
        if self._checks is None:
            return
        while not self._copied.query():  # the event's own wait would spin on a core
            time.sleep(_POLL_SECONDS)
        with torch.get_device_module(self._device).stream(_side_stream(self._device)):
            rest = self._checks.cpu().numpy()
        for number, words in self._buffers.items():
            rows = word_sums.whole_rows(words.nbytes)
            edge, last = rows * ROW_WORDS, ROW_WORDS + rows
            words[edge:] = rest[last : last + len(words) - edge]  # no sum covers these, so they were copied at once
            self._expected[number] = words[:edge], [rest[:ROW_WORDS], rest[ROW_WORDS:last]]
            rest = rest[last + len(words) - edge :]
        self._checks = None

    def cancel(self) -> None:
        if self._buffers:
            device_copies.wait_for(self._device, _side_stream(self._device))

    def is_intact(self, number: int) -> bool:
        return number not in self._buffers or word_sums.has_sums(*self._expected[number])


def _sums(matrix: Any) -> list[Any]:
    return [matrix.sum(0, dtype=torch.int32), matrix.sum(1, dtype=torch.int32)]


@cache
def _side_stream(device: Any) -> Any:
    return torch.get_device_module(device).Stream(device)


@cache
def _sums_agree_with_the_host(device: Any) -> bool:
    return word_sums.card_agrees_with_the_host(
        lambda words: [one.cpu().numpy() for one in _sums(torch.from_numpy(words).to(device))]
    )
