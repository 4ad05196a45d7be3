"""Zeroing host memory without touching it, so that the threads which then fill it share its page faults."""

import ctypes
import mmap

SMALLEST_BYTES = 256 << 10  # below this, writing the zeros is about as quick

_LIBC = ctypes.PyDLL(None)  # these calls are short, so they keep the GIL
_LIBC.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_LIBC.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p


def zero_lazily(address: int, nbytes: int) -> None:
    """Make an allocation read as zeros. Unless most of its pages are there already, the kernel zeroes them later."""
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
    if _share_resident(address, nbytes) > 0.5:  # the allocator has reused them, and faults cost more than zeros
        return False
    return not _LIBC.madvise(address, nbytes, mmap.MADV_DONTNEED) and not _share_resident(address, nbytes)


def _share_resident(address: int, nbytes: int) -> float:
    pages = ctypes.create_string_buffer(nbytes // mmap.PAGESIZE)
    return 1.0 if _LIBC.mincore(address, nbytes, pages) else 1 - pages.raw.count(0) / len(pages)
