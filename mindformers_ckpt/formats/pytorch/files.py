"""Reading boxes of stored tensors, and small values, from the files of a PyTorch checkpoint."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from mindformers_ckpt.errors import DamagedCheckpointError, UnsupportedFormatError
from mindformers_ckpt.formats.pytorch.archive import (
    DESCRIPTOR_BYTES,
    OPENING_BYTES,
    Archive,
    Member,
    crc_after,
    first_pickle,
    is_archive,
    is_known_intact,
)
from mindformers_ckpt.formats.pytorch.pickles import PickledTensor, plain, unpickle
from mindformers_ckpt.formats.pytorch.record_crc import RecordCrc
from mindformers_ckpt.formats.pytorch.tree import Chunk, Span, StoredTensor, StoredValue
from mindformers_ckpt.formats.pytorch.window import Window
from mindformers_ckpt.formats.tensor_file.file_reader import OwnCheck
from mindformers_ckpt.formats.tensor_file.header import Header, HeaderEntry, read_header
from mindformers_ckpt.formats.tensor_file.tensor_reader import TensorFiles
from mindformers_ckpt.formats.values import MAX_VALUE_BYTES
from mindformers_ckpt.layout.box import Box, Shape, span, strides
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import DTYPES, ITEMSIZE, Array, count_bytes
from mindformers_ckpt.layout.reads import ReadItem
from mindformers_ckpt.store.interface import Buffer, RangeReader, reading
from mindformers_ckpt.store.location import Location

_SLAB_ELEMENTS = 1 << 20
_LONGEST_OPENING = 4096


class BoxRead(NamedTuple):
    """Fill `out` with a box of a stored tensor."""

    tensor: StoredTensor
    box: Box
    out: Array


class _Place(NamedTuple):
    """Where a chunk's values are."""

    start: int  # of the first, in the file
    strides: Shape
    storage: Member = Member(0, 0)  # the record of `torch.save` that they lie in

    def moved(self, by: int, crc: int) -> "_Place":
        return _Place(self.start + by, self.strides, Member(self.storage.start + by, self.storage.nbytes, crc))


