"""Moving each PyTorch tensor's bytes by the path that suits where it lives."""

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.runtimes.host.memory import array_at
from mindformers_ckpt.runtimes.host.transfer import HostTransfer, Range, WatchedCopy
from mindformers_ckpt.runtimes.pytorch import (
    device_copies,
    device_formats,
    device_generators,
    device_lookup,
    pinned_memory,
    stateful,
)
from mindformers_ckpt.runtimes.pytorch.device_overlap import new_overlap

_NUMPY_DTYPES = {getattr(torch, name): dtype.numpy for name, dtype in DTYPES.items()}

is_on_host = attrgetter("is_cpu")


class PyTorchTransfer(HostTransfer):
    """Takes dense PyTorch tensors, on any device, and NumPy arrays."""

    def __init__(self, tensors: Sequence[torch.Tensor] | None = None) -> None:
        """`tensors` are the rank's, which show what cards it works on."""
        self._tensors = tensors
        self._private = device_formats.PrivateFormats()

    def allocate(self, nbytes: int) -> Array:
        return pinned_memory.allocate(nbytes, self._cards[0]) if self._cards else super().allocate(nbytes)

    def pin(self, memory: Array) -> None:
        if self._cards:
            pinned_memory.pin(memory, self._cards[0])

    def takes_ranges(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, np.ndarray) or not device_formats.is_private(tensor)

    def overlapped_copy(self) -> WatchedCopy:
        return WatchedCopy(self, new_overlap())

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

    def alias(self, tensor: torch.Tensor) -> Array | None:
        if isinstance(tensor, np.ndarray):
            return super().alias(tensor)
        return _memory_of(tensor) if is_on_host(tensor) else None

    def stateful(self, value: Any) -> Any:
        return stateful.holder_of(value) or super().stateful(value)

    def random_state(self) -> Any:
        return device_generators.random_state(self._cards)

    def set_random_state(self, state: Any) -> bool:
        return device_generators.set_random_state(state, self._cards)

    def address_of(self, tensor: torch.Tensor) -> int:
        return tensor.data_ptr() if is_on_host(tensor) and tensor.is_contiguous() else 0

    def host_addresses(self, tensors: Sequence[torch.Tensor]) -> Sequence[int]:
        if all(map(is_on_host, tensors)) and all(map(torch.Tensor.is_contiguous, tensors)):
            return list(map(torch.Tensor.data_ptr, tensors))
        return list(map(self.address_of, tensors))

    def copy_to_host(self, ranges: Sequence[Range]) -> None:
        plain, private = device_formats.split(ranges)
        device_copies.copy_to_host(plain)
        for one in private:
            self._private.copy_to_host(one)

    def copy_to_device(self, ranges: Sequence[Range]) -> None:
        plain, private = device_formats.split(ranges)
        device_copies.copy_to_device(plain)
        for one in private:
            self._private.copy_to_device(one)

    @cached_property
    def _cards(self) -> list[Any]:
        if self._tensors is not None:
            return device_lookup.cards_of(self._tensors)
        return [card] if (card := device_lookup.default_card()) else []


def _memory_of(tensor: torch.Tensor) -> Array:
    """`numpy()` will not do: it refuses bfloat16 and float8, and stops the storage from ever being resized."""
    if not tensor.numel():
        return np.empty(tensor.shape, _NUMPY_DTYPES[tensor.dtype])
    steps = None if tensor.is_contiguous() else tensor.stride()
    return array_at(tensor.data_ptr(), tensor.shape, _NUMPY_DTYPES[tensor.dtype], steps)
