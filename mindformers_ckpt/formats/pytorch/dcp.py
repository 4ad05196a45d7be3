"""The index of a `torch.distributed.checkpoint` folder. hyper-parallel's has the same form.

The index flattens the saved state into named items. A tensor is a list of chunks, and any other value is a pickle.
"""

import io
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np

from mindformers_ckpt.errors import DamagedCheckpointError, UnsupportedFormatError
from mindformers_ckpt.formats.pytorch.files import PyTorchFiles
from mindformers_ckpt.formats.pytorch.pickles import unpickle, whole_numbers
from mindformers_ckpt.formats.pytorch.tree import Chunk, Keys, Span, StoredTensor, StoredValue, unflattened
from mindformers_ckpt.formats.tensor_file.header import JSON_ERRORS, StoredShape
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.dtypes import DTYPES, FROM_MINDSPORE
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"

# A save without collectives leaves an index for each rank: the first is DCP's name, and the others hyper-parallel's.
_RANK_METADATA = re.compile(r"__\d+\.metadata|\.rank\d+_metadata|\d+\.metadata")
_SHARD = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_SHARDING_KEY = "DCP_SHARDING_INFO"
_MAX_INDEX_BYTES = 4 << 30
_MOST_CELLS = 1 << 26


class Index(NamedTuple):
    tree: dict[Any, Any]
    files: list[str]  # those that it was read from
    is_hyper_parallel: bool = False
    is_mindspore: bool = False
    is_ordered: bool = False  # as the saved state was


def index_files(listing: Sequence[str]) -> list[str]:
    return [METADATA] if METADATA in listing else sorted(filter(_RANK_METADATA.fullmatch, listing))


def shard_files(listing: Sequence[str]) -> list[str]:
    """Return the safetensors files that `HuggingFaceStorageWriter` has left unconsolidated."""
    return sorted(filter(_SHARD.fullmatch, listing))


def read_index(files: PyTorchFiles, names: Sequence[str], within: str = "") -> Index:
    """Read and merge the indexes `names`. They lie in the subfolder `within`, which ends in a slash."""
    items = _Items(files.folder / within.rstrip("/") if within else files.folder, within)
    is_hyper_parallel = False
    for name in names:
        path = files.folder / f"{within}{name}"
        with reading():
            data = path.get(_MAX_INDEX_BYTES)
        files.bytes_read += len(data)
        pickled = unpickle(io.BytesIO(data), path)
        is_hyper_parallel = "hyper_parallel" in pickled.packages
        try:
            items.add(pickled.value, is_hyper_parallel=is_hyper_parallel)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UnsupportedFormatError(
                f"{path} is not an index that DCP's or hyper-parallel's file system writer made ({error!r})", file=path
            ) from None
    read = [f"{within}{name}" for name in names]
    return Index(items.tree(), read, is_hyper_parallel, items.is_mindspore, is_ordered=bool(items.keys))


class _Sharding(msgspec.Struct):
    saved_offsets: StoredShape


def read_shards(files: PyTorchFiles, names: Sequence[str]) -> Index:
    """Such files have no index, but each says where its chunks lie. A tensor ends where its last chunk does."""
    items = _Items(files.folder, "")
    for file, header in zip(names, files.folder.store.each(files.safetensors_header, names), strict=True):
        try:
            sharding = msgspec.json.decode(header.metadata[_SHARDING_KEY], type=dict[str, _Sharding])
            for name, entry in header.entries.items():
                box = Box(sharding[name].saved_offsets, entry.shape)
                ends = tuple(start + length for start, length in zip(*box, strict=True))
                _, shape = items.tensors.get(name, (None, ends))
                items.tensors[name] = header.dtype(name), tuple(map(max, zip(shape, ends, strict=True)))
                items.add_chunk(name, Chunk(box, Span(file), name))
        except (*JSON_ERRORS, KeyError, ValueError) as error:
            path = files.folder / file
            raise UnsupportedFormatError(f"{path} does not say where its chunks lie ({error!r})", file=path) from None
    return Index(items.tree(), [])


