"""Moving each tensor's bytes by the path that suits where it lives."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.common import np_dtype

from mindformers_ckpt.engine.state import RANGE_ALIGNMENT
from mindformers_ckpt.errors import LayoutError
from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.runtimes.host.overlap import HostOverlap
from mindformers_ckpt.runtimes.mindspore import device_copies, device_overlap, host_memory, optimizers, pinned_memory
from mindformers_ckpt.runtimes.mindspore.device_copies import Range

_FLOAT8 = {"float8_e4m3fn": ms.float8_e4m3fn, "float8_e5m2": ms.float8_e5m2}


class MindSporeTransfer:
    """Takes MindSpore tensors, on any device, and NumPy arrays."""

    def __init__(self) -> None:
        self._zero_copy = host_memory.is_addressable()

    def allocate(self, nbytes: int) -> Array:
        return pinned_memory.allocate(nbytes)

    def copy_out(self, tensors: Sequence[Any], buffers: Iterable[Array]) -> None:
        self._copy_out(zip(tensors, [0] * len(tensors), buffers, strict=True))

    def copy_ranges_out(self, tensors: Sequence[Any], starts: Sequence[int], buffers: Iterable[Array]) -> None:
        ranges = list(zip(tensors, starts, buffers, strict=True))
        for tensor, start, buffer in ranges:
            if start % RANGE_ALIGNMENT or not 0 <= start <= tensor.nbytes - len(buffer):
                raise ValueError(f"cannot copy {len(buffer)} bytes from offset {start} of {tensor.nbytes}")
        self._copy_out(ranges)

    def overlapped_copy(self) -> "_OverlappedCopy":
        return _OverlappedCopy(self)

    def copy_in(self, tensors: Sequence[Any], arrays: Sequence[Array]) -> None:
        remote_tensors, remote_arrays = [], []
        for tensor, array in zip(tensors, arrays, strict=True):
            if isinstance(tensor, ms.Parameter) and tensor.init is not None and not pinned_memory.has_accelerator():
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
        memory = self.alias(_initialised(value))
        return _fetch(value) if memory is None else memory

    def to_tensor(self, array: Array) -> Any:
        array = array.copy()
        if float8 := _FLOAT8.get(array.dtype.name):
            return ms.from_numpy(array.view(np.uint8)).view(float8)
        # MindSpore has a bfloat16 of its own, and viewing a tensor as one would move it to the card.
        return ms.from_numpy(array.view(np_dtype.bfloat16) if array.dtype.name == "bfloat16" else array)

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

    def _copy_out(self, ranges: Iterable[tuple[Any, int, Array]]) -> None:
        remote, large = [], []
        for tensor, start, buffer in ranges:
            address = self._zero_copy and not isinstance(tensor, np.ndarray) and host_memory.address_of(tensor)
            if address and tensor.is_contiguous():
                if len(buffer) < host_memory.LARGE_BYTES:
                    host_memory.copy_contiguous(address + start, buffer)
                else:
                    large.append((address + start, buffer))
            elif (memory := self.alias(_initialised(tensor))) is not None:
                _copy(memory, start, buffer)
            elif tensor.device == "CPU" and len(buffer) < tensor.nbytes:  # there, `copy_` fails on a part
                _copy(_fetch(tensor), start, buffer)
            else:
                remote.append(Range(tensor, start, buffer))
        host_memory.copy_large(large)
        device_copies.copy_to_host(remote)


class _OverlappedCopy:
    """Leaves a tensor for later only if a change to it would show, and copies the others at once."""

    def __init__(self, transfer: MindSporeTransfer) -> None:
        self._transfer = transfer
        self._on_host, self._on_device = HostOverlap(), device_overlap.DeviceOverlap()
        self._storages: list[Any] = []  # kept alive, because `set_data` may give a tensor another meanwhile

    def begin(self, tensors: Sequence[Any], buffers: Sequence[Array]) -> None:
        on_host, on_device, at_once = {}, {}, []
        for number, (tensor, buffer) in enumerate(zip(tensors, buffers, strict=True)):
            memory = self._transfer.alias(_initialised(tensor))
            if is_tensor := not isinstance(tensor, np.ndarray):
                self._storages.append(tensor.untyped_storage())
            # A card writes to pinned memory, such as offloaded optimizer state, without the kernel seeing it.
            if memory is not None and memory.flags.c_contiguous and not (is_tensor and tensor.is_pinned()):
                on_host[number] = as_bytes(memory), buffer
            elif memory is None and device_overlap.can_overlap(tensor, buffer):
                on_device[number] = tensor, buffer
            else:
                at_once.append(number)
        self._transfer.copy_out([tensors[number] for number in at_once], [buffers[number] for number in at_once])
        self._on_host.begin(on_host)
        self._on_device.begin(on_device)

    def bytes_left(self) -> int:
        """How much `begin` has left for later."""
        return self._on_host.bytes_left() + self._on_device.bytes_left()

    def finish(self) -> None:
        try:
            self._on_host.finish()
        finally:
            self._on_device.finish()
        self._storages.clear()

    def cancel(self) -> None:
        self._on_host.cancel()
        self._on_device.cancel()
        self._storages.clear()

    def is_intact(self, number: int) -> bool:
        return self._on_host.is_intact(number) and self._on_device.is_intact(number)

    def prepare_for_next(self) -> None:
        self._on_host.prepare_for_next()


def _initialised(tensor: Any) -> Any:
    if getattr(tensor, "init", None) is not None:
        if isinstance(tensor, ms.Parameter):
            tensor.init_data()
        else:
            tensor.asnumpy()  # runs the initializer
        if tensor.init is not None:
            raise LayoutError(f"{getattr(tensor, 'name', 'a tensor')} has no storage yet; call init_parameters_data()")
    return tensor


def _fetch(tensor: Any) -> Array:
    array = np.empty(tensor.shape, host_memory.NUMPY_DTYPES[tensor.dtype])
    device_copies.copy_to_host([Range(tensor, 0, as_bytes(array))])
    return array


def _copy(memory: Array, start: int, buffer: Array) -> None:
    if len(buffer) == memory.nbytes:
        np.copyto(np.ndarray(memory.shape, memory.dtype, buffer), memory)
    elif memory.flags.c_contiguous:
        buffer[:] = as_bytes(memory)[start : start + len(buffer)]
    else:
        first, end = start // memory.itemsize, -(-(start + len(buffer)) // memory.itemsize)
        buffer[:] = as_bytes(memory.flat[first:end])[: len(buffer)]
