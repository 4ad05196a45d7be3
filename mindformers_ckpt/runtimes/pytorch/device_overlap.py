"""Copying tensors off a card on a side stream, beside the next step.

Those that fit are set aside in the card's spare memory. The others are copied from where they are, so the optimizer
waits for them, and `host/word_sums.py` explains how a change to one shows.

`begin` only queues work, and waits for none of it. A tensor's version counter would be cheaper than the sums, but it
misses writes through `.data`, by a replayed graph, and by any kernel that is given a bare pointer.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host import word_sums
from mindformers_ckpt.runtimes.host.word_sums import ROW_WORDS, SMALLEST_BYTES, WORD_BYTES
from mindformers_ckpt.runtimes.pytorch import device_copies, pinned_memory
from mindformers_ckpt.runtimes.pytorch.spare_memory import SetAside


class SideStreamCopy:
    """PyTorch's `DeviceOverlap`. It takes the tensors of one card."""

    def __init__(self) -> None:
        self._device: Any = None
        self._buffers: dict[int, Array] = {}  # as words
        self._checks: Any = None  # on the card: each tensor's column sums, row sums, and words after the last row
        self._copied: Any = None
        self._set_aside: SetAside | None = None
        self._nbytes = 0
        self._expected: dict[int, tuple[Array, list[Array]]] = {}

    def takes(self, tensor: Any, buffer: Array) -> bool:
        if len(buffer) < SMALLEST_BYTES or (len(buffer) | tensor.data_ptr()) % WORD_BYTES:
            return False
        self._device = self._device or tensor.device
        is_reachable = tensor.is_contiguous() and tensor.device == self._device and pinned_memory.is_pinned(buffer)
        return is_reachable and _sums_agree_with_the_host(self._device)

    def begin(self, copies: Mapping[int, tuple[Any, Array]]) -> None:
        self._set_aside, self._nbytes = SetAside(self._device), sum(len(buffer) for _, buffer in copies.values())
        with torch.no_grad():
            taken = self._set_aside.take(copies)
            if others := {number: copy for number, copy in copies.items() if number not in taken}:
                self._begin_in_place(others)
            self._set_aside.send(copies, _side_stream(self._device))

    def bytes_left(self) -> int:
        return self._nbytes

    def finish(self) -> None:
        if self._set_aside:
            self._set_aside.wait_until_taken()
        if self._checks is None:
            return
        device_copies.sleep_until(self._copied)
        with torch.get_device_module(self._device).stream(_side_stream(self._device)):
            rest = self._checks.cpu().numpy()
        for number, words in self._buffers.items():
            rows = word_sums.whole_rows(words.nbytes)
            edge, last = rows * ROW_WORDS, ROW_WORDS + rows
            words[edge:] = rest[last : last + len(words) - edge]  # no sum covers these, so they were copied at once
            self._expected[number] = words[:edge], [rest[:ROW_WORDS], rest[ROW_WORDS:last]]
            rest = rest[last + len(words) - edge :]
        self._checks = None

    def wait_for(self, count: int) -> None:
        if self._set_aside:
            self._set_aside.wait_for(count)

    def cancel(self) -> None:
        for stream in (_side_stream(self._device), self._set_aside.stream) if self._set_aside else ():
            device_copies.wait_for(self._device, stream)

    def is_intact(self, number: int) -> bool:
        return number not in self._buffers or word_sums.has_sums(*self._expected[number])

    def _begin_in_place(self, copies: Mapping[int, tuple[Any, Array]]) -> None:
        module, side = torch.get_device_module(self._device), _side_stream(self._device)
        training = module.current_stream(self._device)
        self._buffers = {number: buffer.view(np.int32) for number, (_, buffer) in copies.items()}
        sources = [device_copies.words_of(tensor) for tensor, _ in copies.values()]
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
