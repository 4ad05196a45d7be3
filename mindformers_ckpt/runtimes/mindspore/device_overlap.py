"""Copying tensors off a card on a side stream, beside the next step. `host/word_sums.py` explains the check."""

import time
from collections.abc import Mapping
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host import word_sums
from mindformers_ckpt.runtimes.host.transfer import Range
from mindformers_ckpt.runtimes.host.word_sums import ROW_WORDS, SMALLEST_BYTES, WORD_BYTES
from mindformers_ckpt.runtimes.mindspore import device_copies, pinned_memory

_POLL_SECONDS = 0.001


class SideStreamCopy:
    """MindSpore's `DeviceOverlap`."""

    def __init__(self) -> None:
        self._expected: dict[int, tuple[Array, list[Array]]] = {}
        self._copied: Any = None

    def takes(self, tensor: Any, buffer: Array) -> bool:
        if len(buffer) < SMALLEST_BYTES or not (pinned_memory.is_pinned(buffer) and tensor.is_contiguous()):
            return False
        cuts_words = any(n * tensor.itemsize % WORD_BYTES for n in (tensor.shape[-1], tensor.storage_offset()))
        return not cuts_words and _sums_agree_with_the_host()

    def begin(self, copies: Mapping[int, tuple[Any, Array]]) -> None:
        at_once, later = [], []
        for number, (tensor, buffer) in copies.items():
            rows = word_sums.whole_rows(len(buffer))
            edge = rows * ROW_WORDS * WORD_BYTES
            matrix = tensor.view(-1).view(ms.int32).narrow(0, 0, rows * ROW_WORDS).view(rows, ROW_WORDS)
            sums = _sums_on_device(matrix)
            self._expected[number] = buffer[:edge], [one.buffer for one in sums]
            at_once += [*sums, Range(tensor, edge, buffer[edge:])]
            later.append(Range(tensor, 0, buffer[:edge]))
        # This also waits for the step that is still running, so the side stream need not.
        device_copies.copy_to_host(at_once)
        training = ms.runtime.current_stream()
        try:
            ms.runtime.set_cur_stream(_side_stream())
            for one in later:
                device_copies.queue_to_host(one)
            self._copied = _side_stream().record_event()
            ms.runtime.set_cur_stream(training)
        except BaseException:
            ms.runtime.set_cur_stream(training)
            raise

    def bytes_left(self) -> int:
        return sum(len(buffer) for buffer, _ in self._expected.values())

    def finish(self) -> None:
        # MindSpore's own wait for an event holds the GIL, which would stop training.
        while self._copied is not None and not self._copied.query():
            time.sleep(_POLL_SECONDS)

    def wait_for(self, count: int) -> None:
        """All buffers are full once `finish` has returned."""

    def cancel(self) -> None:
        if self._expected:
            _side_stream().synchronize()

    def is_intact(self, number: int) -> bool:
        return number not in self._expected or word_sums.has_sums(*self._expected[number])


def _sums_on_device(matrix: Any) -> list[Range]:
    """Queue the sums along both axes, and give each a host buffer to be copied to."""
    sums = [ms.mint.sum(matrix, axis, dtype=ms.int32) for axis in (0, 1)]
    lengths = reversed(matrix.shape)
    return [Range(one, 0, np.empty(n * WORD_BYTES, np.uint8)) for one, n in zip(sums, lengths, strict=True)]


@cache
def _side_stream() -> Any:
    return ms.runtime.Stream()


@cache
def _sums_agree_with_the_host() -> bool:
    def sum_on_card(words: Array) -> list[Array]:
        device_copies.copy_to_host(sums := _sums_on_device(ms.from_numpy(words)))
        return [one.buffer for one in sums]

    return word_sums.card_agrees_with_the_host(sum_on_card)
