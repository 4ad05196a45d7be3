"""Tensors whose memory on an Ascend card is in a private order, such as FRACTAL_NZ.

MindSpore's views and copies ignore that order, and it has no call that names a tensor's format. Only `asnumpy` heeds
it. So a twin of the tensor is given a known pattern for its memory, and `asnumpy` shows whether that is rearranged.
"""

from enum import Enum, auto
from functools import cache
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.ops.auto_generate import format_cast

from mindformers_ckpt.errors import LayoutError
from mindformers_ckpt.layout.dtypes import Array, as_bytes
from mindformers_ckpt.runtimes.host.transfer import Range
from mindformers_ckpt.runtimes.mindspore import device_copies

_NOTE = "_mfckpt_format"  # an attribute of a tensor: the address of its memory, and the format that was found there
_ACL_FRACTAL_NZ = 29
_PATTERN = np.arange(32 * 32, dtype=np.float16).reshape(32, 32)
_PATTERN_READ_AS_NZ = np.hstack(list(_PATTERN.reshape(2, 32, 16)))  # that format holds strips of 16 columns


class _Format(Enum):
    PLAIN = auto()
    FRACTAL_NZ = auto()
    OTHER = auto()


def is_private(tensor: Any) -> bool:
    return _format_of(tensor) is not _Format.PLAIN


class Unpacker:
    """Copies from tensors in private formats. It keeps a tensor's values until its last range has been asked for."""

    def __init__(self) -> None:
        self._unpacked: dict[int, tuple[Any, Array]] = {}  # by id; one for each file that is being written

    def copy_to_host(self, one: Range) -> None:
        kept = self._unpacked.pop(id(one.tensor), None)
        data = kept[1] if kept and one.start else as_bytes(one.tensor.asnumpy())
        end = one.start + len(one.buffer)
        one.buffer[:] = data[one.start : end]
        if end < len(data):
            self._unpacked[id(one.tensor)] = one.tensor, data


def overwrite(tensor: Any, values: Any) -> None:
    """Load a tensor in a private format with the values of a host tensor."""
    if _format_of(tensor) is _Format.FRACTAL_NZ:
        packed = format_cast(values, _ACL_FRACTAL_NZ)
        packed.data_ptr()  # waits until it has memory
        tensor.untyped_storage().copy_(packed.untyped_storage())
        device_copies.wait_for_card()
    elif isinstance(tensor, ms.Parameter):
        tensor.set_data(values)  # as MindSpore's own load does
    else:  # new memory would not reach the parameter that this may be an alias of
        raise LayoutError(
            f"a tensor of shape {tensor.shape} is in a private format of the card, and cannot be overwritten in place; "
            "load its Parameter, or load before format_cast"
        )


def _format_of(tensor: Any) -> _Format:
    if tensor.ndim < 2 or not tensor.size or not tensor.device.startswith("Ascend"):
        return _Format.PLAIN
    address, found = getattr(tensor, _NOTE, (None, _Format.PLAIN))
    if address != tensor.data_ptr():
        found = _try_pattern(tensor)
        setattr(tensor, _NOTE, (tensor.data_ptr(), found))
    return found


def _try_pattern(tensor: Any) -> _Format:
    twin = ms.Tensor(tensor)
    twin._update_data(_pattern_on_card())
    seen = twin.asnumpy()
    if np.array_equal(seen, _PATTERN):
        return _Format.PLAIN
    return _Format.FRACTAL_NZ if np.array_equal(seen, _PATTERN_READ_AS_NZ) else _Format.OTHER


@cache
def _pattern_on_card() -> Any:
    pattern = ms.mint.empty(_PATTERN.shape, dtype=ms.float16)
    pattern.copy_(ms.from_numpy(_PATTERN))
    pattern.data_ptr()  # raises here, where nothing is cached yet, if the card has dropped the copy
    return pattern
