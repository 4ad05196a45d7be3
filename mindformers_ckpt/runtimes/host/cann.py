"""The calls that go straight to CANN, Ascend's runtime, under either framework: pinning, and reading a card's memory.

The frameworks' own pools round each request for pinned memory up to a power of two and never give it back. Every
function here takes the number of a card that the job has opened, works on any thread, and raises `RuntimeError` if CANN
refuses.
"""

import ctypes
import mmap
import os
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int32, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.store.buffers import ALIGNMENT

_DEVICE_TO_HOST = 2
_MAPPED_AND_PINNED = 0x2 | 0x10000000  # the second flag alone only makes a note, on all but the newest drivers
_PINNED_LOCATION = 0
_LAST_KERNEL_THAT_CANNOT_REGISTER = (5, 10)  # there, says CANN's manual, registered pages misbehave

_pinned: dict[int, int] = {}  # the size of each block, by its address


def allocate(nbytes: int, card: int) -> Array:
    """Return pinned bytes, aligned for direct I/O. They are freed when the last view of them goes."""
    address, size = c_void_p(), nbytes + ALIGNMENT
    with _bound_to(card):
        _call("aclrtMallocHost", byref(address), c_size_t(size), slow=True)
    if not address.value:
        raise RuntimeError("aclrtMallocHost gave no memory")
    block = (ctypes.c_ubyte * size).from_address(address.value)
    _keep_pinned(block, address.value, size, card, "aclrtFreeHost")
    start = -address.value % ALIGNMENT
    return np.frombuffer(memoryview(block), np.uint8)[start : start + nbytes]


def register(buffer: Array, card: int) -> None:
    """Pin the pages of a view of the caller's own mapping, until the mapping's last view goes."""
    release = os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) <= _LAST_KERNEL_THAT_CANNOT_REGISTER:
        raise RuntimeError(f"CANN cannot pin mapped files under Linux {release}")
    address = buffer.ctypes.data - buffer.ctypes.data % mmap.PAGESIZE
    size = buffer.ctypes.data + len(buffer) - address
    size += -size % mmap.PAGESIZE
    with _bound_to(card):
        _call("aclrtHostRegisterV2", c_void_p(address), c_size_t(size), _MAPPED_AND_PINNED, slow=True)
    _keep_pinned(buffer.base, address, size, card, "aclrtHostUnregister")


def is_pinned(buffer: Array) -> bool:
    """Whether `allocate` or `register` has pinned all of this buffer."""
    first = buffer.ctypes.data
    return any(start <= first <= start + size - len(buffer) for start, size in _pinned.copy().items())


def read(address: int, buffer: Array, card: int) -> None:
    """Fill a buffer, pinned or not, from a card's memory. This waits for no stream, and releases the GIL."""
    size = c_size_t(len(buffer))
    with _bound_to(card):
        _call("aclrtMemcpy", c_void_p(buffer.ctypes.data), size, c_void_p(address), size, _DEVICE_TO_HOST, slow=True)


def _keep_pinned(owner: Any, address: int, size: int, card: int, undo: str) -> None:
    """Record a block for as long as `owner` lives, unless CANN denies that it is pinned."""
    release = weakref.finalize(owner, _release, address, card, undo, os.getpid())
    release.atexit = False  # a save may still be writing from the block, and the framework may have closed the card
    if not (_counts_as_pinned(address, card) and _counts_as_pinned(address + size - 1, card)):
        release()
        raise RuntimeError("CANN reported success, but does not count the memory as pinned")
    _pinned[address] = size


def _counts_as_pinned(address: int, card: int) -> bool:
    attributes = (ctypes.c_uint32 * 7)()  # aclrtPtrAttributes, whose second field is the kind of memory
    try:
        with _bound_to(card):
            _call("aclrtPointerGetAttributes", c_void_p(address), attributes)
    except RuntimeError:
        return True  # an older CANN or driver cannot be asked, so its first answer stands
    return bool(attributes[1] == _PINNED_LOCATION)


def _release(address: int, card: int, undo: str, owner: int) -> None:
    """The last view may go on any thread, on a failed card, or in a forked worker, which must not call CANN."""
    _pinned.pop(address, None)
    if os.getpid() == owner:
        with suppress(RuntimeError), _bound_to(card):
            _call(undo, c_void_p(address), slow=True)


@contextmanager
def _bound_to(card: int) -> Iterator[None]:
    """Without this, a new thread's first call would fail, or would open card 0."""
    cann, context, current = _library(slow=False), c_void_p(), c_int32(-1)
    if cann.aclrtGetCurrentContext(byref(context)) == 0 and context:
        cann.aclrtGetDevice(byref(current))
    if current.value == card:
        yield
        return
    try:
        _call("aclrtSetDevice", card)
        yield
    finally:
        if context:
            cann.aclrtSetCurrentContext(context)


def _call(name: str, *arguments: Any, slow: bool = False) -> None:
    if (function := getattr(_library(slow=slow), name, None)) is None:
        raise RuntimeError(f"this release of CANN has no {name}")
    if error := function(*arguments):
        raise RuntimeError(f"CANN answered {name} with error {error}")


@cache
def _library(*, slow: bool) -> ctypes.CDLL:
    """Only slow calls release the GIL, since a thread beside training may wait milliseconds to get it back."""
    return (ctypes.CDLL if slow else ctypes.PyDLL)("libascendcl.so")
