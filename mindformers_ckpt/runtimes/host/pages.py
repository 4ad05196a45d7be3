"""Zeroing host memory without touching it, so that the threads which then fill it share its page faults."""

import ctypes
import mmap

SMALLEST_BYTES = 256 << 10  # below this, writing the zeros is about as quick

_LIBC = ctypes.PyDLL(None)  # these calls are short, so they keep the GIL
_LIBC.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_LIBC.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p


def zero_lazily(address: int, nbytes: int) -> None:
    """Make an allocation read as zeros, by giving its whole pages back to the kernel. Huge ones may replace them."""
    end = address + nbytes
    first, last = address + -address % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if first >= last or not _give_back(first, last - first):
        ctypes.memset(address, 0, nbytes)
        return
    ctypes.memset(address, 0, first - address)
    ctypes.memset(last, 0, end - last)
    # With the pages at both ends, the advice for neighbours joins up, and the process gains no mappings.
    outer = address - address % mmap.PAGESIZE
    _LIBC.madvise(outer, end - outer, mmap.MADV_HUGEPAGE)


def _give_back(address: int, nbytes: int) -> bool:
    """Return whether the pages are gone. Those that are locked or shared stay, with their contents."""
    resident = ctypes.create_string_buffer(nbytes // mmap.PAGESIZE)
    if _LIBC.madvise(address, nbytes, mmap.MADV_DONTNEED) or _LIBC.mincore(address, nbytes, resident):
        return False
    return resident.raw == bytes(len(resident))
