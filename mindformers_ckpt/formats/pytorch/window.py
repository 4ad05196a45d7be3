"""A range of a file, read as if it were a whole one. DCP puts many small files end to end in each of its own."""

import io
from collections.abc import Sequence
from typing import IO, Any

from mindformers_ckpt.store.interface import Buffer, RangeReader
from mindformers_ckpt.store.location import Location

_BUFFER_BYTES = 2048


class Window(RangeReader):
    """The bytes from `start` on: `length` of them, or all if that is negative."""

    def __init__(self, file: RangeReader, path: Location, start: int = 0, length: int = -1) -> None:
        self.path = path
        self.bytes_read = 0
        self._file, self._start = file, start
        self._size = max(0, file.size() - start) if length < 0 else length

    def size(self) -> int:
        return self._size

    def read_into(self, buffers: Sequence[Buffer], offset: int, *, is_private: bool = False) -> int:
        (buffer,) = buffers
        room = memoryview(buffer)[: max(0, self._size - offset)]  # type: ignore[arg-type]
        count = self._file.read_into([room], self._start + offset) if room else 0
        self.bytes_read += count
        return count

    def stream(self) -> IO[bytes]:
        """Return the same bytes for `zipfile` and `pickle`."""
        return io.BufferedReader(_Stream(self), _BUFFER_BYTES)


class _Stream(io.RawIOBase):
    def __init__(self, window: Window) -> None:
        self._window, self._position = window, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._window.size()}[whence]
        if origin + offset < 0:
            raise OSError("cannot seek to before the start")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = self._window.read_into([buffer], self._position)
        self._position += count
        return count
