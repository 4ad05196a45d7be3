"""The safetensors header, with our checksums in its metadata."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from math import prod
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest

from mindformers_ckpt.errors import DamagedCheckpointError, InvalidArgumentError, UnsupportedFormatError
from mindformers_ckpt.formats.tensor_file import checksums
from mindformers_ckpt.formats.tensor_file.finite_check import FiniteCheck
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.dtypes import DTYPES, FROM_SAFETENSORS, ITEMSIZE, Array, count_bytes
from mindformers_ckpt.layout.sharding import MAX_DIMS
from mindformers_ckpt.store.buffers import ALIGNMENT, align_up, aligned_buffer
from mindformers_ckpt.store.interface import RangeReader
from mindformers_ckpt.store.location import Location

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
METADATA = "__metadata__"
CHECKSUMS = "mindformers_ckpt.checksums"
ATTEMPT = "mindformers_ckpt.attempt"

Length = Annotated[int, Meta(ge=0, lt=1 << 48)]
StoredShape = Annotated[tuple[Length, ...], Meta(max_length=MAX_DIMS)]


class HeaderEntry(Struct, frozen=True, gc=False):
    dtype: str  # safetensors' code
    shape: StoredShape
    data_offsets: tuple[int, int]


class FileLayout:
    """Where each tensor goes in a file that is about to be written. Reused from save to save."""

    def __init__(self, tensors: Iterable[tuple[str, str, Shape]]) -> None:
        """Takes (name, dtype, shape) in file order, widest dtype first."""
        self.entries: dict[str, HeaderEntry] = {}
        self.sizes: list[int] = []
        self.data_bytes = 0
        size_of = cache(count_bytes)  # tensors that are alike share one number, which counts when they are small
        for name, dtype, shape in tensors:
            self.sizes.append(size := size_of(dtype, shape))
            start, self.data_bytes = self.data_bytes, self.data_bytes + size
            self.entries[name] = HeaderEntry(DTYPES[dtype].safetensors, shape, (start, self.data_bytes))
        self.starts = [entry.data_offsets[0] for entry in self.entries.values()]
        counts = np.array([*map(cache(checksums.block_count), self.sizes)], np.int64)
        self._first_blocks = np.concatenate(([0], counts.cumsum()))
        owners = np.repeat(np.arange(len(counts)), counts)
        blocks = -(-np.array(self.sizes, np.int64)[owners] // counts[owners])
        edges = np.array(self.starts, np.int64)[owners] + (np.arange(len(owners)) - self._first_blocks[owners]) * blocks
        self.block_edges = np.append(edges, self.data_bytes)  # where each checksum's block starts, and the last ends
        self._sums_length = max(0, 2 * checksums.SUM_BYTES * len(owners) + len(counts) - 1)
        self._table = msgspec.json.encode(self.entries)
        self.finite_check = FiniteCheck({}, {})

    def watch(self, names: Mapping[str, bool]) -> None:
        """Have the writers check these tensors for NaN and infinity. `FiniteCheck` explains the flags."""
        self.finite_check = FiniteCheck({n: (e.dtype, *e.data_offsets) for n, e in self.entries.items()}, names)

    def data_start(self, metadata: dict[str, str]) -> int:
        """Known before the checksums are, so that data can be written while it is hashed."""
        sums_length = self._sums_length if ATTEMPT in metadata else 0
        start = align_up(8 + sum(map(len, self._text(metadata, ""))) + sums_length)
        if start > MAX_HEADER_BYTES:
            raise InvalidArgumentError(f"{len(self.entries)} tensors need a header above safetensors' 100 MB limit")
        return start

    def by_tensor(self, sums: bytes) -> list[bytes]:
        """Divide the checksums of all blocks among the tensors."""
        return [sums[start:end] for start, end in pairwise((checksums.SUM_BYTES * self._first_blocks).tolist())]

    def content(self, sums: Sequence[bytes]) -> int:
        """The sum of one number for each tensor, which stands for its name, dtype, shape and values."""
        return sum(map(xxh3_64_intdigest, sums, self._seeds.tolist())) % (1 << 64)

    def header(self, metadata: dict[str, str], sums: Sequence[bytes]) -> Array:
        """The bytes before the data, in aligned memory."""
        header = aligned_buffer(self.data_start(metadata))
        sums_text, end = ",".join(map(bytes.hex, sums)), 0
        for part in (len(header) - 8).to_bytes(8, "little"), *self._text(metadata, sums_text):
            start, end = end, end + len(part)
            header.data[start:end] = part
        header[end:] = ord(" ")
        return header

    @cached_property
    def _seeds(self) -> Array:
        described = (msgspec.json.encode((name, entry.dtype, entry.shape)) for name, entry in self.entries.items())
        return np.fromiter(map(xxh3_64_intdigest, described), np.uint64)

    def _text(self, metadata: dict[str, str], sums: str) -> list[bytes | memoryview]:
        opening = msgspec.json.encode({METADATA: {**metadata, CHECKSUMS: sums} if ATTEMPT in metadata else metadata})
        return [opening[:-1], b",", memoryview(self._table)[1:]] if self.entries else [opening]


@dataclass(frozen=True)
class Header:
    entries: dict[str, HeaderEntry]
    metadata: dict[str, str]
    sums: dict[str, str]  # hex; empty for files that others wrote
    data_start: int

    def dtype(self, name: str) -> str:
        return FROM_SAFETENSORS[self.entries[name].dtype]


_decode_table = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_entry = msgspec.json.Decoder(HeaderEntry).decode
JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read_header(file: RangeReader, path: Location, digest: str | None) -> Header:
    """Parse and check. `digest` is the manifest's record of it, or None for a foreign file."""
    raw, size = file.read(0, ALIGNMENT), file.size()  # a small header then takes one request
    length = int.from_bytes(raw[:8], "little")
    if raw.startswith(b"version "):
        raise DamagedCheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`", file=path)
    if size < 8 + length or length > MAX_HEADER_BYTES:
        raise DamagedCheckpointError(f"{path} is truncated, or is not a safetensors file", file=path)
    raw = raw[: 8 + length] + file.read(len(raw), max(0, 8 + length - len(raw)))
    if digest is not None and checksums.digest(raw) != digest:
        raise DamagedCheckpointError(
            f"the header of {path} is damaged, or the file is from another step or rank", file=path
        )
    try:
        table = _decode_table(memoryview(raw)[8:])
        metadata = msgspec.json.decode(table.pop(METADATA, b"null"), type=dict[str, str] | None) or {}
        entries = dict(zip(table, map(_decode_entry, table.values()), strict=True))
    except JSON_ERRORS as error:
        raise DamagedCheckpointError(f"the header of {path} is damaged: {error}", file=path) from None
    _check_extents(entries, size - len(raw), path)
    if digest is None:
        if ATTEMPT in metadata or CHECKSUMS in metadata:
            raise DamagedCheckpointError(
                f"{path} was written by mindformers_ckpt, but its manifest is missing", file=path
            )
        return Header(entries, metadata, {}, len(raw))
    sums = metadata.pop(CHECKSUMS, "").split(",")
    if len(sums) != max(len(entries), 1):
        raise DamagedCheckpointError(f"{path} does not have checksums for each of its tensors", file=path)
    return Header(entries, metadata, dict(zip(entries, sums, strict=False)), len(raw))


_CODE_BYTES = {code: ITEMSIZE[name] for code, name in FROM_SAFETENSORS.items()}


def _check_extents(entries: dict[str, HeaderEntry], data_bytes: int, path: Location) -> None:
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _CODE_BYTES:
            raise UnsupportedFormatError(
                f"{name!r} in {path} has the unsupported dtype {entry.dtype!r}", file=path, tensor=name
            )
        start, end = end, end + _CODE_BYTES[entry.dtype] * prod(entry.shape)
        if entry.data_offsets != (start, end):
            raise DamagedCheckpointError(
                f"the header of {path} gives {name!r} bytes that do not fit its shape", file=path, tensor=name
            )
        if end > data_bytes:
            raise DamagedCheckpointError(
                f"{path} is truncated: it ends within or before {name!r}", file=path, tensor=name
            )
    if end != data_bytes:
        raise DamagedCheckpointError(f"{path} has {data_bytes - end} bytes that belong to no tensor", file=path)
