"""Copying tensors off a card on a side stream, beside the next step.

A card cannot say whether memory was written to. So before training goes on, the card lays out each tensor's
32-bit words as a matrix and sums every row and every column. The host takes the same sums of the bytes that
arrive. They differ if any word has changed or moved, unless other changes cancel it in both its row and its column.
"""

import logging
import time
from collections.abc import Mapping
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np

from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.runtimes.mindspore import device_copies, pinned_memory
from mindformers_ckpt.runtimes.mindspore.device_copies import Range

logger = logging.getLogger("mindformers_ckpt")

# A prime, so that the rows line up with no tensor's own, and flipping every sign bit does not cancel out.
_ROW_WORDS = 1021
_WORD_BYTES = 4
_SMALLEST_BYTES = 1 << 20  # below this, a copy is quicker than launching the sums
_POLL_SECONDS = 0.001


def can_overlap(tensor: Any, buffer: Array) -> bool:
    if len(buffer) < _SMALLEST_BYTES or not (pinned_memory.is_pinned(buffer) and tensor.is_contiguous()):
        return False
    has_whole_words = not any(n * tensor.itemsize % _WORD_BYTES for n in (tensor.shape[-1], tensor.storage_offset()))
    return has_whole_words and _sums_agree_with_the_host()


class DeviceOverlap:
    """The part of an `OverlappedCopy` that takes tensors on a card, each of which has passed `can_overlap`."""

    def __init__(self) -> None:
        self._expected: dict[int, tuple[Array, list[Array]]] = {}
        self._copied: Any = None

    def begin(self, copies: Mapping[int, tuple[Any, Array]]) -> None:
        if not copies:
            return
        at_once, later = [], []
        for number, (tensor, buffer) in copies.items():
            rows = len(buffer) // (_ROW_WORDS * _WORD_BYTES) & ~1  # even, so that no 8-byte element is cut
            edge = rows * _ROW_WORDS * _WORD_BYTES
            matrix = tensor.view(-1).view(ms.int32).narrow(0, 0, rows * _ROW_WORDS).view(rows, _ROW_WORDS)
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

    def cancel(self) -> None:
        if self._expected:
            _side_stream().synchronize()

    def is_intact(self, number: int) -> bool:
        return number not in self._expected or _has_sums(*self._expected[number])


def _sums_on_device(matrix: Any) -> list[Range]:
    """Queue the sums along both axes, and give each a host buffer to be copied to."""
    sums = [ms.mint.sum(matrix, axis, dtype=ms.int32) for axis in (0, 1)]
    lengths = reversed(matrix.shape)
    return [Range(one, 0, np.empty(n * _WORD_BYTES, np.uint8)) for one, n in zip(sums, lengths, strict=True)]


def _has_sums(data: Array, sums: list[Array]) -> bool:
    matrix = data.view(np.int32).reshape(-1, _ROW_WORDS)
    return all(np.array_equal(as_bytes(matrix.sum(axis, np.int32)), sums[axis]) for axis in (0, 1))


@cache
def _side_stream() -> Any:
    return ms.runtime.Stream()


@cache
def _sums_agree_with_the_host() -> bool:
    """Try sums that overflow, which a card might clamp or take in floating point."""
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (16, _ROW_WORDS), np.int32)
    try:
        sums = _sums_on_device(ms.from_numpy(words))
        device_copies.copy_to_host(sums)
        if _has_sums(as_bytes(words), [one.buffer for one in sums]):
            return True
        reason = "its integer sums differ from the host's"
    except RuntimeError as error:
        reason = f"it cannot sum integers ({str(error).strip().splitlines()[0]})"
    logger.warning("overlap=True copies at once on this card: %s, so a change during a copy would not show.", reason)
    return False
