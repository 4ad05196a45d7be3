"""Host memory that a card can copy to and from without blocking.

PyTorch's own pool rounds each request up to a power of two and never gives it back. So it serves only cards whose
runtime we cannot ask.
"""

import os
import weakref
from contextlib import suppress
from typing import Any

import torch

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host import cann
from mindformers_ckpt.runtimes.host.transfer import warn_unpinned
from mindformers_ckpt.runtimes.pytorch.device_copies import on_card
from mindformers_ckpt.runtimes.pytorch.device_lookup import default_card
from mindformers_ckpt.runtimes.pytorch.device_streams import beside_training
from mindformers_ckpt.store.buffers import ALIGNMENT, aligned_buffer

_FOR_ALL_CARDS = 1  # cudaHostRegisterPortable

_pinned: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # each whole allocation, by its id


def allocate(nbytes: int, card: Any = None) -> Array:
    """Return aligned bytes that are pinned if possible. They are freed when the last view of them goes."""
    card = card or default_card()
    if not (nbytes and card):
        return aligned_buffer(nbytes)
    if card.type != "cuda":
        try:
            return cann.allocate(nbytes, card.index) if card.type == "npu" else _from_pool(nbytes, card)
        except RuntimeError as error:
            warn_unpinned(str(error).strip().splitlines()[0])
    pin(buffer := aligned_buffer(nbytes), card)
    return buffer


def pin(buffer: Array, card: Any) -> None:
    """Pin the caller's own memory until its last view goes, if the card's runtime can."""
    try:
        if len(buffer) and card.type == "cuda":
            _register(buffer, card)
        elif len(buffer) and card.type == "npu":
            cann.register(buffer, card.index)
    except RuntimeError as error:
        warn_unpinned(str(error).strip().splitlines()[0])


def is_pinned(buffer: Array) -> bool:
    """Whether this is a view of something that we have pinned, as the card's runtime has confirmed."""
    return id(buffer.base) in _pinned or cann.is_pinned(buffer)


def _register(buffer: Array, card: Any) -> None:
    with on_card(card):
        if error := int(torch.cuda.cudart().cudaHostRegister(buffer.ctypes.data, len(buffer), _FOR_ALL_CARDS)):
            with suppress(RuntimeError):
                torch.ones(1, device=card)  # the next kernel would report the error again, so let that be this one
            raise RuntimeError(f"cudaHostRegister answered with error {error}")
        # At exit, a save may still be writing from the buffer, and the card may be closed.
        weakref.finalize(buffer.base, _unregister, buffer.ctypes.data, card, os.getpid()).atexit = False
        _confirm(buffer)


def _unregister(address: int, card: Any, owner: int) -> None:
    """The last view may go on any thread, or in a forked worker, which must not talk to the card."""
    if os.getpid() == owner:
        with beside_training(card):
            torch.cuda.cudart().cudaHostUnregister(address)


def _from_pool(nbytes: int, card: Any) -> Array:
    with on_card(card):
        block: Array = torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        _confirm(buffer := block[-block.ctypes.data % ALIGNMENT :][:nbytes])
    return buffer


def _confirm(buffer: Array) -> None:
    """A runtime may refuse without an error, or know only the first address of what it has pinned."""
    if not torch.from_numpy(buffer[-1:]).is_pinned():
        raise RuntimeError("the card's runtime gave no error, but PyTorch does not see the memory as pinned")
    _pinned[id(buffer.base)] = buffer.base
