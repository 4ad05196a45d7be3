"""Copies to the host on a stream of their own, and waiting for them on a thread beside training."""

import ctypes
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host.word_sums import WORD_BYTES
from mindformers_ckpt.runtimes.pytorch.device_copies import on_card
from mindformers_ckpt.store.buffers import in_batches

PIECE_BYTES = 64 << 20  # under 3 ms on PCIe 4
_POLL_SECONDS = 0.001
_CAPTURE_MODE_RELAXED = 2


class SideStream:
    """A stream of the library's own. Its priority is high, so that its tiny kernels do not queue behind training's."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._module = device, torch.get_device_module(device)
        self.stream = self._module.Stream(priority=-1)
        with torch.inference_mode(False):
            self._pause = torch.empty(1, device=device)

    def as_current(self) -> Any:
        return self._module.stream(self.stream)

    def queue_to_host(self, copies: Iterable[tuple[Any, Array]]) -> None:
        """Queue copies of flat int32 tensors into pinned bytes.

        A copy engine serves one stream for as long as that has copies in a row, and a `loss.item()` would wait for
        them all. So a tiny kernel follows each piece, and meanwhile the engine turns to other streams.
        """
        with self.as_current():
            for piece in in_batches(_parts(copies), PIECE_BYTES):
                targets, sources = zip(*piece, strict=True)
                torch._foreach_copy_(targets, sources, non_blocking=True)
                self._pause.fill_(1)

    def record(self) -> Any:
        event = self._module.Event()
        event.record(self.stream)
        return event

    def sleep_until(self, event: Any) -> None:
        """Raises the card's error, if it has one. The event's own wait would spin on a core."""
        with beside_training(self.device):
            while not event.query():
                time.sleep(_POLL_SECONDS)


@cache
def side_stream(purpose: str, device: torch.device) -> SideStream:
    with on_card(device):
        return SideStream(device)


@contextmanager
def beside_training(device: torch.device) -> Iterator[None]:
    """Let this thread talk to a card, even while training captures a graph.

    By default, a query from any thread ends a CUDA capture with an error, unless that thread has opted out.
    """
    exchange_capture_mode = getattr(_cuda_runtime(), "cudaThreadExchangeStreamCaptureMode", None)
    with on_card(device):
        if device.type != "cuda" or exchange_capture_mode is None:  # as under ROCm
            yield
            return
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        exchange_capture_mode(ctypes.byref(mode))
        try:
            yield
        finally:
            exchange_capture_mode(ctypes.byref(mode))


@cache
def _cuda_runtime() -> ctypes.CDLL:
    """PyTorch loads it for the whole process."""
    return ctypes.CDLL(None)


def _parts(copies: Iterable[tuple[Any, Array]]) -> Iterator[tuple[tuple[Any, Any], int]]:
    """Each target with its source, and their size."""
    for words, buffer in copies:
        target, most = torch.from_numpy(buffer.view(np.int32)), PIECE_BYTES // WORD_BYTES
        if len(buffer) <= PIECE_BYTES:
            yield (target, words), len(buffer)
        else:
            yield from ((pair, pair[0].nbytes) for pair in zip(target.split(most), words.split(most), strict=True))
