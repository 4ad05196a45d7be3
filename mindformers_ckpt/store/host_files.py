"""What the local tier needs of a host's own files beyond a `Store`: mapping them, reusing their pages, and locks."""

import ctypes
import mmap
import os
import weakref
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.store.host_memory import check_memory_for
from mindformers_ckpt.store.interface import Buffer, Upload
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.posix import PosixStore, typed_errors
from mindformers_ckpt.store.system_calls import File

_POPULATE_WRITE = 23  # advice that Linux knows from 5.14 on

# Python's own mappings hold a descriptor, through which a forked data worker would keep the memory from being freed.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t

# This process's mappings, by device and inode. No other file can get the numbers of one that is mapped.
_mappings: "weakref.WeakValueDictionary[tuple[int, int], Array]" = weakref.WeakValueDictionary()


def identity_of(path: Location) -> tuple[int, int] | None:
    """What changes when a file is replaced or resized. None if it cannot be found."""
    with suppress(OSError):
        status = os.stat(str(path))
        return status.st_ino, status.st_size
    return None


def place_of(folder: Location) -> tuple[int, int]:
    """What ranks on one kernel have in common if they see the same folder. A missing one stands for its parent."""
    while not folder.exists():
        folder = folder.parent
    status = os.stat(str(folder))
    return status.st_dev, status.st_ino


def this_network() -> int:
    """What processes on one kernel have in common if they share a loopback interface."""
    return os.stat("/proc/self/ns/net").st_ino


def hold_lock(path: Location) -> File:
    """Lock a file of the caller's own, until it is closed or the process ends."""
    with typed_errors("write to", path.parent):
        file = PosixStore.calls.create(Path(str(path)), exclusive=False)
        file.lock()
    return file


def is_locked(path: Location) -> bool:
    with (
        typed_errors("read", path.parent),
        suppress(FileNotFoundError),
        closing(PosixStore.calls.open(Path(str(path)))) as file,
    ):
        return not file.lock()
    return False


class MappedFiles(PosixStore):
    """A store that takes the data of these mapped files, known by their names, as written already."""

    def __init__(self, files: dict[str, Array]) -> None:
        self._files = files

    def create(self, key: str, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        file = self._files.get(key.rpartition("/")[2])
        return super().create(key, body_bytes, header_bytes) if file is None else _InPlace(file, header_bytes)

    def delete(self, key: str) -> None:
        if key.rpartition("/")[2] not in self._files:  # a failed save leaves those for the next
            super().delete(key)


class _InPlace(Upload):
    def __init__(self, file: Array, header_bytes: int) -> None:
        self._header, self._body = file[:header_bytes], file[header_bytes:]

    def write(self, data: Buffer, offset: int) -> None:
        if np.frombuffer(data, np.uint8).ctypes.data != self._body.ctypes.data + offset:
            raise ValueError("a mapped file takes only its own bytes")

    def finish(self, header: Buffer = b"") -> None:
        self._header[:] = np.frombuffer(header, np.uint8)

    def close(self) -> None:
        return None


def mapping_of(path: Location) -> Array | None:
    """Find this process's mapping of a file, if it has one and the file still has all of its pages."""
    with suppress(OSError):
        status = os.stat(str(path))
        mapped = _mappings.get((status.st_dev, status.st_ino))
        if mapped is not None and len(mapped) == status.st_size <= status.st_blocks * 512:
            return mapped
    return None


def map_file(path: Location, nbytes: int) -> Array:
    """Map a file for writing at this size. One that exists keeps its pages and its bytes.

    All pages are reserved first, because a mapped file that finds no room ends the process.
    """
    mapped = mapping_of(path)
    if mapped is not None and len(mapped) > nbytes:
        path.delete()  # so does reading a mapping past the end of its file
    del mapped
    with typed_errors("write to", path), closing(PosixStore.calls.create(Path(str(path)), exclusive=False)) as file:
        status = os.fstat(file.fileno())
        check_memory_for(path, nbytes - status.st_blocks * 512)
        file.resize(nbytes)
        os.posix_fallocate(file.fileno(), 0, nbytes)
        address = _libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for advice in (mmap.MADV_DONTFORK, _POPULATE_WRITE):
        _libc.madvise(address, nbytes, advice)
    block = (ctypes.c_ubyte * nbytes).from_address(address)
    weakref.finalize(block, _unmap, address, nbytes, os.getpid()).atexit = False  # a save may go on at exit
    _mappings[status.st_dev, status.st_ino] = memory = np.frombuffer(memoryview(block), np.uint8)
    return memory


def _unmap(address: int, nbytes: int, owner: int) -> None:
    if os.getpid() == owner:
        _libc.munmap(address, nbytes)
