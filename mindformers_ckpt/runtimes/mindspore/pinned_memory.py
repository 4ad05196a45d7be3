"""Host memory that MindSpore's card can copy to and from without blocking."""

import mindspore as ms

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host import cann
from mindformers_ckpt.runtimes.host.transfer import warn_unpinned
from mindformers_ckpt.store.buffers import aligned_buffer


def has_accelerator() -> bool:
    return bool(ms.get_current_device().device_target != "CPU")


def allocate(nbytes: int) -> Array:
    """Return aligned bytes that are pinned if possible. They are freed when the last view of them goes."""
    if nbytes and (card := _card_that_pins()) is not None:
        try:
            return cann.allocate(nbytes, card)
        except RuntimeError as error:
            warn_unpinned(str(error))
    return aligned_buffer(nbytes)


def pin(memory: Array) -> None:
    """Pin a view of the caller's own mapping until its last view goes, if possible."""
    if len(memory) and (card := _card_that_pins()) is not None:
        try:
            cann.register(memory, card)
        except RuntimeError as error:
            warn_unpinned(str(error))


def _card_that_pins() -> int | None:
    device = ms.get_current_device()
    if device.device_target == "Ascend":
        ms.runtime.current_stream()  # so that it is MindSpore that opens the card
        return int(device.device_id)
    if has_accelerator():
        warn_unpinned(f"only Ascend's runtime is supported, and the device is {device.device_target}")
    return None
