"""MindSpore's part in copying tensors off a card beside the next step: which ones, and their sums."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host import word_sums
from mindformers_ckpt.runtimes.host.cann_overlap import CannOverlap, QueuedChecks
from mindformers_ckpt.runtimes.host.transfer import Range
from mindformers_ckpt.runtimes.host.word_sums import ROW_WORDS, WORD_BYTES
from mindformers_ckpt.runtimes.mindspore import device_copies, device_formats


def new_overlap() -> CannOverlap:
    return CannOverlap(_card_of, _queue_checks)


def _card_of(tensor: Any) -> int | None:
    kind, _, number = tensor.device.partition(":")
    if kind != "Ascend" or not tensor.is_contiguous() or device_formats.is_private(tensor):
        return None
    cuts_words = any(n * tensor.itemsize % WORD_BYTES for n in (tensor.shape[-1], tensor.storage_offset()))
    return int(number) if not cuts_words and _sums_agree_with_the_host() else None


def _queue_checks(tensors: Sequence[Any]) -> QueuedChecks:
    parts = []
    for tensor in tensors:
        words, rows = tensor.view(-1).view(ms.int32), word_sums.whole_rows(tensor.nbytes)
        edge = rows * ROW_WORDS
        parts += _sums(words.narrow(0, 0, edge).view(rows, ROW_WORDS))
        if edge < words.size:
            parts.append(words.narrow(0, edge, words.size - edge))
    checks = ms.mint.cat(parts)
    # Another thread that asked about an event would wait for training's queue of operators, and take its errors.
    device_copies.wait_for_card()
    return QueuedChecks(checks, lambda: True)


def _sums(matrix: Any) -> list[Any]:
    return [ms.mint.sum(matrix, axis, dtype=ms.int32) for axis in (0, 1)]


@cache
def _sums_agree_with_the_host() -> bool:
    def sum_on_card(words: Array) -> list[Array]:
        sums = [Range(one, 0, np.empty(one.nbytes, np.uint8)) for one in _sums(ms.from_numpy(words))]
        device_copies.copy_to_host(sums)
        return [one.buffer for one in sums]

    device_copies.wait_for_card()  # or the job's own error would be taken for a want of sums
    return word_sums.card_agrees_with_the_host(sum_on_card)
