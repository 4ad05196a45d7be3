"""Copying tensors off a card on a side stream, beside the next step.

Those that fit are set aside in the card's spare memory. The others are copied from where they are, so the optimizer
waits for them, and `host/word_sums.py` explains how a change to one shows.
Ascend cards go by `host/cann_overlap.py`.

`begin` only queues work, and waits for none of it. A tensor's version counter would be cheaper than the sums, but it
misses writes through `.data`, by a replayed graph, and by any kernel that is given a bare pointer.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host import word_sums
from mindformers_ckpt.runtimes.host.cann_overlap import CannOverlap, QueuedChecks
from mindformers_ckpt.runtimes.host.transfer import DeviceOverlap
from mindformers_ckpt.runtimes.host.word_sums import ROW_WORDS, SMALLEST_BYTES, WORD_BYTES
from mindformers_ckpt.runtimes.pytorch import device_copies, device_formats, device_lookup, pinned_memory
from mindformers_ckpt.runtimes.pytorch.device_streams import SideStream, beside_training, side_stream
from mindformers_ckpt.runtimes.pytorch.spare_memory import SetAside


def new_overlap() -> DeviceOverlap:
    if device_lookup.card_type() == "npu":
        return CannOverlap(lambda tensor: tensor.device.index if _can_be_summed(tensor) else None, _queue_npu_checks)
    return SideStreamCopy()


class SideStreamCopy:
    """The `DeviceOverlap` of every card but Ascend's. It takes the tensors of one card."""

    def __init__(self) -> None:
        self._device: Any = None
        self._buffers: dict[int, Array] = {}
        self._checks: Any = None  # on the card: each tensor's column sums, row sums, and words after the last row
        self._copied: Any = None
        self._set_aside: SetAside | None = None
        self._nbytes = 0
        self._expected: dict[int, tuple[Array, list[Array]]] = {}

    def takes(self, tensor: torch.Tensor, buffer: Array) -> bool:
        if len(buffer) < SMALLEST_BYTES or not (pinned_memory.is_pinned(buffer) and _can_be_summed(tensor)):
            return False
        self._device = self._device or tensor.device
        return bool(tensor.device == self._device)

    def begin(self, copies: Mapping[int, tuple[Any, Array]]) -> None:
        self._set_aside, self._nbytes = SetAside(self._device), sum(len(buffer) for _, buffer in copies.values())
        with device_copies.on_card(self._device), torch.no_grad():
            taken = self._set_aside.take(copies)
            if others := {number: copy for number, copy in copies.items() if number not in taken}:
                self._begin_in_place(others)
            self._set_aside.send(copies, self._side.stream)

    def bytes_left(self) -> int:
        return self._nbytes

    def finish(self) -> None:
        if self._set_aside:
            self._set_aside.wait_until_taken()
        if self._checks is None:
            return
        self._side.sleep_until(self._copied)
        with beside_training(self._device), self._side.as_current():
            self._expected = word_sums.unpack_checks(self._checks.cpu().numpy(), self._buffers)
        self._checks = None

    def wait_for(self, count: int) -> None:
        if self._set_aside:
            self._set_aside.wait_for(count)

    def cancel(self) -> None:
        for side in (self._side, self._set_aside.side) if self._set_aside else ():
            # A card that has failed copies nothing more, and the save has reported its error.
            with suppress(RuntimeError), beside_training(self._device):
                device_copies.wait_for(self._device, side.stream)

    def is_intact(self, number: int) -> bool:
        return number not in self._buffers or word_sums.has_sums(*self._expected[number])

    @property
    def _side(self) -> SideStream:
        return side_stream("in place", self._device)

    def _begin_in_place(self, copies: Mapping[int, tuple[Any, Array]]) -> None:
        training = torch.get_device_module(self._device).current_stream(self._device)
        self._buffers = {number: buffer for number, (_, buffer) in copies.items()}
        sources = [device_copies.words_of(tensor) for tensor, _ in copies.values()]
        self._side.stream.wait_stream(training)
        self._side.queue_to_host(zip(sources, self._buffers.values(), strict=True))
        self._checks = _checks_of(sources)
        self._side.stream.wait_stream(training)
        self._copied = self._side.record()


def _queue_npu_checks(tensors: Sequence[torch.Tensor]) -> QueuedChecks:
    card = tensors[0].device
    with device_copies.on_card(card), torch.no_grad():
        checks = _checks_of(map(device_copies.words_of, tensors))
        stream = torch.get_device_module(card).current_stream(card)
        event = stream.record_event(_npu_event_for(stream))

    def are_ready() -> bool:
        with device_copies.on_card(card):
            if event.query():
                event.synchronize()  # reports a kernel's fault, which a query need not
                return True
            if stream.query():  # either it has just ended, or a failed operator has made torch_npu drop the event
                device_copies.wait_for(card, stream)
                return True
        return False

    return QueuedChecks(checks, are_ready)


@cache
def _npu_event_for(stream: Any) -> Any:
    """It is kept, since torch_npu opens card 0 if an event goes on a new thread. A later record only makes it later."""
    return torch.get_device_module("npu").Event()


def _checks_of(sources: Iterable[Any]) -> Any:
    """Queue what `word_sums.unpack_checks` takes, for these flat int32 tensors."""
    checks = []
    for words in sources:
        rows = word_sums.whole_rows(words.nbytes)
        checks += [*_sums_of(words, rows), words[rows * ROW_WORDS :]]
    return torch.cat(checks)


def _can_be_summed(tensor: torch.Tensor) -> bool:
    """Whether a tensor's memory is its values as whole words, on a card whose sums can be trusted."""
    if not tensor.is_contiguous() or (tensor.nbytes | tensor.data_ptr()) % WORD_BYTES:
        return False
    return not device_formats.is_private(tensor) and _sums_agree_with_the_host(tensor.device)


def _sums_of(words: Any, rows: int) -> list[Any]:
    """Queue the sums of the columns and of the rows of a flat int32 tensor's first rows."""
    matrix = words.as_strided((rows, ROW_WORDS), (ROW_WORDS, 1))
    return [matrix.sum(0, dtype=torch.int32), matrix.sum(1, dtype=torch.int32)]


@cache
def _sums_agree_with_the_host(device: torch.device) -> bool:
    def sum_on_card(words: Array) -> list[Array]:
        return [one.cpu().numpy() for one in _sums_of(torch.from_numpy(words).to(device), len(words))]

    with device_copies.working_on(device):
        device_copies.wait_for(device)  # or an error of the job's own would pass for a card that cannot sum
        return word_sums.card_agrees_with_the_host(sum_on_card)
