"""Copying tensors off an Ascend card on other threads, beside the next step, under either framework.

The threads call CANN's blocking copy, a piece at a time. So the copy engine never has much queued, an error comes back
at once, and the buffers need not be pinned. `word_sums.py` explains how a change to a tensor shows.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host import cann, word_sums
from mindformers_ckpt.runtimes.host.transfer import Range
from mindformers_ckpt.runtimes.host.word_sums import ROW_WORDS, SMALLEST_BYTES, WORD_BYTES
from mindformers_ckpt.threads import run_all

# A `loss.item()` waits behind at most one piece for each thread, which is 4 ms in all at 25 GB/s.
PIECE_BYTES = 32 << 20
THREADS = 3  # while one copies, the others may be waiting for the GIL


class _Piece(NamedTuple):
    address: int
    buffer: Array
    card: int


class AscendOverlap:
    """The `DeviceOverlap` of Ascend cards."""

    def __init__(
        self,
        copy_to_host: Callable[[Sequence[Range]], None],
        sums: Callable[[Any, int], Sequence[Any]],
        card_of: Callable[[Any], int | None],
    ) -> None:
        """The framework supplies three functions.

        Args:
            copy_to_host: Copies on the current stream, waits for that stream, and raises the card's error.
            sums: Queues the column sums and the row sums of a tensor's first so many rows of words.
            card_of: The number of a tensor's card, or None if its memory is not plain words that the card can sum.
        """
        self._copy_to_host, self._sums, self._card_of = copy_to_host, sums, card_of
        self._pieces: list[_Piece] = []
        self._expected: dict[int, tuple[Array, list[Array]]] = {}

    def takes(self, tensor: Any, buffer: Array) -> bool:
        return len(buffer) >= SMALLEST_BYTES and self._card_of(tensor) is not None

    def begin(self, copies: Mapping[int, tuple[Any, Array]]) -> None:
        at_once = []
        for number, (tensor, buffer) in copies.items():
            rows = word_sums.whole_rows(len(buffer))
            edge = rows * ROW_WORDS * WORD_BYTES
            sums = [Range(one, 0, np.empty(one.nbytes, np.uint8)) for one in self._sums(tensor, rows)]
            self._expected[number] = buffer[:edge], [one.buffer for one in sums]
            at_once += [*sums, Range(tensor, edge, buffer[edge:])]
        # This also waits for the step that is still running, which CANN's blocking copy would not.
        self._copy_to_host(at_once)
        for number, (tensor, _) in copies.items():
            address, summed, card = tensor.data_ptr(), self._expected[number][0], self._card_of(tensor)
            assert card is not None
            for start in range(0, len(summed), PIECE_BYTES):
                self._pieces.append(_Piece(address + start, summed[start : start + PIECE_BYTES], card))

    def bytes_left(self) -> int:
        return sum(len(piece.buffer) for piece in self._pieces)

    def finish(self) -> None:
        pieces, self._pieces = self._pieces, []
        run_all((partial(cann.read, *piece) for piece in pieces), lambda: THREADS)

    def wait_for(self, count: int) -> None:
        """All buffers are full once `finish` has returned."""

    def cancel(self) -> None:
        self._pieces = []

    def is_intact(self, number: int) -> bool:
        return number not in self._expected or word_sums.has_sums(*self._expected[number])
