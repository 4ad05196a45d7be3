"""Setting tensors aside in a card's spare memory, from which they go to the host while training changes them.

A copy within the card is far quicker than one to the host, and the optimizer has to wait for nothing else.

The memory goes back to PyTorch's allocator as soon as the copies are queued. The allocator lends it to no other
stream, but if training runs short, it waits for the copies and takes the memory back. So no step fails for want of it.
"""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host.word_sums import WORD_BYTES
from mindformers_ckpt.runtimes.pytorch.device_copies import words_of
from mindformers_ckpt.runtimes.pytorch.device_streams import side_stream
from mindformers_ckpt.store.buffers import in_batches

_BYTES_PER_EVENT = 256 << 20
_ROOM_FOR_SUMS = 24 << 20  # the allocator's segments for checking the tensors that do not fit


class _Kept(NamedTuple):
    """The blocks that the allocator keeps for our stream, until it next gives memory back to the card."""

    releases: int  # how often it had done that
    sizes: list[int]


_kept: dict[Any, _Kept] = {}  # by card


def spare_bytes(device: torch.device) -> int:
    """Half of what would be free without us, since other libraries allocate too. Nothing if the job has run short."""
    if device.type != "cuda" or (statistics := torch.cuda.memory_stats_as_nested_dict(device))["num_alloc_retries"]:
        return 0
    if device not in _kept or _kept[device].releases != statistics["num_device_free"]:
        _kept[device] = _Kept(statistics["num_device_free"], [0])
    sizes = _kept[device].sizes
    return max(*sizes, (int(torch.cuda.mem_get_info(device)[0]) - sum(sizes)) // 2 - _ROOM_FOR_SUMS)


class SetAside:
    """One save's copies through spare memory. Tensors are known by ascending numbers."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.side = device, side_stream("spare memory", device)
        self._slots: dict[int, Any] = {}
        self._firsts: list[int] = []  # the first number that each of `_arrivals` stands for
        self._arrivals: list[Any] = []
        self._copied: Any = None

    def take(self, copies: Mapping[int, tuple[Any, Array]]) -> set[int]:
        """Queue a copy on the card of the last tensors, as many as fit. The current stream goes on after it."""
        room, sizes = spare_bytes(self._device), {}
        for number, (_, buffer) in reversed(list(copies.items())):
            if len(buffer) <= room:
                sizes[number], room = len(buffer), room - len(buffer)
        if not (numbers := sorted(sizes)):
            return set()
        training = torch.get_device_module(self._device).current_stream(self._device)
        with self.side.as_current():
            try:
                words = torch.empty(sum(sizes.values()) // WORD_BYTES, dtype=torch.int32, device=self._device)
            except torch.OutOfMemoryError:
                return set()
            if (kept := _kept.get(self._device)) and words.nbytes > max(kept.sizes):
                kept.sizes.append(words.nbytes)
            slots = dict(zip(numbers, words.split([sizes[n] // WORD_BYTES for n in numbers]), strict=True))
            self.side.stream.wait_stream(training)
            torch._foreach_copy_(list(slots.values()), [words_of(copies[n][0]) for n in numbers])
        self._slots, self._copied = slots, self.side.record()
        training.wait_stream(self.side.stream)
        return set(numbers)

    def send(self, copies: Mapping[int, tuple[Any, Array]], after: Any) -> None:
        """Queue the copies to the host, behind those of the stream `after`, for which training has to wait."""
        slots, self._slots = self._slots, {}
        self.side.stream.wait_stream(after)
        for numbers in in_batches(((number, slot.nbytes) for number, slot in slots.items()), _BYTES_PER_EVENT):
            self.side.queue_to_host((slots[number], copies[number][1]) for number in numbers)
            self._firsts.append(numbers[0])
            self._arrivals.append(self.side.record())

    def wait_until_taken(self) -> None:
        if self._copied:
            self.side.sleep_until(self._copied)

    def wait_for(self, count: int) -> None:
        """Return once the tensors with numbers below `count` are in host memory."""
        if needed := bisect_left(self._firsts, count):
            self.side.sleep_until(self._arrivals[needed - 1])
