"""The tensor files of a MindSpore checkpoint, which may be `.ckpt` or safetensors, and may lie in rank folders."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing

import numpy as np

from mindformers_ckpt.errors import DamagedCheckpointError, UnsupportedFormatError
from mindformers_ckpt.formats.mindspore.ckpt_file import index_ckpt
from mindformers_ckpt.formats.mindspore.crc import Part, StoredCrc
from mindformers_ckpt.formats.mindspore.file_index import FileIndex
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.formats.tensor_file.header import Header, read_header
from mindformers_ckpt.formats.tensor_file.tensor_reader import TensorFiles
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import DTYPES, Array
from mindformers_ckpt.layout.reads import ReadItem
from mindformers_ckpt.store.buffers import in_batches
from mindformers_ckpt.store.interface import RangeReader
from mindformers_ckpt.store.location import Location

CKPT, SAFETENSORS = ".ckpt", ".safetensors"

_CRC_KEY = "crc_num"
_PACKED_INTEGERS = "Int4"  # the metadata's note on a tensor whose bytes each hold two values
_SAMPLE_ELEMENTS = 1024
_SAMPLES_AT_ONCE = 1024


def is_tensor_file(name: str) -> bool:
    return name.lower().endswith((CKPT, SAFETENSORS)) and not name.startswith(".")


class MindSporeFiles(TensorFiles):
    """Files are named by their paths within `folder`."""

    def __init__(self, folder: Location) -> None:
        super().__init__(folder)
        self.folder = folder

    def index(self, file: str) -> FileIndex:
        index = self.header(file)
        assert isinstance(index, FileIndex)
        return index

    def read(self, items_by_file: Mapping[str, Sequence[ReadItem]], *, shared: bool = False) -> None:
        by_part = {file: [*_by_part(items, self.index(file))] for file, items in items_by_file.items()}
        super().read(by_part, shared=shared)

    def read_whole(self, wanted: Iterable[tuple[str, str]]) -> list[Array]:
        """For each file and name, return the tensor as that file holds it."""
        return self._read_boxes(
            [(file, name, Box.whole(self.index(file).tensors[name].shape)) for file, name in wanted]
        )

    def unequal(self, copies: Iterable[tuple[str, Sequence[str]]]) -> Iterator[str]:
        """Given some names, each with its files, yield those whose values differ between the files.

        All of a small tensor is compared, and the start, the middle and the end of a larger one.
        """
        groups = [(name, files) for name, files in copies if len(files) > 1]
        for batch in in_batches(((group, len(group[1])) for group in groups), _SAMPLES_AT_ONCE):
            boxes = [_sample_boxes(self.index(files[0]).tensors[name]) for name, files in batch]
            pairs = list(zip(batch, boxes, strict=True))
            arrays = iter(self._read_boxes([(f, name, box) for (name, fs), own in pairs for f in fs for box in own]))
            for (name, files), own in pairs:
                if len({b"".join(next(arrays).tobytes() for _ in own) for _ in files}) > 1:
                    yield name

    def check_crc(self, file: str) -> None:
        """Read the whole of a file that has a checksum, and raise unless it matches."""
        path, crc = self.folder / file, self.index(file).crc
        if crc and not crc.matches(path):
            raise DamagedCheckpointError(f"{path} is damaged: its CRC does not match", file=path)

    def _read_boxes(self, wanted: Sequence[tuple[str, str, Box]]) -> list[Array]:
        items: dict[str, list[ReadItem]] = {}
        arrays = []
        for file, name, box in wanted:
            info = self.index(file).tensors[name]
            arrays.append(out := np.empty(box.shape, DTYPES[info.dtype].numpy))
            if out.size:
                items.setdefault(file, []).append(ReadItem(name, info.dtype, info.shape, box, out))
        self.read(items, shared=True)
        return arrays

    def _read_header(self, name: str) -> Header:
        with closing((path := self.folder / name).open()) as file:
            # `save_checkpoint` adds its format's ending to any other, but people rename files.
            is_safetensors = name.lower().endswith(SAFETENSORS)
            opening = file.read(0, 9)
            if opening[5:] == b"\0\0\0{" or (is_safetensors and not opening.startswith(b"\n")):
                return _index_safetensors(file, path)
            return index_ckpt(file, path)


def _index_safetensors(file: RangeReader, path: Location) -> FileIndex:
    header, crc = read_header(file, path, None), None
    for name in header.entries:
        if header.metadata.get(name) == _PACKED_INTEGERS:
            raise UnsupportedFormatError(
                f"{name!r} in {path} has the unsupported dtype {_PACKED_INTEGERS!r}", file=path, tensor=name
            )
    if (stated := header.metadata.get(_CRC_KEY)) is not None:
        if not (stated.isascii() and stated.isdigit() and len(stated) <= 10):
            raise DamagedCheckpointError(f"the header of {path} is damaged: its CRC is not a number", file=path)
        crc = StoredCrc(int(stated), _hashed_parts(file, header))
    tensors = {name: TensorInfo(header.dtype(name), entry.shape) for name, entry in header.entries.items()}
    return FileIndex(header.entries, header.metadata, {}, header.data_start, tensors, {}, {}, crc)


def _hashed_parts(file: RangeReader, header: Header) -> list[list[Part]]:
    """MindSpore hashes each name and `bytes(array)`. For an integer scalar, that is a run of so many zeros."""
    as_meant: list[Part] = []
    as_hashed: list[Part] = []
    for name, entry in sorted(header.entries.items()):
        data = range(*(header.data_start + offset for offset in entry.data_offsets))
        is_integer = not entry.shape and DTYPES[header.dtype(name)].numpy.kind in "iu"
        as_meant += name.encode(), data
        as_hashed += name.encode(), int.from_bytes(file.read(data.start, len(data)), "little") if is_integer else data
    return [as_hashed] if as_hashed == as_meant else [as_hashed, as_meant]


def _by_part(items: Iterable[ReadItem], index: FileIndex) -> Iterator[ReadItem]:
    for item in items:
        if item.name not in index.parts:
            yield item
        for part, box in index.parts.get(item.name, {}).items():
            if overlap := box.intersect(item.region):
                out = item.out[overlap.relative_to(item.region).slices]
                yield ReadItem(part, item.dtype, box.shape, overlap.relative_to(box), out)


def _sample_boxes(info: TensorInfo) -> list[Box]:
    whole = Box.whole(info.shape)
    if whole.size <= 3 * _SAMPLE_ELEMENTS:
        return [whole]
    first = next(whole.slabs(_SAMPLE_ELEMENTS))
    room = [length - taken for length, taken in zip(whole.shape, first.shape, strict=True)]
    return [Box(tuple(free * halves // 2 for free in room), first.shape) for halves in range(3)]
