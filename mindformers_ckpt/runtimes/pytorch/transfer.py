"""Moving each PyTorch tensor's bytes by the path that suits where it lives."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.runtimes.host.memory import array_at
from mindformers_ckpt.runtimes.host.transfer import HostTransfer, Range, WatchedCopy
from mindformers_ckpt.runtimes.pytorch import device_copies, pinned_memory, stateful
from mindformers_ckpt.runtimes.pytorch.device_overlap import SideStreamCopy

_NUMPY_DTYPES = {getattr(torch, name): dtype.numpy for name, dtype in DTYPES.items()}

is_on_host = attrgetter("is_cpu")


class PyTorchTransfer(HostTransfer):
    """Takes dense PyTorch tensors, on any device, and NumPy arrays."""

    def allocate(self, nbytes: int) -> Array:
        return pinned_memory.allocate(nbytes)

    def pin(self, memory: Array) -> None:
        pinned_memory.pin(memory)

    def overlapped_copy(self) -> WatchedCopy:
        return WatchedCopy(self, SideStreamCopy())

    def to_array(self, value: Any) -> Array | None:
        if not isinstance(value, torch.Tensor):
            return super().to_array(value)
        is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        is_dense = value.layout is torch.strided and not (value.is_meta or value.is_conj() or value.is_neg())
        if is_wrapper or not is_dense or value.dtype not in _NUMPY_DTYPES:
            return None
        if (array := self.alias(value)) is None:
            array = np.empty(value.shape, _NUMPY_DTYPES[value.dtype])
            self.copy_to_host([Range(value, 0, as_bytes(array))])
        return array

    def to_tensor(self, array: Array) -> Any:
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
        np.copyto(_memory_of(tensor), array)
        return tensor

    def alias(self, tensor: Any) -> Array | None:
        if isinstance(tensor, np.ndarray):
            return super().alias(tensor)
        return _memory_of(tensor) if is_on_host(tensor) else None

    def stateful(self, value: Any) -> Any:
        return stateful.holder_of(value) or super().stateful(value)

    def random_state(self) -> Any:
        return stateful.random_state()

    def set_random_state(self, state: Any) -> bool:
        return stateful.set_random_state(state)

    def address_of(self, tensor: Any) -> int:
        return tensor.data_ptr() if is_on_host(tensor) and tensor.is_contiguous() else 0

    def copy_to_host(self, ranges: Sequence[Range]) -> None:
        device_copies.copy_to_host(ranges)

    def copy_to_device(self, ranges: Sequence[Range]) -> None:
        device_copies.copy_to_device(ranges)


def _memory_of(tensor: Any) -> Array:
    """`numpy()` will not do: it refuses bfloat16 and float8, and stops the storage from ever being resized."""
    if not tensor.numel():
        return np.empty(tensor.shape, _NUMPY_DTYPES[tensor.dtype])
    steps = None if tensor.is_contiguous() else tensor.stride()
    return array_at(tensor.data_ptr(), tensor.shape, _NUMPY_DTYPES[tensor.dtype], steps)
