"""Moving the bytes of tensors that are in host memory. Each framework's transfer adds its tensors and its devices."""

import ctypes
import logging
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache
from itertools import compress, repeat
from operator import not_
from typing import Any, NamedTuple, Protocol

import numpy as np

from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.runtimes.host import memory as host_memory
from mindformers_ckpt.runtimes.host.overlap import HostOverlap
from mindformers_ckpt.store.buffers import aligned_buffer


class Range(NamedTuple):
    """As many of a tensor's row-major bytes as the flat buffer holds, from `start` on."""

    tensor: Any
    start: int
    buffer: Array


class DeviceOverlap(Protocol):
    """The part of an `OverlappedCopy` that takes tensors on a card."""

    def takes(self, tensor: Any, buffer: Array) -> bool:
        """Whether this copy can be left for later, and a change to the tensor would show."""

    def begin(self, copies: Mapping[int, tuple[Any, Array]]) -> None: ...
    def bytes_left(self) -> int: ...
    def finish(self) -> None: ...
    def wait_for(self, count: int) -> None: ...
    def cancel(self) -> None: ...
    def is_intact(self, number: int) -> bool: ...


class HostTransfer:
    """The `Transfer` of NumPy arrays."""

    def allocate(self, nbytes: int) -> Array:
        return aligned_buffer(nbytes)

    def pin(self, memory: Array) -> None:
        return None

    def copy_out(self, tensors: Sequence[Any], buffers: Iterable[Array]) -> None:
        self._copy_out(zip(tensors, [0] * len(tensors), buffers, strict=True))

    def addresses_of(self, tensors: Sequence[Any]) -> Array:
        are_arrays = list(map(isinstance, tensors, repeat(np.ndarray)))
        arrays, others = list(compress(tensors, are_arrays)), list(compress(tensors, map(not_, are_arrays)))
        distinct = dict(zip(map(id, arrays), arrays, strict=True))  # a group's weights share one record of settings
        found = dict(zip(distinct, map(_address_of_array, distinct.values()), strict=True))
        addresses, mask = np.zeros(len(tensors), np.int64), np.array(are_arrays, bool)
        addresses[mask] = list(map(found.__getitem__, map(id, arrays)))
        addresses[~mask] = self.host_addresses(others) if others else ()
        return addresses

    def copy_ranges_out(self, tensors: Sequence[Any], starts: Sequence[int], buffers: Iterable[Array]) -> None:
        ranges = list(zip(tensors, starts, buffers, strict=True))
        for tensor, start, buffer in ranges:
            if start % tensor.itemsize or not 0 <= start <= tensor.nbytes - len(buffer):
                raise ValueError(f"cannot copy {len(buffer)} bytes from offset {start} of {tensor.nbytes}")
        self._copy_out(ranges)

    def overlapped_copy(self) -> "WatchedCopy":
        return WatchedCopy(self, None)

    def copy_in(self, tensors: Sequence[Any], arrays: Sequence[Array]) -> None:
        remote = []
        for tensor, array in zip(tensors, arrays, strict=True):
            if array.size and (memory := self.alias(tensor)) is not None:
                np.copyto(memory, array)
            elif isinstance(tensor, np.ndarray):
                np.copyto(np.asarray(tensor), array)
            elif array.size:
                remote.append(Range(tensor, 0, as_bytes(array)))
        if remote:
            self.copy_to_device(remote)

    def has_values(self, tensor: Any) -> bool:
        return True

    def takes_ranges(self, tensor: Any) -> bool:
        return isinstance(tensor, np.ndarray) or bool(tensor.is_contiguous())

    def copy_ranges_in(self, tensors: Sequence[Any], starts: Sequence[int], buffers: Sequence[Array]) -> None:
        remote = []
        for tensor, start, buffer in zip(tensors, starts, buffers, strict=True):
            if isinstance(tensor, np.ndarray):
                first, values = start // tensor.itemsize, buffer.view(tensor.dtype.newbyteorder("="))
                np.asarray(tensor).flat[first : first + len(values)] = values
            else:
                remote.append(Range(tensor, start, buffer))
        if remote:
            self.copy_to_device(remote)

    def to_array(self, value: Any) -> Array | None:
        if not isinstance(value, np.ndarray):
            return None
        return self.alias(value) if value.dtype.isnative else np.asarray(value, value.dtype.newbyteorder("="))

    def to_tensor(self, array: Array) -> Any:
        return array.copy()

    def alias(self, tensor: Any) -> Array | None:
        array = np.asarray(tensor)  # a subclass, such as a matrix, has its own ideas of shapes and views
        if not array.dtype.isnative:
            return None
        # An array from `asnumpy` has MindSpore's own bfloat16.
        return array if array.dtype.isbuiltin == 1 else array.view(DTYPES[array.dtype.name].numpy)

    def storage_id(self, tensor: Any) -> Hashable:
        address = tensor.nbytes and (tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr())
        return address or (id(tensor),)

    def stateful(self, value: Any) -> Any:
        has_methods = callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
        return value if has_methods else None

    def random_state(self) -> Any:
        return None

    def set_random_state(self, state: Any) -> bool:
        return True  # the engine restores NumPy's generator, whatever the runtime

    # A framework's transfer overrides the rest. None of these is called with an array.

    def address_of(self, tensor: Any) -> int:
        """Where a contiguous tensor starts in host memory, or 0 for any other tensor."""
        raise NotImplementedError

    def host_addresses(self, tensors: Sequence[Any]) -> Sequence[int]:
        """Give what `address_of` gives for each, though this may give 0 for a tensor that has no values yet."""
        raise NotImplementedError

    def copy_to_host(self, ranges: Sequence[Range]) -> None:
        """Copy from tensors that have no `alias`."""
        raise NotImplementedError

    def copy_to_device(self, ranges: Sequence[Range]) -> None:
        """Copy to tensors that have no `alias`. No range is empty, and it is all of one unless that `takes_ranges`."""
        raise NotImplementedError

    def _copy_out(self, ranges: Iterable[tuple[Any, int, Array]]) -> None:
        remote, large = [], []
        for tensor, start, buffer in ranges:
            if not isinstance(tensor, np.ndarray) and (address := self.address_of(tensor)):
                if len(buffer) < host_memory.LARGE_BYTES:
                    host_memory.copy_contiguous(address + start, buffer)
                else:
                    large.append((address + start, buffer))
            elif (memory := self.alias(tensor)) is None and isinstance(tensor, np.ndarray):
                copy_range(np.asarray(tensor), start, buffer)
            elif memory is None:
                remote.append(Range(tensor, start, buffer))
            elif len(buffer) >= host_memory.LARGE_BYTES and memory.flags.c_contiguous:
                large.append((memory.ctypes.data + start, buffer))
            elif len(buffer):
                copy_range(memory, start, buffer)
        host_memory.copy_large(large)
        if remote:
            self.copy_to_host(remote)


