"""A snapshot whose memory is a rank's files in the local folder, so that taking it is all the writing there is."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from mindformers_ckpt.engine.save.handle import SaveHandle
from mindformers_ckpt.engine.save.planner import AgreedSave
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.engine.state import Transfer
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.rank_writer import stamp
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.root.local_folder import PartName
from mindformers_ckpt.store.interface import Buffer, Upload
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.posix import PosixStore, typed_errors
from mindformers_ckpt.threads import Pool

_CHUNK_BYTES = 16 << 20
_POPULATE_WRITE = 23  # advice that Linux knows from 5.14 on

# Python's own mappings hold a descriptor, through which a forked data worker would keep the memory from being freed.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


def file_sizes(save: AgreedSave, rank: int) -> dict[str, tuple[int, int]]:
    """The bytes of the header and of the data, for each of a rank's files of weights and optimizer state."""
    metadata, ranks = stamp(save.attempt_id, rank), save.plan.assignment.job.world_size
    return {
        paths.rank_file(kind, save.settings.prefix, rank, ranks, None, part): (
            file.data_start(metadata),
            file.data_bytes,
        )
        for (kind, part), file in save.plan.layouts.items()
    }


def keep_only(folder: Location, names: Collection[str]) -> None:
    for name in set(folder.list()).difference(names):
        (folder / name).delete()


class Slot:
    """The mapped files of one part. They pass from step to step by renaming their folder, and keep their pages."""

    def __init__(self, draft: Location, save: AgreedSave, rank: int, transfer: Transfer, helpers: Pool) -> None:
        self.folder = draft
        self.part: PartName | None = None  # None while it is a draft
        self.upload: SaveHandle | None = None  # the last save to the root that took its bytes from here
        sizes = file_sizes(save, rank)
        keep_only(draft, sizes)
        self._files = {name: _mapped(draft / name, sum(size)) for name, size in sizes.items()}
        self._identities = self._identify()
        images = [self._files[name][start:] for name, (start, _) in sizes.items()]
        for image in images:
            transfer.pin(image)
        self.snapshot = Snapshot(save.plan, transfer, helpers, _CHUNK_BYTES, images)

    @property
    def is_uploading(self) -> bool:
        return self.upload is not None and not self.upload.done()

    def is_intact(self) -> bool:
        """Whether the files are still those that were mapped. A write to one that has shrunk would end the process."""
        with suppress(OSError):
            return self._identify() == self._identities
        return False

    def start_over(self, draft: Location) -> None:
        """`draft` is the new name of the folder."""
        self.folder, self.part = draft, None
        keep_only(draft, self._files)

    def for_writing(self) -> Location:
        """The folder, in a store that takes the data of the mapped files as written already."""
        return Location(_MappedFiles(self._files), self.folder.key)

    def publish(self, part: PartName, manifest: bytes) -> None:
        (self.folder / paths.MANIFEST).put(manifest)
        self.folder.rename(target := self.folder.parent / str(part))
        self.folder, self.part = target, part

    def _identify(self) -> list[tuple[int, int]]:
        return [
            (status.st_ino, status.st_size) for status in (os.stat(str(self.folder / name)) for name in self._files)
        ]


class _MappedFiles(PosixStore):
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


def _mapped(path: Location, nbytes: int) -> Array:
    """All pages are reserved first, because a mapped file that finds no room ends the process."""
    with typed_errors("write to", path), closing(PosixStore.calls.create(Path(str(path)), exclusive=False)) as file:
        file.resize(nbytes)
        os.posix_fallocate(file.fileno(), 0, nbytes)
        address = _libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for advice in (mmap.MADV_DONTFORK, _POPULATE_WRITE):
        _libc.madvise(address, nbytes, advice)
    block = (ctypes.c_ubyte * nbytes).from_address(address)
    weakref.finalize(block, _unmap, address, nbytes, os.getpid()).atexit = False  # a save may go on at exit
    return np.frombuffer(memoryview(block), np.uint8)


def _unmap(address: int, nbytes: int, owner: int) -> None:
    if os.getpid() == owner:
        _libc.munmap(address, nbytes)
