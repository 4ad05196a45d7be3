"""Copying tensors in host memory on another thread, beside the next step, while the kernel watches them."""

import logging
import mmap
from collections.abc import Mapping
from functools import cache

import numpy as np

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host.write_watch import Span, WriteWatch, make_cheap_to_watch

logger = logging.getLogger("mindformers_ckpt")


class HostOverlap:
    """The part of an `OverlappedCopy` that takes flat byte arrays in host memory."""

    def __init__(self) -> None:
        self._watch: WriteWatch | None = None
        self._unfinished: list[tuple[int, int, Array, Array]] = []  # number, address, memory and buffer
        self._changed: set[int] = set()
        self._watched: list[Span] = []

    def begin(self, copies: Mapping[int, tuple[Array, Array]]) -> None:
        if not copies:
            return
        spans = [(address := memory.ctypes.data, address + len(memory)) for memory, _ in copies.values()]
        try:
            self._watch = WriteWatch()
            self._watch.watch(spans)
        except OSError as error:
            _warn_once(str(error))
            self.cancel()
            for memory, buffer in copies.values():
                np.copyto(buffer, memory)
            return
        self._watched = spans
        for (number, (memory, buffer)), (start, end) in zip(copies.items(), spans, strict=True):
            # The first and the last page also hold other data, which is free to change.
            first = -start % mmap.PAGESIZE
            last = max(first, len(memory) - end % mmap.PAGESIZE)
            buffer[:first], buffer[last:] = memory[:first], memory[last:]
            if first < last:
                self._unfinished.append((number, start + first, memory[first:last], buffer[first:last]))

    def bytes_left(self) -> int:
        return sum(len(buffer) for *_, buffer in self._unfinished)

    def finish(self) -> None:
        try:
            for number, address, memory, buffer in self._unfinished:
                assert self._watch
                np.copyto(buffer, memory)
                if self._watch.was_written(address, address + len(memory)):
                    self._changed.add(number)
        finally:
            self.cancel()

    def cancel(self) -> None:
        if self._watch:
            self._watch.close()
        self._unfinished.clear()

    def is_intact(self, number: int) -> bool:
        return number not in self._changed

    def prepare_for_next(self) -> None:
        make_cheap_to_watch(self._watched)


@cache
def _warn_once(reason: str) -> None:
    logger.warning(
        "overlap=True copies tensors in host memory at once, because the kernel will not watch them for changes (%s). "
        "That needs Linux 6.7 or later, and permission to call userfaultfd.",
        reason,
    )