class WatchedCopy:
    """An `OverlappedCopy` that leaves a tensor for later only if a change to it would show, and copies the others."""

    def __init__(self, transfer: HostTransfer, on_device: DeviceOverlap | None) -> None:
        self._transfer, self._on_host, self._on_device = transfer, HostOverlap(), on_device
        self._storages: list[Any] = []  # kept alive, because a tensor may be given another meanwhile

    def begin(self, tensors: Sequence[Any], buffers: Sequence[Array]) -> None:
        on_host, on_device, at_once = {}, {}, []
        for number, (tensor, buffer) in enumerate(zip(tensors, buffers, strict=True)):
            memory = self._transfer.alias(tensor)
            if is_tensor := not isinstance(tensor, np.ndarray):
                self._storages.append(tensor.untyped_storage())
            # A card writes to pinned memory, such as offloaded optimizer state, without the kernel seeing it.
            if memory is not None and memory.flags.c_contiguous and not (is_tensor and tensor.is_pinned()):
                on_host[number] = as_bytes(memory), buffer
            elif memory is None and is_tensor and self._on_device and self._on_device.takes(tensor, buffer):
                on_device[number] = tensor, buffer
            else:
                at_once.append(number)
        self._transfer.copy_out([tensors[number] for number in at_once], [buffers[number] for number in at_once])
        self._on_host.begin(on_host)
        if self._on_device and on_device:
            self._on_device.begin(on_device)

    def bytes_left(self) -> int:
        return self._on_host.bytes_left() + (self._on_device.bytes_left() if self._on_device else 0)

    def finish(self) -> None:
        try:
            self._on_host.finish()
        finally:
            if self._on_device:
                self._on_device.finish()
        self._storages.clear()

    def wait_for(self, count: int) -> None:
        if self._on_device:
            self._on_device.wait_for(count)

    def cancel(self) -> None:
        self._on_host.cancel()
        if self._on_device:
            self._on_device.cancel()
        self._storages.clear()

    def is_intact(self, number: int) -> bool:
        return self._on_host.is_intact(number) and (not self._on_device or self._on_device.is_intact(number))

    def prepare_for_next(self) -> None:
        self._on_host.prepare_for_next()


def _address_of_array(array: Array) -> int:
    if not (array.flags.c_contiguous and array.dtype.isnative):
        return 0
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # quicker than NumPy's way
    except (TypeError, ValueError):  # it is read-only or empty, or has a dtype such as bfloat16
        return array.ctypes.data


def copy_range(memory: Array, start: int, buffer: Array) -> None:
    """Fill a flat buffer with an array's row-major bytes from `start` on, in this machine's byte order."""
    dtype = memory.dtype if memory.dtype.isnative else memory.dtype.newbyteorder("=")
    if len(buffer) == memory.nbytes:
        np.copyto(np.ndarray(memory.shape, dtype, buffer), memory)
    elif memory.flags.c_contiguous and memory.dtype.isnative:
        buffer[:] = as_bytes(memory)[start : start + len(buffer)]
    else:
        first, end = start // memory.itemsize, -(-(start + len(buffer)) // memory.itemsize)
        buffer[:] = as_bytes(memory.flat[first:end].astype(dtype, copy=False))[: len(buffer)]


@cache
def warn_unpinned(reason: str) -> None:
    """Say, once for each reason, that a card's runtime would not pin host memory."""
    logging.getLogger("mindformers_ckpt").warning(
        "Host memory could not be pinned: %s. Saves and loads still work, but more slowly. On CUDA, nothing overlaps.",
        reason,
    )
