"""Setting tensors aside in a card's spare memory, from which they go to the host while training changes them.

A copy within the card is far quicker than one to the host, and the optimizer has to wait for nothing else.

The memory goes back to PyTorch's allocator as soon as the copies are queued. The allocator lends it to no other
stream, but if training runs short, it waits for the copies and takes the memory back. So no step fails for want of it.
"""

from bisect import bisect_left
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host.word_sums import WORD_BYTES
from mindformers_ckpt.runtimes.pytorch.device_copies import sleep_until, words_of
from mindformers_ckpt.store.buffers import in_batches

_BYTES_PER_EVENT = 256 << 20

_taken: dict[Any, int] = {}  # the most that has been set aside on each card, which the allocator has kept for us


def spare_bytes(device: Any) -> int:
    """Half of what is free, since other libraries allocate too. Nothing if the job has ever run short."""
    module = torch.get_device_module(device)
    if device.type != "cuda" or module.memory_stats_as_nested_dict(device).get("num_alloc_retries"):
        return 0
    return max(int(module.mem_get_info(device)[0]) // 2, _taken.get(device, 0))


class SetAside:
    """One save's copies through spare memory. Tensors are known by ascending numbers."""

    def __init__(self, device: Any) -> None:
        self._module, self._device = torch.get_device_module(device), device
        self.stream = _stream(device)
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
        training = self._module.current_stream(self._device)
        with self._module.stream(self.stream):
            try:
                words = torch.empty(sum(sizes.values()) // WORD_BYTES, dtype=torch.int32, device=self._device)
            except torch.OutOfMemoryError:
                return set()
            _taken[self._device] = max(words.nbytes, _taken.get(self._device, 0))
            slots = dict(zip(numbers, words.split([sizes[n] // WORD_BYTES for n in numbers]), strict=True))
            self.stream.wait_stream(training)
            torch._foreach_copy_(list(slots.values()), [words_of(copies[n][0]) for n in numbers])
        self._slots, self._copied = slots, self._recorded()
        training.wait_stream(self.stream)
        return set(numbers)

    def send(self, copies: Mapping[int, tuple[Any, Array]], after: Any) -> None:
        """Queue the copies to the host, behind those of the stream `after`, for which training has to wait."""
        slots, self._slots = self._slots, {}
        self.stream.wait_stream(after)
        with self._module.stream(self.stream):
            for numbers in in_batches(((number, slot.nbytes) for number, slot in slots.items()), _BYTES_PER_EVENT):
                targets = [torch.from_numpy(copies[number][1].view("i4")) for number in numbers]
                torch._foreach_copy_(targets, [slots[number] for number in numbers], non_blocking=True)
                self._firsts.append(numbers[0])
                self._arrivals.append(self._recorded())

    def wait_until_taken(self) -> None:
        if self._copied:
            sleep_until(self._copied)

    def wait_for(self, count: int) -> None:
        """Return once the tensors with numbers below `count` are in host memory."""
        if needed := bisect_left(self._firsts, count):
            sleep_until(self._arrivals[needed - 1])

    def _recorded(self) -> Any:
        (event := self._module.Event()).record(self.stream)
        return event


@cache
def _stream(device: Any) -> Any:
    return torch.get_device_module(device).Stream(device)
