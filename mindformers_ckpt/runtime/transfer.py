"""Moving each tensor's bytes by the path that suits where it lives."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import mindspore as ms
import numpy as np

from mindformers_ckpt.errors import LayoutError
from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.runtime import device_copies, host_memory, optimizers


class MindSporeTransfer:
    """Takes MindSpore tensors, on any device, and NumPy arrays."""

    def __init__(self) -> None:
        self._zero_copy = host_memory.is_addressable()

    def allocate(self, nbytes: int) -> Array:
        return device_copies.allocate(nbytes)

    def copy_out(self, tensors: Sequence[Any], buffers: Iterable[Array]) -> None:
        remote_tensors, remote_buffers, large = [], [], []
        for tensor, buffer in zip(tensors, buffers, strict=True):
            address = self._zero_copy and not isinstance(tensor, np.ndarray) and host_memory.address_of(tensor)
            if address and tensor.is_contiguous():
                if len(buffer) < host_memory.LARGE_BYTES:
                    host_memory.copy_contiguous(address, buffer)
                else:
                    large.append((address, buffer))
            elif (memory := self.alias(_initialised(tensor))) is None:
                remote_tensors.append(tensor)
                remote_buffers.append(buffer)
            else:
                _copy(memory, buffer)
        host_memory.copy_large(large)
        device_copies.copy_to_host(remote_tensors, remote_buffers)

    def start_copy_out(self, tensors: Sequence[Any], buffers: Sequence[Array]) -> Callable[[], None]:
        pairs = [
            (_initialised(tensor), self._lasting_memory(tensor), buffer)
            for tensor, buffer in zip(tensors, buffers, strict=True)
        ]
        remote = [(tensor, buffer) for tensor, memory, buffer in pairs if memory is None]
        finish_remote = device_copies.start_copy_to_host([t for t, _ in remote], [buffer for _, buffer in remote])

        def finish() -> None:
            finish_remote()
            for _, memory, buffer in pairs:
                if memory is not None:
                    _copy(memory, buffer)

        return finish

    def copy_in(self, tensors: Sequence[Any], arrays: Sequence[Array]) -> None:
        remote_tensors, remote_arrays = [], []
        for tensor, array in zip(tensors, arrays, strict=True):
            if isinstance(tensor, ms.Parameter) and tensor.has_init and not device_copies.has_accelerator():
                tensor.set_data(self.to_tensor(array))  # spares the initializer
            elif (memory := self.alias(_initialised(tensor))) is not None:
                np.copyto(memory, array)
            elif array.size:
                remote_tensors.append(tensor)
                remote_arrays.append(array)
        device_copies.copy_to_device(remote_tensors, remote_arrays)

    def to_array(self, value: Any) -> Array | None:
        if not isinstance(value, ms.Tensor | np.ndarray):
            return None
        if (memory := self.alias(_initialised(value))) is not None:
            return memory
        array = np.empty(value.shape, host_memory.NUMPY_DTYPES[value.dtype])
        device_copies.copy_to_host([value], [as_bytes(array)])
        return array

    def to_tensor(self, array: Array) -> Any:
        return device_copies.over(array.copy())

    def storage_id(self, tensor: Any) -> Hashable:
        if isinstance(tensor, np.ndarray):
            return tensor.ctypes.data if tensor.size else (id(tensor),)
        return (tensor.nbytes and tensor.data_ptr()) or (id(tensor),)

    def stateful(self, value: Any) -> Any:
        if callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None)):
            return value
        return optimizers.ParameterState(value) if isinstance(value, optimizers.PARAMETER_HOLDERS) else None

    def random_state(self) -> Any:
        return ms.get_rng_state().asnumpy()

    def set_random_state(self, state: Any) -> None:
        ms.set_rng_state(ms.Tensor(state))

    def alias(self, tensor: Any) -> Array | None:
        if isinstance(tensor, np.ndarray):
            # An array from `asnumpy` has MindSpore's own bfloat16.
            return tensor if tensor.dtype.isbuiltin == 1 else tensor.view(DTYPES[tensor.dtype.name].numpy)
        if not (address := host_memory.address_of(tensor)):
            return None
        # On the CPU, `copy_` fails on a view or silently does nothing.
        return host_memory.memory_of(tensor, address) if self._zero_copy or host_memory.is_view(tensor) else None

    def _lasting_memory(self, tensor: Any) -> Array | None:
        """Memory that stays valid even if the tensor is given other storage meanwhile."""
        memory = self.alias(tensor)
        if memory is None or isinstance(tensor, np.ndarray):
            return memory
        if memory.itemsize == 1:  # float8 has no `asnumpy`
            return memory.copy()
        lasting: Array = tensor.asnumpy()
        return lasting


def _initialised(tensor: Any) -> Any:
    if getattr(tensor, "has_init", False):
        tensor.init_data()
        if tensor.has_init:
            raise LayoutError(f"{getattr(tensor, 'name', 'a tensor')} has no storage yet; call init_parameters_data()")
    return tensor


def _copy(memory: Array, buffer: Array) -> None:
    np.copyto(np.ndarray(memory.shape, memory.dtype, buffer), memory)
