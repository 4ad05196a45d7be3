"""Checking chosen tensors of a file for NaN and infinity, a part at a time, while the file is written."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping

from mindformers_ckpt.layout.dtypes import FROM_SAFETENSORS, Array
from mindformers_ckpt.layout.finiteness import can_be_infinite, is_finite


class FiniteCheck:
    """Neighbours of one dtype form a run that is checked in one call, so small tensors cost no more than large ones."""

    def __init__(self, extents: Mapping[str, tuple[str, int, int]], chosen: Mapping[str, bool]) -> None:
        """`extents` gives each tensor's safetensors dtype, start and end, in the order of the file.

        `chosen` says of each tensor to check whether it may be a mask, in which minus infinity is no fault.
        """
        self._names: list[str] = []
        self._ends: list[int] = []
        self._runs: list[tuple[int, int, str, bool]] = []
        for name, (code, start, end) in extents.items():
            if name in chosen and start < end and can_be_infinite(dtype := FROM_SAFETENSORS[code]):
                self._names.append(name)
                self._ends.append(end)
                if self._runs and self._runs[-1][1:] == (start, dtype, chosen[name]):
                    start = self._runs.pop()[0]
                self._runs.append((start, end, dtype, chosen[name]))

    def first_non_finite(self, data: Array, offset: int) -> str | None:
        """The first chosen tensor that is not finite within `data`, the file's bytes from `offset` on."""
        first = bisect_right(self._runs, offset, key=lambda run: run[1])
        last = bisect_left(self._runs, offset + len(data), key=lambda run: run[0])
        for start, end, dtype, may_be_mask in self._runs[first:last]:
            part = data[max(0, start - offset) : end - offset]
            if not is_finite(part, dtype, may_be_mask):
                return self._culprit(part, max(start, offset), dtype, may_be_mask)
        return None

    def _culprit(self, part: Array, offset: int, dtype: str, may_be_mask: bool) -> str:
        number, start = bisect_right(self._ends, offset), 0
        while is_finite(part[start : (end := self._ends[number] - offset)], dtype, may_be_mask):
            number, start = number + 1, end
        return self._names[number]
