"""Moving each MindSpore tensor's bytes by the path that suits where it lives."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.common import np_dtype

from mindformers_ckpt.errors import LayoutError
from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.runtimes.host.memory import array_at
from mindformers_ckpt.runtimes.host.transfer import HostTransfer, Range, WatchedCopy, copy_range
from mindformers_ckpt.runtimes.mindspore import device_copies, device_formats, device_overlap, optimizers, pinned_memory

_NUMPY_DTYPES = {
    getattr(ms, name.replace("bool", "bool_")): dtype.numpy
    for name, dtype in DTYPES.items()
    if name != "float8_e8m0fnu"  # which MindSpore lacks
}
_FLOAT8 = {"float8_e4m3fn": ms.float8_e4m3fn, "float8_e5m2": ms.float8_e5m2}


class MindSporeTransfer(HostTransfer):
    """Takes MindSpore tensors, on any device, and NumPy arrays."""

    def __init__(self, tensors: Sequence[Any] | None = None) -> None:
        """`tensors` are the rank's. Arrays alone open no card, but a tensor on the host may move to one later."""
        self._may_use_card = tensors is None or not all(isinstance(tensor, np.ndarray) for tensor in tensors)
        self._zero_copy = is_addressable()
        self._unpacker = device_formats.Unpacker()

    def allocate(self, nbytes: int) -> Array:
        return pinned_memory.allocate(nbytes) if self._may_use_card else super().allocate(nbytes)

    def pin(self, memory: Array) -> None:
        if self._may_use_card:
            pinned_memory.pin(memory)

    def overlapped_copy(self) -> WatchedCopy:
        return WatchedCopy(self, device_overlap.new_overlap())

    def to_array(self, value: Any) -> Array | None:
        if not isinstance(value, ms.Tensor):
            return super().to_array(value)
        memory = self.alias(_initialised(value))
        return self._fetch(value) if memory is None else memory

    def to_tensor(self, array: Array) -> Any:
        array = array.copy()
        if float8 := _FLOAT8.get(array.dtype.name):
            return ms.from_numpy(array.view(np.uint8)).view(float8)
        # MindSpore has a bfloat16 of its own, and viewing a tensor as one would move it to the card.
        return ms.from_numpy(array.view(np_dtype.bfloat16) if array.dtype.name == "bfloat16" else array)

    def stateful(self, value: Any) -> Any:
        holder = super().stateful(value)
        if holder is None and isinstance(value, ms.amp.LossScaleManager):
            return optimizers.ManagerState(value)
        is_bare = holder is None and isinstance(value, optimizers.PARAMETER_HOLDERS)
        return optimizers.ParameterState(value) if is_bare else holder

    def random_state(self) -> Any:
        return ms.get_rng_state().asnumpy()

    def set_random_state(self, state: Any) -> bool:
        ms.set_rng_state(ms.Tensor(state))
        return True

    def alias(self, tensor: Any) -> Array | None:
        if isinstance(tensor, np.ndarray):
            return super().alias(tensor)
        if not (address := _host_address(tensor)):
            return None
        # On the CPU, `copy_` fails on a view or silently does nothing.
        return _memory_of(tensor, address) if self._zero_copy or _is_view(tensor) else None

    def address_of(self, tensor: Any) -> int:
        address = _host_address(tensor) or _host_address(_initialised(tensor))
        return address if self._zero_copy and tensor.is_contiguous() else 0

    def host_addresses(self, tensors: Sequence[Any]) -> Sequence[int]:
        if not self._zero_copy:
            return [0] * len(tensors)
        return [one.data_ptr() if one.device == "CPU" and one.is_contiguous() else 0 for one in tensors]

    def copy_to_host(self, ranges: Sequence[Range]) -> None:
        remote = []
        for one in ranges:
            if one.tensor.device == "CPU" and len(one.buffer) < one.tensor.nbytes:  # there, `copy_` fails on a part
                copy_range(self._fetch(one.tensor), one.start, one.buffer)
            elif device_formats.is_private(one.tensor):
                self._unpacker.copy_to_host(one)
            else:
                remote.append(one)
        device_copies.copy_to_host(remote)

    def copy_in(self, tensors: Sequence[Any], arrays: Sequence[Array]) -> None:
        others = []
        for tensor, array in zip(tensors, arrays, strict=True):
            if isinstance(tensor, ms.Parameter) and tensor.init is not None and not pinned_memory.has_accelerator():
                tensor.set_data(self.to_tensor(array))  # spares the initializer
            elif isinstance(tensor, ms.Tensor) and device_formats.is_private(tensor):
                device_formats.overwrite(tensor, self.to_tensor(array))
            else:
                others.append((_initialised(tensor), array))
        super().copy_in([tensor for tensor, _ in others], [array for _, array in others])

    def has_values(self, tensor: Any) -> bool:
        return getattr(tensor, "init", None) is None

    def takes_ranges(self, tensor: Any) -> bool:
        # On the CPU, `copy_` silently does nothing to a part. `copy_in` gives a tensor its storage if it has none.
        if isinstance(tensor, np.ndarray):
            return True
        return self.has_values(tensor) and tensor.device != "CPU" and not device_formats.is_private(tensor)

    def copy_to_device(self, ranges: Sequence[Range]) -> None:
        device_copies.copy_to_device(ranges)

    def _fetch(self, tensor: Any) -> Array:
        array = np.empty(tensor.shape, _NUMPY_DTYPES[tensor.dtype])
        self.copy_to_host([Range(tensor, 0, as_bytes(array))])
        return array


@cache
def is_addressable() -> bool:
    """Whether what is written to a CPU tensor's address really reaches MindSpore, as found by trying."""
    tensor = ms.Tensor(np.zeros(4, np.float32))
    if not (address := _host_address(tensor)):
        return False
    _memory_of(tensor, address)[:] = 1
    return bool(tensor.asnumpy().all())


def _host_address(tensor: Any) -> int:
    """0 unless the tensor has storage on the CPU. This waits for operators that are queued."""
    return tensor.data_ptr() if tensor.device == "CPU" else 0


def _memory_of(tensor: Any, address: int) -> Array:
    """`asnumpy` will not do: it copies views without a word, and refuses float8."""
    steps = None if tensor.is_contiguous() else tensor.stride()
    return array_at(address, tensor.shape, _NUMPY_DTYPES[tensor.dtype], steps)


def _is_view(tensor: Any) -> bool:
    return bool(not tensor.is_contiguous() or tensor.untyped_storage().nbytes() > tensor.nbytes)


def _initialised(tensor: Any) -> Any:
    if getattr(tensor, "init", None) is not None:
        if isinstance(tensor, ms.Parameter):
            tensor.init_data()
        else:
            tensor.asnumpy()  # runs the initializer
        if tensor.init is not None:
            name = getattr(tensor, "name", None)
            raise LayoutError(f"{name or 'a tensor'} has no storage yet; call init_parameters_data()", tensor=name)
    return tensor
