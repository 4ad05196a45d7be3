"""The tensor files of a MindSpore checkpoint, which may be `.ckpt` or safetensors, and may lie in rank folders."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from mindformers_ckpt.errors import DamagedCheckpointError, UnsupportedFormatError
from mindformers_ckpt.formats.mindspore.ckpt_file import index_ckpt
from mindformers_ckpt.formats.mindspore.file_index import FileIndex, StoredCrc
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.formats.tensor_file.header import Header, read_header
from mindformers_ckpt.formats.tensor_file.tensor_reader import TensorFiles
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import DTYPES, Array
from mindformers_ckpt.layout.reads import ReadItem
from mindformers_ckpt.store.interface import RangeReader, reading
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.threads import run_ahead, thread_count

CKPT, SAFETENSORS = ".ckpt", ".safetensors"

_CRC_KEY = "crc_num"
_PACKED_INTEGERS = "Int4"  # the metadata's note on a tensor whose bytes each hold two values
_SAMPLE_ELEMENTS = 1024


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
        """For each file and name, the tensor as that file holds it."""
        return self._read_boxes(
            [(file, name, Box.whole(self.index(file).tensors[name].shape)) for file, name in wanted]
        )

    def samples(self, name: str, files: Sequence[str]) -> list[bytes]:
        """What tells the files' copies of a tensor apart: all of a small one, else its start, middle and end."""
        boxes = [_sample_boxes(self.index(file).tensors[name]) for file in files]
        arrays = iter(self._read_boxes([(f, name, box) for f, own in zip(files, boxes, strict=True) for box in own]))
        return [b"".join(next(arrays).tobytes() for _ in own) for own in boxes]

    def check_crc(self, file: str) -> None:
        """Read the whole of a file that has a checksum, and raise unless it matches."""
        if (crc := self.index(file).crc) is None:
            return
        path, value = self.folder / file, 0
        step = path.store.limits.read_bytes
        with reading(), closing(path.open()) as opened:

            def fetch(part: bytes | range) -> bytes | bytearray:
                return opened.read(part.start, len(part)) if isinstance(part, range) else part

            tasks = (partial(fetch, part[at : at + step]) for part in crc.covers for at in range(0, len(part), step))
            threads = thread_count(path.store.limits.requests // 2)
            for chunk in run_ahead(tasks, threads=threads, ahead=threads):
                value = zlib.crc32(chunk, value)
        if value != crc.value:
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
        crc = StoredCrc(int(stated), [])
        for name, entry in sorted(header.entries.items()):
            crc.covers.extend((name.encode(), range(*(header.data_start + at for at in entry.data_offsets))))
    tensors = {name: TensorInfo(header.dtype(name), entry.shape) for name, entry in header.entries.items()}
    return FileIndex(header.entries, header.metadata, {}, header.data_start, tensors, {}, {}, crc)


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
