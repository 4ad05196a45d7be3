"""Streaming a file to a bucket in numbered parts, so that the part with the header can go last."""

import hashlib
import threading
from collections.abc import Callable
from typing import Protocol

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.store.bucket import Bucket
from mindformers_ckpt.store.buffers import aligned_buffer
from mindformers_ckpt.store.interface import Buffer, Upload

MOST_PARTS = 9_999
_SMALLEST_PART = 5 << 20  # of all but the last


def md5(data: Buffer) -> bytes:
    return hashlib.md5(memoryview(data), usedforsecurity=False).digest()  # type: ignore[arg-type]


class Multipart(Protocol):
    """One object on its way. Parts count from 0, and come in any order and from any threads."""

    def send(self, part: int, data: Buffer) -> None: ...

    def complete(self) -> None: ...

    def close(self) -> None:
        """Free the parts, unless the upload was completed."""


class PartsUpload(Upload):
    """Whole parts go straight from the caller's memory. Others are gathered, and the first waits for the header."""

    def __init__(
        self, bucket: Bucket, key: str, body_bytes: int | None, header_bytes: int, begin: Callable[[str], Multipart]
    ) -> None:
        self._begin = begin
        self._bucket, self._key, self._body_bytes, self._header_bytes = bucket, key, body_bytes, header_bytes
        usual = bucket.limits.part_bytes
        self._part_bytes = usual * max(1, -(-(body_bytes or 0) // (usual * MOST_PARTS)))
        # The smallest first part takes the least memory, and the least time once the header is known.
        is_cut = (body_bytes or 0) > self._part_bytes >= 2 * _SMALLEST_PART
        self._first_bytes = _SMALLEST_PART if is_cut else self._part_bytes
        self._skipped = not is_cut  # some stores demand that parts are numbered with no gap
        self._gathering: dict[int, tuple[Array, int]] = {}  # by part: its buffer, and the bytes that are in it
        self._written = 0
        self._multipart: Multipart | None = None
        self._lock, self._beginning = threading.Lock(), threading.Lock()
        self.threads, self.wants_header_early = bucket.limits.requests, is_cut
        self._has_header = False

    def write(self, data: Buffer, offset: int) -> None:
        view = memoryview(data)  # type: ignore[arg-type]
        while len(view):
            part = 0 if offset < self._first_bytes else 1 + offset // self._part_bytes
            low, high = self._extent(part)
            start, count = offset - low, min(len(view), high - offset)
            assert count > 0, "more was written than the file's size"
            piece, view, offset = view[:count], view[count:], offset + count
            with self._lock:
                self._written += count
            if part and count == high - low:
                self._send(part, piece)
            else:
                self._gather(part, start if part else self._header_bytes + start, piece)

    def offer_header(self, header: Buffer) -> None:
        if self.wants_header_early:
            self._has_header = True
            self._gather(0, 0, memoryview(header))  # type: ignore[arg-type]

    def finish(self, header: Buffer = b"") -> None:
        if not self._has_header:
            first, filled = self._gathering.pop(0) if 0 in self._gathering else (aligned_buffer(self._header_bytes), 0)
            first.data[: len(header)] = memoryview(header)  # type: ignore[arg-type]
            if self._written == filled:
                self._bucket.send(self._key, first[: len(header) + filled])
                return
            self._send(0, first[: len(header) + filled])
        for part, (buffer, count) in self._gathering.items():
            self._send(part, buffer[:count])
        self._upload().complete()

    def close(self) -> None:
        self._gathering.clear()
        if self._multipart:
            self._multipart.close()
            self._multipart = None

    def _extent(self, part: int) -> tuple[int, int]:
        """Part 1 is what part 0 leaves of the usual size, which may be nothing."""
        low = max(self._first_bytes, (part - 1) * self._part_bytes) if part else 0
        high = part * self._part_bytes if part else self._first_bytes
        return low, high if self._body_bytes is None else min(high, self._body_bytes)

    def _gather(self, part: int, start: int, piece: memoryview) -> None:
        """Add to a part, and send it once it is whole. The first has the header in front."""
        with self._lock:
            if part not in self._gathering:
                low, high = self._extent(part)
                self._gathering[part] = aligned_buffer(high - low + (0 if part else self._header_bytes)), 0
            buffer = self._gathering[part][0]
        buffer[start : start + len(piece)] = piece
        with self._lock:
            self._gathering[part] = buffer, (filled := self._gathering[part][1] + len(piece))
            if filled < len(buffer) or not (part or self._has_header):
                return
            del self._gathering[part]
        self._send(part, buffer)

    def _send(self, part: int, data: Buffer) -> None:
        self._upload().send(max(0, part - self._skipped), data)

    def _upload(self) -> Multipart:
        with self._beginning:
            self._multipart = self._multipart or self._begin(self._key)
            return self._multipart
