"""Checking the CRC-32 of a zip file's record from the parts in which a load reads it."""

import threading

from zlib_ng.zlib_ng import crc32, crc32_combine

from mindformers_ckpt.store.interface import Buffer


class RecordCrc:
    """Parts may come in any order, from any thread and over several reads. With a part left out, nothing is checked."""

    def __init__(self, start: int, nbytes: int, expected: int) -> None:
        self._start, self._end, self._expected = start, start + nbytes, expected
        self._reached, self._crc = start, 0
        self._ahead: dict[int, tuple[int, int]] = {}  # the CRC and the length of each part, by its start
        self._lock = threading.Lock()

    def add(self, start: int, data: Buffer) -> bool:
        """Take the bytes at `start` in the file. Return False if they complete a record that is damaged."""
        crc = crc32(data)
        if len(data) == self._end - self._start:
            return crc == self._expected
        with self._lock:
            self._ahead[start] = crc, len(data)
            while part := self._ahead.pop(self._reached, None):
                self._crc = crc32_combine(self._crc, *part)
                self._reached += part[1]
            if self._reached < self._end:
                return True
            whole, self._reached, self._crc = self._crc, self._start, 0
        return whole == self._expected
