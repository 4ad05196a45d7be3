"""Asking Linux which pages of this process have been written to.

This is userfaultfd's asynchronous write protection, from Linux 6.7 on. It never blocks a writer: the kernel
notes the first write to a page, from whatever thread or library, and lets it through.
"""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from io import FileIO

# These calls are short, and taking the GIL back from a busy trainer after each would cost 5 ms.
_LIBC = ctypes.PyDLL(None, use_errno=True)
_LIBC_WITHOUT_GIL = ctypes.CDLL(None)

# From <linux/userfaultfd.h> and <linux/fs.h>.
_SYSTEM_CALLS = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _API_VERSION, _FEATURE_WP_ASYNC, _REGISTER_MODE_WP, _PROTECT = 1, 0xAA, 1 << 15, 2, 1
_API, _REGISTER, _UNREGISTER, _WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC018AA06, 0xC0606610
_SCAN_ARGUMENT_BYTES, _FAIL_UNLESS_WATCHED, _PAGE_IS_WRITTEN = 96, 2, 2
_MADV_COLLAPSE = 25
_HUGE_PAGE_BYTES = mmap.PAGESIZE**2 // 8  # what one page of eight-byte entries maps
_COLLAPSE_BYTES = 16 * _HUGE_PAGE_BYTES  # the kernel ends a call at some of the pages that it cannot move

Span = tuple[int, int]  # a first address, and the one after the last


class WriteWatch:
    """Construction and `watch` raise OSError where the kernel, or a container's rules, do not allow them."""

    def __init__(self) -> None:
        self._spans: list[Span] = []
        if (number := _SYSTEM_CALLS.get(platform.machine())) is None:
            raise OSError(f"userfaultfd is not known on {platform.machine()}")
        self._faults = FileIO(_checked(_LIBC.syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)))
        _control(self._faults, _API, _API_VERSION, _FEATURE_WP_ASYNC, 0)
        self._pages = FileIO("/proc/self/pagemap")

    def watch(self, spans: Iterable[Span]) -> None:
        for start, end in _joined_pages(spans):
            self._spans.append((start, end))
            try:
                _control(self._faults, _REGISTER, start, end - start, _REGISTER_MODE_WP, 0)
            except OSError:
                self._spans.pop()  # another watch may have these pages, and must keep them
                raise
            _control(self._faults, _WRITEPROTECT, start, end - start, _PROTECT)

    def was_written(self, start: int, end: int) -> bool:
        """Both addresses are multiples of the page size."""
        found = (ctypes.c_uint64 * 3)()
        where = _SCAN_ARGUMENT_BYTES, _FAIL_UNLESS_WATCHED, start, end, 0
        one_result = ctypes.addressof(found), 1, 1
        wanted = 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN
        return _control(self._pages, _PAGEMAP_SCAN, *where, *one_result, *wanted) > 0

    def close(self) -> None:
        # Closing alone would not end the watch while a forked worker has the descriptor.
        while self._spans:
            start, end = self._spans[-1]
            with suppress(OSError):
                _control(self._faults, _UNREGISTER, start, end - start)
            self._spans.pop()
        self._faults.close()
        self._pages.close()


def make_cheap_to_watch(spans: Iterable[Span]) -> None:
    """Ask for huge pages, since a watch takes time for each page. No byte changes, and a refusal does no harm."""
    for start, end in _joined_pages(spans):
        first, last = start + -start % _HUGE_PAGE_BYTES, end - end % _HUGE_PAGE_BYTES
        for low in range(first, last, _COLLAPSE_BYTES):
            nbytes = min(_COLLAPSE_BYTES, last - low)
            _LIBC_WITHOUT_GIL.madvise(ctypes.c_void_p(low), ctypes.c_size_t(nbytes), _MADV_COLLAPSE)


def _joined_pages(spans: Iterable[Span]) -> list[Span]:
    """Widen the spans to whole pages, and join those that touch, which saves system calls."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        start, end = start - start % mmap.PAGESIZE, end + -end % mmap.PAGESIZE
        if joined and start <= joined[-1][1]:
            start, earlier_end = joined.pop()
            end = max(end, earlier_end)
        joined.append((start, end))
    return joined


def _control(file: FileIO, request: int, *fields: int) -> int:
    argument = (ctypes.c_uint64 * len(fields))(*fields)
    return _checked(_LIBC.ioctl(file.fileno(), ctypes.c_ulong(request), argument))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
