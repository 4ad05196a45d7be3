"""Finding the cards that this rank works on, without opening any other.

The current device alone will not do. It is card 0 on a new thread, and in a job that never calls `set_device`.
"""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import distributed


def card_type() -> str | None:
    """Such as "cuda" or "npu", whether or not the machine has such a card."""
    try:
        accelerator = torch.accelerator.current_accelerator()
    except RuntimeError:  # before PyTorch 2.8, if there is none
        return None
    return str(accelerator.type) if accelerator else None


def is_initialized() -> bool:
    """Whether the job has begun to use cards."""
    if (kind := card_type()) is None:
        return False
    module = torch.get_device_module(kind)
    return hasattr(module, "is_initialized") and module.is_initialized()


def cards_of(tensors: Iterable[torch.Tensor]) -> list[Any]:
    """The cards that hold some of these tensors or arrays, ascending."""
    if not is_initialized():
        return []
    devices = {tensor.device for tensor in tensors if isinstance(tensor, torch.Tensor)}
    return sorted((device for device in devices if device.type == card_type()), key=attrgetter("index"))


def default_card(process_group: Any = None) -> Any:
    """The rank's card where no tensor shows it, or None if the job uses none."""
    kind = card_type()
    if kind is None or not is_initialized():
        return None
    if distributed.is_available() and distributed.is_initialized():
        for group in (process_group, distributed.group.WORLD):
            if card := getattr(group, "bound_device_id", None):
                return card
    module = torch.get_device_module(kind)
    cards = [torch.device(kind, index) for index in range(module.device_count())]
    opened = list(filter(_is_open, cards))
    if len(opened) == 1:  # without asking for the current device, which makes torch_npu open it
        return opened[0]
    current = cards[module.current_device()]
    return current if current in opened or not opened else opened[0]


def _is_open(card: Any) -> bool:
    if card.type == "cuda":
        return bool(torch._C._cuda_hasPrimaryContext(card.index))  # type: ignore[attr-defined]
    return bool(torch.get_device_module(card).max_memory_reserved(card))
