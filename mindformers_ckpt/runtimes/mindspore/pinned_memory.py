"""Host memory that an Ascend card can copy to and from without blocking.

It comes straight from CANN. MindSpore's own pool rounds each request up to a power of two and never gives it back.
"""

import ctypes
import os
import weakref
from functools import cache

import mindspore as ms
import numpy as np

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.host.transfer import warn_unpinned
from mindformers_ckpt.store.buffers import ALIGNMENT, aligned_buffer

_blocks: dict[int, int] = {}  # the size of each live allocation, by its address


def has_accelerator() -> bool:
    return bool(ms.get_current_device().device_target != "CPU")


def allocate(nbytes: int) -> Array:
    """Return aligned bytes that are pinned if possible. They are freed when the last view of them goes."""
    if not (nbytes and has_accelerator()):
        return aligned_buffer(nbytes)
    if (device := ms.get_current_device().device_target) != "Ascend":
        warn_unpinned(f"only Ascend's runtime is supported, and the device is {device}")
        return aligned_buffer(nbytes)
    ms.runtime.current_stream().query()  # opens the card and binds it to this thread, as CANN requires
    address, context, size = ctypes.c_void_p(), ctypes.c_void_p(), nbytes + ALIGNMENT
    if error := _cann().aclrtMallocHost(ctypes.byref(address), ctypes.c_size_t(size)):
        warn_unpinned(f"CANN answered with error {error}")
        return aligned_buffer(nbytes)
    assert address.value
    _cann().aclrtGetCurrentContext(ctypes.byref(context))
    block = (ctypes.c_ubyte * size).from_address(address.value)
    # At exit, a save may still be writing from the block, and MindSpore may have closed the card.
    weakref.finalize(block, _free, address.value, context, os.getpid()).atexit = False
    _blocks[address.value] = size
    start = -address.value % ALIGNMENT
    return np.ctypeslib.as_array(block)[start : start + nbytes]


def is_pinned(buffer: Array) -> bool:
    address = buffer.ctypes.data
    return any(start <= address < start + size for start, size in list(_blocks.items()))


def _free(address: int, context: ctypes.c_void_p, owner: int) -> None:
    """The last view may go on any thread, or in a forked worker, which must not talk to the card."""
    _blocks.pop(address, None)
    if os.getpid() == owner:
        _cann().aclrtSetCurrentContext(context)
        _cann().aclrtFreeHost(ctypes.c_void_p(address))


@cache
def _cann() -> ctypes.CDLL:
    return ctypes.CDLL("libascendcl.so")