class _Items:
    """The items of one or more indexes."""

    def __init__(self, folder: Location, within: str) -> None:
        self.tensors: dict[str, tuple[str, Shape]] = {}
        self.is_mindspore = False
        self._folder, self._within = folder, within
        self._chunks: dict[str, dict[Box, Chunk]] = defaultdict(dict)
        self._values: dict[str, StoredValue] = {}
        self.keys: dict[str, Keys] = {}

    def add(self, metadata: Any, *, is_hyper_parallel: bool) -> None:
        infos = {
            (index.fqn, tuple(getattr(index, "offset", None) or ())): info
            for index, info in metadata.storage_data.items()
        }
        if isinstance(metadata.planner_data, dict):
            self.keys |= {name: tuple(keys) for name, keys in metadata.planner_data.items() if isinstance(keys, tuple)}
        for name, item in metadata.state_dict_metadata.items():
            if not isinstance(name, str):
                raise TypeError(f"the name {name!r} is not text")
            if not hasattr(item, "chunks"):
                self._values.setdefault(name, StoredValue(self._span(infos[name, ()]), is_hyper_parallel))
                continue
            self.tensors[name] = self._dtype(name, item.properties), whole_numbers(item.size)
            for chunk in item.chunks:
                box = Box(whole_numbers(chunk.offsets), whole_numbers(chunk.sizes))
                if box.size:
                    info = infos[name, box.offset]
                    self.add_chunk(name, Chunk(box, self._span(info), getattr(info, "tensor_key", None) or name))

    def add_chunk(self, name: str, chunk: Chunk) -> None:
        """Of a box that several ranks wrote, the first rank's is read."""
        if chunk.box.size:
            self._chunks[name].setdefault(chunk.box, chunk)

    def tree(self) -> dict[Any, Any]:
        try:
            return unflattened(dict(self._leaves()))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            message = f"the items of {self._folder} do not make up one state ({error!r})"
            raise UnsupportedFormatError(message, file=self._folder) from None

    def _leaves(self) -> Iterator[tuple[Keys, Any]]:
        """In the order of the saved state, where that is recorded."""
        for name in dict.fromkeys([*self.keys, *self.tensors, *self._values]):
            if name in self.tensors:
                dtype, shape = self.tensors[name]
                chunks = self._chunks[name]
                if not _covers(tuple(chunks), shape):
                    raise DamagedCheckpointError(
                        f"the chunks of {name!r} in {self._folder} do not make up its shape {shape}; the files of some "
                        "rank may be missing",
                        file=self._folder,
                        tensor=name,
                    )
                yield self.keys.get(name, (name,)), StoredTensor(name, dtype, shape, tuple(chunks.values()))
            elif name in self._values:
                yield self.keys.get(name) or tuple(name.split(".", 1)), self._values[name]

    def _span(self, info: Any) -> Span:
        if transforms := getattr(info, "transform_descriptors", None):
            raise UnsupportedFormatError(
                f"{self._folder} was written through the extension {transforms[0]}, so no part of a tensor can be read "
                "alone. Load it with DCP, and save it without extensions.",
                file=self._folder,
            )
        (start,) = whole_numbers([info.offset])
        return Span(self._within + info.relative_path, start, int(info.length))

    def _dtype(self, name: str, properties: Any) -> str:
        stated = str(properties.state[0] if properties.state else properties.dtype)
        self.is_mindspore |= stated in FROM_MINDSPORE
        dtype = FROM_MINDSPORE.get(stated, stated.removeprefix("torch."))
        if dtype not in DTYPES:
            message = f"{name!r} in {self._folder} has the unsupported dtype {stated}"
            raise UnsupportedFormatError(message, file=self._folder, tensor=name)
        return dtype


@lru_cache(maxsize=64)
def _covers(boxes: tuple[Box, ...], shape: Shape) -> bool:
    """Whether the boxes hold each element of a tensor exactly once."""
    whole = Box.whole(shape)
    if sum(box.size for box in boxes) != whole.size or any(whole.intersect(box) != box for box in boxes):
        return False
    if len(boxes) <= 1:
        return True
    starts = [
        sorted({edge for box in boxes for edge in (box.offset[dim], box.offset[dim] + box.shape[dim])} - {length})
        for dim, length in enumerate(shape)
    ]
    if prod(map(len, starts)) > _MOST_CELLS:
        raise ValueError(f"{len(boxes)} chunks are cut in too many different places")
    is_covered = np.zeros([len(own) for own in starts], bool)
    for box in boxes:
        ranges = zip(starts, *box, strict=True)
        is_covered[tuple(slice(bisect_left(own, at), bisect_left(own, at + n)) for own, at, n in ranges)] = True
    return bool(is_covered.all())
