"""What torch_npu keeps in forms of its own: tensors in formats such as FRACTAL_NZ, and its fused optimizers' state.

The bytes of such a tensor are not its values in row-major order, so a view of another dtype or shape is wrong. It is
converted whole, by torch_npu itself.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch

from mindformers_ckpt.runtimes.host.transfer import Range
from mindformers_ckpt.runtimes.pytorch import device_copies

_PLAIN = 2  # ACL_FORMAT_ND
_ROW_MAJOR = frozenset({0, 1, _PLAIN, 30})  # with NCHW, NHWC and NCDHW, which only name the dims


def is_private(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "npu" and _are_private([tensor], tensor.device)[0]


def split(ranges: Sequence[Range]) -> tuple[Sequence[Range], Sequence[Range]]:
    """The ranges of plain tensors, and those of private ones."""
    if not ranges or ranges[0].tensor.device.type != "npu":
        return ranges, ()
    plain: list[Range] = []
    private: list[Range] = []
    for card, own in device_copies.by_device([one for one in ranges if len(one.buffer)]).items():
        for one, has_format in zip(own, _are_private([one.tensor for one in own], card), strict=True):
            (private if has_format else plain).append(one)
    return plain, private


def _are_private(tensors: Sequence[torch.Tensor], card: Any) -> list[bool]:
    with device_copies.on_card(card):  # the question opens the current card
        return [torch.ops.npu.get_npu_format(tensor) not in _ROW_MAJOR for tensor in tensors]


def drop_combined_state(optimizer: Any) -> None:
    """After a load, make a fused optimizer of torch_npu combine its state anew, or it would keep its old step count."""
    if not getattr(optimizer, "is_states_combined", False):
        return
    for state in optimizer.state.values():
        # These point into the combined tensors without keeping them alive.
        state.update({key: value.clone() for key, value in state.items() if isinstance(value, torch.Tensor)})
    optimizer.is_states_combined, optimizer.combined_param_states_indexed_by_group = False, None


class PrivateFormats:
    """Copies such tensors. One at a time has a plain copy on the card, which serves all its ranges in a row."""

    def __init__(self) -> None:
        self._original: Any = None
        self._plain: Any = None

    def copy_to_host(self, wanted: Range) -> None:
        tensor, start, buffer = wanted
        if tensor is not self._original:
            self._forget()
            with device_copies.working_on(tensor.device):
                self._plain = import_module("torch_npu").npu_format_cast(tensor.detach(), _PLAIN)
            self._original = tensor
        device_copies.copy_to_host([Range(self._plain, start, buffer)])
        if start + len(buffer) == tensor.nbytes:
            self._forget()

    def copy_to_device(self, whole: Range) -> None:
        tensor, _, data = whole
        self._forget()
        with device_copies.working_on(tensor.device):
            tensor.copy_(torch.from_numpy(data).view(tensor.dtype).view(tensor.shape))

    def _forget(self) -> None:
        self._original = self._plain = None
