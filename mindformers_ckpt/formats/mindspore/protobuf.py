"""Walking through protobuf messages by position.

A protobuf library parses a whole message in memory, and a `.ckpt` file is one message of many gigabytes. This finds
where each field lies, and reads only the small ones.
"""

from collections.abc import Callable, Iterator

_NUMBER, _BYTES = 0, 2  # the two wire types that MindSpore uses
_LONGEST_VARINT = 10
_LONGEST_TEXT = 1 << 16
_MOST_NUMBERS = 1 << 12

Field = int | range  # a number, or the positions of a text, a nested message or packed numbers


class MalformedError(ValueError):
    """The bytes are not the message that was expected."""


class TruncatedError(MalformedError):
    """A field is longer than the bytes that are there."""


class Messages:
    """The first `size` bytes that `read(offset, nbytes)` gives, which are fetched `window` bytes at a time."""

    def __init__(self, read: Callable[[int, int], bytes | bytearray], size: int, window: int) -> None:
        self.whole = range(size)
        self._read, self._window = read, window
        self._start, self._fetched = 0, b""

    def fields(self, message: Field) -> Iterator[tuple[int, Field]]:
        """Each field of a message in turn, with its number."""
        position, end = (span := as_span(message)).start, span.stop
        while position < end:
            key, start = self._varint(position, end)
            if key < 8 or key & 7 not in (_NUMBER, _BYTES):
                raise MalformedError(f"byte {position} does not start a field")
            value, position = self._varint(start, end)
            if key & 7 == _NUMBER:
                yield key >> 3, value
                continue
            if not 0 <= value <= end - position:
                raise self._overrun(start, end)
            yield key >> 3, range(position, position := position + value)

    def grouped(self, message: Field) -> dict[int, list[Field]]:
        """The fields of a small message, by number."""
        groups: dict[int, list[Field]] = {}
        for count, (number, field) in enumerate(self.fields(message)):
            if count == _MOST_NUMBERS:
                raise MalformedError(f"the message at byte {as_span(message).start} has too many fields")
            groups.setdefault(number, []).append(field)
        return groups

    def numbers(self, fields: list[Field]) -> tuple[int, ...]:
        """A repeated field, packed or not."""
        found = []
        for field in fields:
            if isinstance(field, int):
                found.append(field)
                continue
            position = field.start
            while position < field.stop:
                value, position = self._varint(position, field.stop)
                found.append(value)
                if len(found) > _MOST_NUMBERS:
                    raise MalformedError(f"the list at byte {field.start} is too long")
        return tuple(found)

    def text(self, field: Field) -> str:
        if len(span := as_span(field)) > _LONGEST_TEXT:
            raise MalformedError(f"the name at byte {span.start} is too long")
        try:
            return self.bytes_at(span.start, len(span)).decode()
        except UnicodeDecodeError:
            raise MalformedError(f"the name at byte {span.start} is not UTF-8") from None

    def bytes_at(self, start: int, nbytes: int) -> bytes:
        if start < self._start or start + nbytes > self._start + len(self._fetched):
            wanted = min(max(nbytes, self._window), self.whole.stop - start)
            self._start, self._fetched = start, bytes(self._read(start, wanted))
        return self._fetched[start - self._start : start - self._start + nbytes]

    def _varint(self, position: int, end: int) -> tuple[int, int]:
        """A signed 64-bit number, and the position after it."""
        value = 0
        for count, byte in enumerate(self.bytes_at(position, min(_LONGEST_VARINT, end - position))):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return (value + (1 << 63)) % (1 << 64) - (1 << 63), position + count + 1
        raise self._overrun(position, end)

    def _overrun(self, position: int, end: int) -> MalformedError:
        kind = TruncatedError if end == self.whole.stop else MalformedError
        return kind(f"the field at byte {position} runs past byte {end}")


def as_span(field: Field) -> range:
    if isinstance(field, int):
        raise MalformedError("a number stands where a text or a message should")
    return field


def only(fields: dict[int, list[Field]], number: int, what: str) -> Field:
    """A field that a message must have exactly once."""
    if len(found := fields.get(number, [])) != 1:
        raise MalformedError(f"a record has {len(found)} {what}s, where one is expected")
    return found[0]
