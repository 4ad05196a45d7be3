"""What `torch.save` writes: a pickle, and the storages that its tensors are views of.

Since PyTorch 1.6 that is a zip file whose members are not compressed. Before, the storages followed the pickle.
"""

import io
import struct
import zipfile
from collections.abc import Iterable
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from mindformers_ckpt.errors import DamagedCheckpointError, UnsupportedFormatError
from mindformers_ckpt.formats.huggingface import LFS_POINTER
from mindformers_ckpt.formats.pytorch.pickles import unpickle
from mindformers_ckpt.formats.pytorch.window import Window
from mindformers_ckpt.layout.dtypes import ITEMSIZE

_ZIP = b"PK\x03\x04"
_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and of the padding
_DESCRIPTOR = b"PK\x07\x08"  # follows a member's bytes, and is followed by their CRC
DESCRIPTOR_BYTES = 8
_CRC_BYTES = 4 << 20
_LONGEST_GAP, _LONGEST_RUN = 8 << 10, 1 << 20  # between headers that share a read, and of such a read
OPENING_BYTES = 32


class Member(NamedTuple):
    start: int  # of its bytes, except that the index of a zip file has that of its header
    nbytes: int
    crc: int = 0  # or 0 if none was worked out


def is_archive(opening: bytes | bytearray) -> bool:
    """Whether a file with these first `OPENING_BYTES` was written by `torch.save`."""
    return opening.startswith(_ZIP) or (opening.startswith(b"\x80") and _OLD_MAGIC in opening)


