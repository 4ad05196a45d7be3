"""Copying tensors off an Ascend card on other threads, beside the next step, under either framework.

The threads call CANN's blocking copy, a piece at a time. So the copy engine never has much queued, an error comes back
at once, and the buffers need not be pinned. `word_sums.py` explains how a change to a tensor shows.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.runtimes.host import cann, word_sums
from mindformers_ckpt.threads import run_all

# A `loss.item()` waits behind at most one piece for each thread, which is 4 ms in all at 25 GB/s.
PIECE_BYTES = 32 << 20
THREADS = 3  # while one copies, the others may be waiting for the GIL
_POLL_SECONDS = 0.001


class QueuedChecks(NamedTuple):
    """What a framework has queued on the current stream, behind the step that may still be running."""

    words: Any  # an int32 tensor on the card, laid out as `word_sums.unpack_checks` takes it
    are_ready: Callable[[], bool]  # for any thread; raises the card's error


class CannOverlap:
    """The `DeviceOverlap` of Ascend cards. It takes the tensors of one card."""

    def __init__(
        self, card_of: Callable[[Any], int | None], queue_checks: Callable[[Sequence[Any]], QueuedChecks]
    ) -> None:
        """`card_of` numbers a tensor's card, or gives None if its memory is not plain words that the card can sum."""
        self._card_of, self._queue_checks = card_of, queue_checks
        self._card: int | None = None
        self._addresses: dict[int, int] = {}
        self._buffers: dict[int, Array] = {}
        self._checks: QueuedChecks | None = None
        self._checks_address = 0
        self._expected: dict[int, tuple[Array, list[Array]]] = {}

    def takes(self, tensor: Any, buffer: Array) -> bool:
        if len(buffer) < word_sums.SMALLEST_BYTES or (card := self._card_of(tensor)) is None:
            return False
        if self._card is None:
            self._card = card
        return card == self._card

    def begin(self, copies: Mapping[int, tuple[Any, Array]]) -> None:
        self._buffers = {number: buffer for number, (_, buffer) in copies.items()}
        self._addresses = {number: tensor.data_ptr() for number, (tensor, _) in copies.items()}
        self._checks = self._queue_checks([tensor for tensor, _ in copies.values()])
        self._checks_address = self._checks.words.data_ptr()

    def bytes_left(self) -> int:
        return sum(map(len, self._buffers.values()))

    def finish(self) -> None:
        if self._checks is None or self._card is None:
            return
        while not self._checks.are_ready():  # CANN's blocking copy waits for no stream
            time.sleep(_POLL_SECONDS)
        checks = np.empty(self._checks.words.shape, np.int32)
        cann.read(self._checks_address, as_bytes(checks), self._card)
        self._expected, self._checks = word_sums.unpack_checks(checks, self._buffers), None
        pieces = (
            partial(cann.read, self._addresses[number] + start, summed[start : start + PIECE_BYTES], self._card)
            for number, (summed, _) in self._expected.items()
            for start in range(0, len(summed), PIECE_BYTES)
        )
        run_all(pieces, lambda: THREADS)

    def wait_for(self, count: int) -> None:
        """All buffers are full once `finish` has returned."""

    def cancel(self) -> None:
        self._checks = None

    def is_intact(self, number: int) -> bool:
        return number not in self._buffers or word_sums.has_sums(*self._expected[number])
