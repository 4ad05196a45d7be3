"""The host's half of the check that a tensor on a card did not change while it was being copied.

A card cannot say whether memory was written to. So before training goes on, the card lays out each tensor's
32-bit words as a matrix and sums every row and every column. The host takes the same sums of the bytes that
arrive. They differ if any word has changed or moved, unless other changes cancel it in both its row and its column.
"""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mindformers_ckpt.layout.dtypes import Array, as_bytes

logger = logging.getLogger("mindformers_ckpt")

# A prime, so that the rows line up with no tensor's own, and flipping every sign bit does not cancel out.
ROW_WORDS = 1021
WORD_BYTES = 4
SMALLEST_BYTES = 1 << 20  # below this, a copy is quicker than launching the sums


def whole_rows(nbytes: int) -> int:
    """How many rows the matrix has. The number is even, so that no 8-byte element is cut."""
    return nbytes // (ROW_WORDS * WORD_BYTES) & ~1


def unpack_checks(checks: Array, buffers: Mapping[int, Array]) -> dict[int, tuple[Array, list[Array]]]:
    """Return the arguments of `has_sums` for each tensor's buffer of bytes, and fill in its end.

    For each tensor in turn, `checks` holds the column sums, the row sums, and the words after the last whole row. No
    sum covers those words, so they were set aside on the card at once.
    """
    expected = {}
    for number, buffer in buffers.items():
        rows = whole_rows(len(buffer))
        summed, tail = np.split(buffer, [rows * ROW_WORDS * WORD_BYTES])
        edges = np.cumsum([ROW_WORDS, rows, len(tail) // WORD_BYTES])
        column_sums, row_sums, last_words, checks = np.split(checks, edges)
        tail[:] = as_bytes(last_words)
        expected[number] = summed, [column_sums, row_sums]
    return expected


def has_sums(data: Array, sums: Sequence[Array]) -> bool:
    """Whether the bytes of whole rows have these sums along axis 0 and along axis 1."""
    matrix = data.view(np.int32).reshape(-1, ROW_WORDS)
    return all(np.array_equal(as_bytes(matrix.sum(axis, np.int32)), as_bytes(sums[axis])) for axis in (0, 1))


def card_agrees_with_the_host(sum_on_card: Callable[[Array], Sequence[Array]]) -> bool:
    """Try sums that overflow, which a card might clamp or take in floating point."""
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (16, ROW_WORDS), np.int32)
    try:
        if has_sums(as_bytes(words), sum_on_card(words)):
            return True
        reason = "its integer sums differ from the host's"
    except RuntimeError as error:
        reason = f"it cannot sum integers ({str(error).strip().splitlines()[0]})"
    logger.warning("overlap=True copies at once on this card: %s, so a change during a copy would not show.", reason)
    return False
