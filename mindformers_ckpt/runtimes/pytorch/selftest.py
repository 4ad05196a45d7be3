"""PyTorch's `Device` for the selftest."""

import atexit
import os
from typing import Any

import torch
from torch import distributed

from mindformers_ckpt.layout.dtypes import Array, as_bytes


class Device:
    def __init__(self) -> None:
        self._device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self.is_card = self._device.type != "cpu"
        if self.is_card:
            torch.get_device_module(self._device).set_device(int(os.environ.get("LOCAL_RANK", "0")))
            torch.zeros(1, device=self._device)  # opens the card
        if "TORCHELASTIC_RUN_ID" in os.environ:
            distributed.init_process_group(distributed.get_default_backend_for_device(self._device))
            atexit.register(distributed.destroy_process_group)
        self.title = f"PyTorch {torch.__version__} on {self._device.type}"

    def upload(self, name: str, values: Array) -> Any:
        tensor = torch.from_numpy(as_bytes(values)).view(getattr(torch, values.dtype.name)).view(values.shape)
        return torch.nn.Parameter(tensor.to(self._device, copy=True), requires_grad=tensor.is_floating_point())

    def download(self, tensor: torch.Tensor) -> Array:
        data: Array = tensor.detach().cpu().view(-1).view(torch.uint8).numpy()
        return data

    def is_pinned(self, buffer: Array) -> bool:
        return bool(torch.from_numpy(buffer).is_pinned())
