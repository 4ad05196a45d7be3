"""Host memory that a card can copy to and from without blocking.

PyTorch's own pool rounds each request up to a power of two and never gives it back. So where the device's runtime can
pin memory that it is given, as CUDA's can, it is given ours.
"""

import os
import weakref
from contextlib import suppress
from typing import Any

import torch

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host.transfer import warn_unpinned
from mindformers_ckpt.store.buffers import ALIGNMENT, aligned_buffer

_FOR_ALL_CARDS = 1  # cudaHostRegisterPortable

_pinned: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # each whole allocation, by its id


def card_in_use() -> Any:
    """The current device, or None if the job has not opened one. This never opens one itself."""
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return None
    module = torch.get_device_module(accelerator)
    is_open = hasattr(module, "is_initialized") and module.is_initialized()
    return torch.device(accelerator.type, module.current_device()) if is_open else None


def allocate(nbytes: int) -> Array:
    """Return aligned bytes that are pinned if possible. They are freed when the last view of them goes."""
    if not nbytes or (card := card_in_use()) is None:
        return aligned_buffer(nbytes)
    try:
        buffer = (_registered if hasattr(torch.get_device_module(card), "cudart") else _from_pool)(nbytes, card)
    except RuntimeError as error:
        warn_unpinned(str(error).strip().splitlines()[0])
        return aligned_buffer(nbytes)
    _pinned[id(buffer.base)] = buffer.base
    return buffer


def pin(buffer: Array) -> None:
    """Pin the caller's own memory until its last view goes, if the device's runtime can."""
    if len(buffer) and (card := card_in_use()) is not None and hasattr(torch.get_device_module(card), "cudart"):
        try:
            _pinned[id(buffer.base)] = _register(buffer, card).base
        except RuntimeError as error:
            warn_unpinned(str(error))


def is_pinned(buffer: Array) -> bool:
    """Whether this is a view of something that `allocate` has pinned."""
    return id(buffer.base) in _pinned


def _registered(nbytes: int, card: Any) -> Array:
    return _register(aligned_buffer(nbytes), card)


def _register(buffer: Array, card: Any) -> Array:
    if error := int(
        torch.get_device_module(card).cudart().cudaHostRegister(buffer.ctypes.data, len(buffer), _FOR_ALL_CARDS)
    ):
        with suppress(RuntimeError):
            torch.ones(1, device=card)  # the next kernel would report the error again, so let that be this one
        raise RuntimeError(f"cudaHostRegister answered with error {error}")
    # At exit, a save may still be writing from the buffer, and the card may be closed.
    weakref.finalize(buffer.base, _unregister, buffer.ctypes.data, card, os.getpid()).atexit = False
    return buffer


def _unregister(address: int, card: Any, owner: int) -> None:
    """The last view may go on any thread, or in a forked worker, which must not talk to the card."""
    if os.getpid() == owner:
        module = torch.get_device_module(card)
        with module.device(card):
            module.cudart().cudaHostUnregister(address)


def _from_pool(nbytes: int, card: Any) -> Array:
    block: Array = torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
    return block[-block.ctypes.data % ALIGNMENT :][:nbytes]
