"""Durable storage of a given rate, for both checkpointers: a real disk, behind a link that each byte has to cross."""

import io
import threading
import time
from contextlib import contextmanager

from torch.distributed.checkpoint.filesystem import FileSystem

from mindformers_ckpt.store.interface import RangeReader, Upload
from mindformers_ckpt.store.posix import PosixStore


class Link:
    def __init__(self, bytes_per_second):
        self._rate, self._free_at, self._lock = bytes_per_second, 0.0, threading.Lock()

    @contextmanager
    def carrying(self, nbytes):
        """Last until the bytes have crossed, after those of other threads. The disk works meanwhile."""
        with self._lock:
            self._free_at = arrival = max(self._free_at, time.perf_counter()) + nbytes / self._rate
        yield
        if (left := arrival - time.perf_counter()) > 0:
            time.sleep(left)


class LinkedStore(PosixStore):
    def __init__(self, link):
        self._link = link

    def open(self, key):
        return _Reader(super().open(key), self._link)

    def create(self, key, body_bytes=None, header_bytes=0):
        return _Upload(super().create(key, body_bytes, header_bytes), self._link)


class _Reader(RangeReader):
    def __init__(self, file, link):
        self._file, self._link = file, link

    def size(self):
        return self._file.size()

    def read_into(self, buffers, offset, *, is_private=False):
        with self._link.carrying(sum(map(len, buffers))):
            return self._file.read_into(buffers, offset)

    def close(self):
        self._file.close()


class _Upload(Upload):
    def __init__(self, file, link):
        self._file, self._link, self.threads = file, link, file.threads

    def write(self, data, offset):
        with self._link.carrying(len(data)):
            self._file.write(data, offset)

    def finish(self, header=b""):
        self._file.finish(header)

    def close(self):
        self._file.close()


class LinkedFileSystem(FileSystem):
    """For DCP's readers and writers."""

    def __init__(self, link):
        self._link = link

    @contextmanager
    def create_stream(self, path, mode):
        buffered = io.BufferedWriter if "w" in mode else io.BufferedReader
        with buffered(_File(path, mode, self._link)) as stream:
            yield stream


class _File(io.FileIO):
    def __init__(self, path, mode, link):
        super().__init__(path, mode)
        self._link = link

    def readinto(self, buffer):
        with self._link.carrying(len(buffer)):
            return super().readinto(buffer)

    def write(self, data):
        with self._link.carrying(len(data)):
            return super().write(data)