class PyTorchFiles(TensorFiles):
    """The files below one folder. They have no header of their own, so each chunk is looked up when it is first read.

    It is then entered in a made-up header, through which it is read like a tensor of a safetensors file.
    """

    def __init__(self, folder: Location) -> None:
        super().__init__(folder)
        self.folder = folder
        self._indexes: dict[Span, Archive | Header] = {}
        self._places: dict[Chunk, _Place] = {}
        self._values: dict[StoredValue, Any] = {}
        # DCP has a `torch.save` for each chunk. Those of like chunks open with the same bytes, and are parsed once.
        self._openings: dict[tuple[int, str, Shape], tuple[bytearray, _Place]] = {}
        self._records: dict[tuple[str, Member], RecordCrc] = {}
        self._record_of: dict[tuple[str, str], RecordCrc] = {}  # by file, and by the name in its header
        self._counting = threading.Lock()

    def tree_of(self, file: str) -> Any:
        """Return what `torch.save` wrote to a file."""
        with self._opened(file) as reader, self._window(reader, Span(file)) as window:
            return self._tree_in(window, Span(file))

    def safetensors_header(self, file: str) -> Header:
        with self._opened(file) as reader, self._window(reader, Span(file)) as window:
            header = self._indexes[Span(file)] = read_header(window, window.path, None)
        return header

    def fetch_values(self, values: Iterable[StoredValue]) -> None:
        """Read many values at once, so that `value` has them at hand. Neighbours in a file share one read."""
        unread = sorted({value for value in values if value not in self._values}, key=lambda value: value.span)
        runs: list[list[StoredValue]] = []
        for value in unread:
            last = runs[-1][-1].span if runs else None
            if last and (last.file, last.start + last.length) == value.span[:2]:
                runs[-1].append(value)
            else:
                runs.append([value])
        self.folder.store.each(self._read_values, runs)

    def value(self, value: Any) -> Any:
        """Return the value that a leaf stands for. Tensors in it stay in the files."""
        if not isinstance(value, StoredValue):
            return value
        if value not in self._values:
            self.fetch_values([value])
        if isinstance(found := self._values[value], UnsupportedFormatError):
            raise found
        return found

    def read_boxes(self, reads: Iterable[BoxRead], *, shared: bool = False) -> None:
        parts = [
            (read.tensor, chunk, overlap.relative_to(chunk.box), read.out[overlap.relative_to(read.box).slices])
            for read in reads
            if read.out.size
            for chunk in read.tensor.chunks
            if (overlap := chunk.box.intersect(read.box))
        ]
        self._locate((tensor, chunk) for tensor, chunk, _, _ in parts)
        items: dict[str, list[ReadItem]] = defaultdict(list)
        for tensor, chunk, region, out in parts:
            if item := self._dense_item(tensor, chunk, region, out):
                items[chunk.span.file].append(item)
            else:
                self._read_strided(tensor, chunk, region, out)
        self.read(items, shared=shared)

    def read_whole(self, tensors: Sequence[StoredTensor]) -> list[Array]:
        arrays = [np.empty(tensor.shape, DTYPES[tensor.dtype].numpy) for tensor in tensors]
        pairs = zip(tensors, arrays, strict=True)
        self.read_boxes((BoxRead(tensor, Box.whole(tensor.shape), out) for tensor, out in pairs), shared=True)
        return arrays

    def check_ends(self, tensors: Iterable[StoredTensor], files: Iterable[str]) -> None:
        """Raise unless each of these files is there, and reaches as far as its last chunk."""
        last: dict[str, tuple[StoredTensor, Chunk]] = {}
        for tensor in tensors:
            for chunk in tensor.chunks:
                if chunk.span.file not in last or chunk.span > last[chunk.span.file][1].span:
                    last[chunk.span.file] = tensor, chunk
        self._locate(last[file] for file in files if file in last)

    def check_chunks(self, file: str, chunks: Sequence[tuple[StoredTensor, Chunk]], *, crc: bool) -> int:
        """Look up chunks of one file. With `crc`, compare the CRCs of `torch.save`, and return the bytes read."""
        self._locate(chunks)
        covered = 0
        with self._opened(file) as reader:
            for where in sorted({chunk.span for _, chunk in chunks}) if crc else ():
                with self._window(reader, where) as window:
                    if is_archive(window.read(0, OPENING_BYTES)):
                        Archive(window).check_crcs(window)
                        covered += window.size()
        return covered

    def _read_header(self, name: str) -> Header:
        return Header({}, {}, {}, 0)

    def _own_check(self, name: str) -> OwnCheck:
        def check(tensor: str, start: int, data: Buffer) -> None:
            if (record := self._record_of.get((name, tensor))) and not record.add(start, data):
                path = self.folder / name
                message = f"{tensor!r} in {path} is damaged: its CRC does not match"
                raise DamagedCheckpointError(message, file=path, tensor=tensor)

        return check

    @contextmanager
    def _opened(self, file: str) -> Iterator[RangeReader]:
        if "\0" in file or any(part in ("", ".", "..") for part in file.split("/")):
            raise UnsupportedFormatError(f"{self.folder} names the file {file!r}, which is not within it")
        with reading(), closing((self.folder / file).open()) as reader:
            yield reader

    @contextmanager
    def _window(self, reader: RangeReader, where: Span) -> Iterator[Window]:
        path = self.folder / where.file
        if where.start + where.length > reader.size():
            raise DamagedCheckpointError(f"{path} is truncated", file=path)
        yield (window := Window(reader, path, where.start, where.length))
        with self._counting:
            self.bytes_read += window.bytes_read

    def _tree_in(self, window: Window, where: Span) -> Any:
        def stored(view: PickledTensor) -> StoredTensor:
            if view.dtype not in DTYPES:
                raise UnsupportedFormatError(f"{window.path} has the unsupported dtype {view.dtype}", file=window.path)
            chunk = Chunk(Box.whole(view.shape), where, view)
            return StoredTensor(f"storage {view.storage}", view.dtype, view.shape, (chunk,))

        archive = self._indexes[where] = Archive(window)
        return plain(archive.value, archive.pickle_bytes, window.path, stored)

    def _read_values(self, run: list[StoredValue]) -> None:
        first, last = run[0].span, run[-1].span
        whole = Span(first.file, first.start, last.start + last.length - first.start)
        with self._opened(first.file) as reader, self._window(reader, whole) as window:
            if whole.length > MAX_VALUE_BYTES:
                raise UnsupportedFormatError(f"{window.path} holds more than 1 GiB of pickles", file=window.path)
            data = window.read(0, window.size())
            for value in run:
                start = value.span.start - first.start
                try:
                    self._values[value] = self._decode(value, data[start : start + value.span.length], reader)
                except UnsupportedFormatError as refusal:  # only those who need this very value are to hear of it
                    self._values[value] = refusal

    def _decode(self, value: StoredValue, data: bytearray, reader: RangeReader) -> Any:
        path = self.folder / value.span.file
        if value.may_be_raw and not (data.startswith(b"\x80") and data.endswith(b".")):
            return bytes(data)
        stream = first_pickle(data)
        start, pickled = stream.tell(), unpickle(stream, path)
        is_bare = start == 0
        if not pickled.storages and (is_bare or is_known_intact(data, start, stream.tell())):
            return plain(pickled.value, len(data), path, lambda view: view)
        with self._window(reader, value.span) as window:
            return self._tree_in(window, value.span)

    def _locate(self, chunks: Iterable[tuple[StoredTensor, Chunk]]) -> None:
        unknown = {chunk: tensor for tensor, chunk in chunks if chunk not in self._places}
        for file, in_file in groupby(sorted(unknown, key=lambda chunk: chunk.span), lambda chunk: chunk.span.file):
            self._locate_in(file, {chunk: unknown[chunk] for chunk in in_file})

    def _locate_in(self, file: str, tensors: dict[Chunk, StoredTensor]) -> None:
        def locate(chunk: Chunk) -> None:
            self._places[chunk] = self._place(reader, tensors[chunk], chunk)

        first, *others = tensors
        with self._opened(file) as reader:
            archive = self._indexes.get(Span(file))
            if isinstance(archive, Archive) and all(chunk.span == Span(file) for chunk in tensors):
                self._locate_in_archive(reader, Span(file), archive, tensors)
                return
            locate(first)  # which reads the index that the others may share
            self.folder.store.each(locate, others)

    def _locate_in_archive(
        self, reader: RangeReader, where: Span, archive: Archive, tensors: dict[Chunk, StoredTensor]
    ) -> None:
        """For a file that is one `torch.save`, whose index has been read."""

        def read_headers(run: list[int]) -> None:
            with self._window(reader, where) as window:
                archive.read_headers(window, run)

        storages = (chunk.key.storage for chunk in tensors if isinstance(chunk.key, PickledTensor))
        self.folder.store.each(read_headers, archive.runs_of_headers(storages))
        with self._window(reader, where) as window:
            for chunk, tensor in tensors.items():
                self._places[chunk] = _place_in_archive(archive, window, tensor, chunk)

    def _place(self, reader: RangeReader, tensor: StoredTensor, chunk: Chunk) -> _Place:
        where, likeness = chunk.span, (chunk.span.length, tensor.dtype, chunk.box.shape)
        if where not in self._indexes:
            with self._window(reader, where) as window:
                opening, place = self._openings.get(likeness, (None, None))
                if opening and place and window.read(0, len(opening)) == opening:
                    crc = crc_after(window.read(place.storage.start + place.storage.nbytes, DESCRIPTOR_BYTES))
                    if crc is not None:
                        return place.moved(where.start, crc)
            self._read_index(reader, where)
        index, path = self._indexes[where], self.folder / where.file
        if isinstance(index, Header):
            place = _place_in_safetensors(index, tensor, chunk, path)
        else:
            with self._window(reader, where) as window:
                place = _place_in_archive(index, window, tensor, chunk)
                if isinstance(index.value, PickledTensor) and place.start <= _LONGEST_OPENING:
                    self._openings[likeness] = window.read(0, place.start), place
        return place.moved(where.start, place.storage.crc)

    def _read_index(self, reader: RangeReader, where: Span) -> None:
        """A name says nothing here: DCP and hyper-parallel each write both formats under one ending."""
        to_end = Span(where.file, where.start)
        with self._window(reader, to_end) as rest:
            if not is_archive(rest.read(0, OPENING_BYTES)):
                # The length that DCP records is then that of one tensor, and not of the span.
                if to_end not in self._indexes:
                    self._indexes[to_end] = read_header(rest, rest.path, None)
                self._indexes[where] = self._indexes[to_end]
                return
        with self._window(reader, where) as window:
            self._indexes[where] = Archive(window)

    def _item(self, tensor: StoredTensor, chunk: Chunk, shape: Shape, region: Box, out: Array) -> ReadItem:
        """Enter a row-major array at the chunk's place in the file's header, and return the read of a part of it."""
        file, (start, _, storage) = chunk.span.file, self._places[chunk]
        entry = HeaderEntry(DTYPES[tensor.dtype].safetensors, shape, (start, start + count_bytes(tensor.dtype, shape)))
        entries, name = self.header(file).entries, tensor.name
        if entries.setdefault(name, entry) != entry:
            entries[name := f"{name} {shape} at byte {start} as {tensor.dtype}"] = entry
        if storage.crc and (file, name) not in self._record_of:
            self._record_of[file, name] = self._records.setdefault((file, storage), RecordCrc(*storage))
        return ReadItem(name, tensor.dtype, shape, region, out)

    def _dense_item(self, tensor: StoredTensor, chunk: Chunk, region: Box, out: Array) -> ReadItem | None:
        """Return one read, if the chunk is row-major in some order of its dims."""
        shape, steps = chunk.box.shape, self._places[chunk].strides
        if steps != strides(shape):
            order = sorted(range(len(shape)), key=lambda dim: -steps[dim])
            shape, steps, offset, lengths = (tuple(one[dim] for dim in order) for one in (shape, steps, *region))
            if any(length > 1 and a != b for length, a, b in zip(shape, steps, strides(shape), strict=True)):
                return None
            region, out = Box(offset, lengths), out.transpose(order)
        return self._item(tensor, chunk, shape, region, out)

    def _read_strided(self, tensor: StoredTensor, chunk: Chunk, region: Box, out: Array) -> None:
        """Read a view with gaps or repeats, such as a slice of columns, through a buffer."""
        steps = self._places[chunk].strides
        dtype, size, length = DTYPES[tensor.dtype].numpy, ITEMSIZE[tensor.dtype], span(chunk.box.shape, steps)
        for slab in region.slabs(_SLAB_ELEMENTS):
            flat = np.empty(span(slab.shape, steps), dtype)
            within = Box((sum(map(mul, slab.offset, steps)),), flat.shape)
            self.read({chunk.span.file: [self._item(tensor, chunk, (length,), within, flat)]})
            values = np.lib.stride_tricks.as_strided(flat.view(f"V{size}"), slab.shape, [step * size for step in steps])
            copy_values(tensor.name, out[slab.relative_to(region).slices], values.view(dtype))