class Archive:
    """The index of one `torch.save`. It holds no file open, so each method is given the window again.

    Attributes:
        value: What was saved, as `unpickle` returns it.
        pickle_bytes: The length of its pickle.
    """

    def __init__(self, window: Window) -> None:
        path, opening = window.path, window.read(0, OPENING_BYTES)
        if opening.startswith(LFS_POINTER):
            raise DamagedCheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`", file=path)
        if not is_archive(opening):
            if len(opening) < OPENING_BYTES:
                raise DamagedCheckpointError(f"{path} is truncated", file=path)
            raise UnsupportedFormatError(f"{path} was not written by torch.save", file=path)
        self._is_zip = opening.startswith(_ZIP)
        self._storages: dict[str, Member] = {}
        self._checked: dict[str, Member] = {}
        self._data_starts: dict[int, int] = {}  # by the starts of their headers
        self.value: Any = None
        self.pickle_bytes = 0
        if self._is_zip:
            self._read_zip(window)
        else:
            self._read_old(window)

    def find(self, window: Window, storage: str) -> Member:
        """Return where a storage's bytes lie in the window."""
        if (member := self._storages.get(storage)) is None:
            raise DamagedCheckpointError(f"{window.path} lacks its storage {storage!r}", file=window.path)
        start = member.start
        if self._is_zip:
            start = self._data_starts.get(start) or _data_start(window, start)
        return Member(start, member.nbytes, member.crc)

    def runs_of_headers(self, storages: Iterable[str]) -> list[list[int]]:
        """Group the headers of these storages for `read_headers`. Those of small neighbours go together."""
        runs: list[list[int]] = []
        for start in sorted({self._storages[key].start for key in storages if self._is_zip and key in self._storages}):
            if runs and start - runs[-1][-1] <= _LONGEST_GAP and start - runs[-1][0] <= _LONGEST_RUN:
                runs[-1].append(start)
            else:
                runs.append([start])
        return runs

    def read_headers(self, window: Window, run: list[int]) -> None:
        """Spare `find` a read for each of these headers."""
        data = window.read(run[0], run[-1] - run[0] + _LOCAL_HEADER.size)
        for start in run:
            header = data[start - run[0] : start - run[0] + _LOCAL_HEADER.size]
            self._data_starts[start] = start + _header_bytes(window, header)

    def check_crcs(self, window: Window) -> None:
        """Read every member that has a CRC, and raise unless it matches."""
        for name, member in self._checked.items():
            start, crc = _data_start(window, member.start), 0
            for offset in range(0, member.nbytes, _CRC_BYTES):
                crc = crc32(window.read(start + offset, min(_CRC_BYTES, member.nbytes - offset)), crc)
            if crc != member.crc:
                raise DamagedCheckpointError(
                    f"{window.path} is damaged: the CRC of {name!r} does not match", file=window.path
                )

    def _read_zip(self, window: Window) -> None:
        path = window.path
        try:
            with zipfile.ZipFile(window.stream()) as archive:
                listed = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
            raise DamagedCheckpointError(f"{path} is truncated or damaged: {error}", file=path) from None
        if "data.pkl" not in listed or "constants.pkl" in listed:
            raise UnsupportedFormatError(f"{path} is TorchScript or another zip file, not a torch.save", file=path)
        if any(info.compress_type != zipfile.ZIP_STORED for info in listed.values()):
            raise UnsupportedFormatError(f"{path} has been compressed; load it and torch.save it again", file=path)
        members = {name: Member(info.header_offset, info.file_size, info.CRC) for name, info in listed.items()}
        if any(not 0 <= member.start <= window.size() - member.nbytes for member in members.values()):
            raise DamagedCheckpointError(f"{path} is damaged: a member lies outside the file", file=path)

        def contents(name: str) -> bytearray:
            return window.read(_data_start(window, members[name].start), members[name].nbytes)

        if "byteorder" in members and contents("byteorder") == b"big":
            raise UnsupportedFormatError(f"{path} was saved on a big-endian machine", file=path)
        pickled = contents("data.pkl")
        if members["data.pkl"].crc not in (0, crc32(pickled)):
            raise DamagedCheckpointError(f"{path} is damaged: the CRC of its pickle does not match", file=path)
        self.value, self.pickle_bytes = unpickle(io.BytesIO(pickled), path).value, len(pickled)
        self._storages = {name.removeprefix("data/"): one for name, one in members.items() if name.startswith("data/")}
        self._checked = {name: member for name, member in members.items() if member.crc}

    def _read_old(self, window: Window) -> None:
        path, stream = window.path, window.stream()
        _magic, _version, _machine, saved, keys = (unpickle(stream, path) for _ in range(5))
        self.value, self.pickle_bytes = saved.value, stream.tell()
        end = stream.tell()
        try:
            for storage in (saved.storages[key] for key in keys.value):
                if storage.dtype not in ITEMSIZE:
                    raise UnsupportedFormatError(f"{path} has the unsupported dtype {storage.dtype}", file=path)
                member = self._storages[storage.key] = Member(end + 8, storage.length * ITEMSIZE[storage.dtype])
                end = member.start + member.nbytes
        except (KeyError, TypeError):
            raise DamagedCheckpointError(f"{path} is damaged: it lists storages that it lacks", file=path) from None
        if end > window.size():
            raise DamagedCheckpointError(f"{path} is truncated", file=path)


def first_pickle(data: bytes | bytearray) -> io.BytesIO:
    """Return a stream at the pickle of a small value: a bare one, or the one that opens a zip file."""
    stream = io.BytesIO(data)
    if data.startswith(_ZIP) and len(data) >= _LOCAL_HEADER.size:
        stream.seek(_LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(data)[1:]))
    return stream


def crc_after(descriptor: bytes | bytearray) -> int | None:
    """Return the CRC in the `DESCRIPTOR_BYTES` that follow a member, if they hold one. This needs no index."""
    return int.from_bytes(descriptor[len(_DESCRIPTOR) :], "little") if descriptor.startswith(_DESCRIPTOR) else None


def is_known_intact(data: bytearray, start: int, end: int) -> bool:
    """Whether the CRC that follows the member at this place in a zip file vouches for it, or none was worked out."""
    return crc_after(data[end : end + DESCRIPTOR_BYTES]) in (0, crc32(memoryview(data)[start:end]))


def _data_start(window: Window, header_start: int) -> int:
    return header_start + _header_bytes(window, window.read(header_start, _LOCAL_HEADER.size))


def _header_bytes(window: Window, header: bytearray) -> int:
    if len(header) < _LOCAL_HEADER.size or not header.startswith(_ZIP):
        raise DamagedCheckpointError(f"{window.path} is damaged: a member has no header", file=window.path)
    return _LOCAL_HEADER.size + int(sum(_LOCAL_HEADER.unpack(header)[1:]))