def _place_in_safetensors(header: Header, tensor: StoredTensor, chunk: Chunk, path: Location) -> _Place:
    entry = header.entries.get(str(chunk.key))
    if entry is None or (header.dtype(str(chunk.key)), entry.shape) != (tensor.dtype, chunk.box.shape):
        raise _lacking(tensor, chunk, path)
    return _Place(header.data_start + entry.data_offsets[0], strides(entry.shape))


def _place_in_archive(archive: Archive, window: Window, tensor: StoredTensor, chunk: Chunk) -> _Place:
    view: Any = chunk.key
    if isinstance(view, str):
        view = archive.value.get(view) if isinstance(archive.value, Mapping) else archive.value
    if not isinstance(view, PickledTensor) or (view.dtype, view.shape) != (tensor.dtype, chunk.box.shape):
        raise _lacking(tensor, chunk, window.path)
    storage, size = archive.find(window, view.storage), ITEMSIZE[view.dtype]
    if chunk.box.size and (view.offset + span(view.shape, view.strides)) * size > storage.nbytes:
        raise _lacking(tensor, chunk, window.path)
    return _Place(storage.start + view.offset * size, view.strides, storage)


def _lacking(tensor: StoredTensor, chunk: Chunk, path: Location) -> DamagedCheckpointError:
    message = f"{path} should hold {tensor.name!r} as {tensor.dtype} {chunk.box.shape}, but does not"
    return DamagedCheckpointError(message, file=path, tensor=tensor.name)
