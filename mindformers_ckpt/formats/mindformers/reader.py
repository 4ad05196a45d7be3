"""Reading the checkpoints that MindFormers 1.9 to 2.1 writes."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from math import prod
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from mindformers_ckpt.errors import DamagedCheckpointError, LayoutError, MismatchError, UnsupportedFormatError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.mindformers.copies import Copy, CopyComparison, find_copies
from mindformers_ckpt.formats.native.manifest import Count, is_sane_shape
from mindformers_ckpt.formats.source import ForeignSource, TensorInfo
from mindformers_ckpt.formats.tensor_file.header import JSON_ERRORS, StoredShape
from mindformers_ckpt.formats.tensor_file.tensor_reader import TensorFiles
from mindformers_ckpt.layout import names
from mindformers_ckpt.layout.box import Grid, Shape
from mindformers_ckpt.layout.dtypes import FROM_MINDSPORE
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.layout.shard import MODEL, OPTIMIZER, Role
from mindformers_ckpt.layout.sharding import Sharding, read_sharding
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

MAX_METADATA_BYTES = 8 << 30
MAX_COMMON_BYTES = 16 << 20
_DTYPE_BY_LOWER_NAME = {name.lower(): dtype for name, dtype in FROM_MINDSPORE.items()}
_T = TypeVar("_T")


class _Properties(Struct):
    dtype: str


class _Layout(Struct):
    device_matrix: Shape
    tensor_map: tuple[int | Shape, ...]


class _Tensor(Struct):
    properties: _Properties
    global_shape: StoredShape
    axis_fragmentations: Shape | None = None
    layout: _Layout | None = None


class _Location(Struct, gc=False):
    file_name: str
    storage_rank: Count = 0


class _Metadata(Struct):
    state_dict_metadata: dict[str, _Tensor]
    storage_data: dict[str, Annotated[list[_Location], Meta(min_length=1)]]


class _Common(Struct):
    global_step: Count | None = None
    global_batch_size: Count | None = None
    consumed_samples: Count | None = None


def read_json(path: Location, kind: type[_T], limit: int) -> _T:
    """For files that people may have edited: a BOM and quoted numbers are fine."""
    with reading():
        text = path.get(limit)
    try:
        return msgspec.json.decode(text.decode("utf-8-sig"), type=kind, strict=False)
    except JSON_ERRORS as error:
        raise DamagedCheckpointError(f"{path} is not valid: {error}", file=path) from None


class MindFormersCheckpoint(ForeignSource):
    format = "mindformers"

    def __init__(self, folder: Location, listing: Sequence[str]) -> None:
        self.location = folder
        self.files = TensorFiles(folder)
        self.tensors: dict[str, TensorInfo] = {}
        self._pieces: dict[str, tuple[Grid | None, list[str]]] = {}
        self._copies: dict[str, list[Copy]] = {}  # where there are several
        self._compared: dict[str, list[int]] = {}  # one rank of each copy that is compared
        self._writers: set[frozenset[int]] = set()  # of each weight
        if paths.METADATA in listing:
            present = frozenset(listing)
            metadata = read_json(folder / paths.METADATA, _Metadata, MAX_METADATA_BYTES)
            for name, tensor in metadata.state_dict_metadata.items():
                self._add_described(name, tensor, metadata.storage_data, present)
        else:
            for file in sorted(name for name in listing if name.endswith(".safetensors")):
                self._add_whole_tensors(file)
        has_common = paths.COMMON in listing
        common = read_json(folder / paths.COMMON, _Common, MAX_COMMON_BYTES) if has_common else _Common()
        self.step = paths.step_of(folder.name) if common.global_step is None else common.global_step
        self.global_batch_size = common.global_batch_size
        self.consumed_samples = common.consumed_samples
        if self.consumed_samples is None and self.step is not None and self.global_batch_size:
            self.consumed_samples = self.step * self.global_batch_size
        # With no_save_optim, 2.0.0 still lists the optimizer's files.
        if not any(map(paths.is_optimizer_file, listing)):
            self.tensors = {name: info for name, info in self.tensors.items() if info.role == MODEL}
        self.copy_holders = {name: [copy.ranks for copy in copies] for name, copies in self._copies.items()}

    @property
    def is_pipeline(self) -> bool:
        # Copies are stored only where every rank writes all that it holds.
        return len(self._writers) > 1

    @cached_property
    def differing(self) -> frozenset[str]:  # type: ignore[override]
        """The tensors whose copies differ in a sample. `fill` compares the rest."""
        differing: set[str] = set()
        for role in (MODEL, OPTIMIZER):  # apart, since weights load even if the optimizer's files are damaged
            differing |= self._comparison().differing_samples(
                name for name, info in self.tensors.items() if info.role == role and name in self._compared
            )
        return frozenset(differing)

    def pieces(self, name: str, rank: int | None = None) -> tuple[Grid | None, Sequence[str]]:
        grid, files = self._pieces[name]
        return grid, next((copy.files for copy in self._copies.get(name, ()) if rank in copy.ranks), files)

    def fill(self, requests: Iterable[Request], *, shared: bool = False) -> None:
        requests = list(requests)
        boxes = [(one.name, one.box) for one in requests if one.rank is None and one.name in self._compared]
        if differing := self._comparison().differing_boxes((name, box) for name, box in boxes if box.size):
            name = min(differing)
            raise MismatchError(f"{self.path}: {self.why_copies_differ(name)}", file=self.path, tensor=name)
        super().fill(requests, shared=shared)

    def check_files(self, *, optimizer: bool = True, part: int = 0, parts: int = 1) -> None:
        """Nothing ties metadata.json to the files, so also compare what they say."""
        headers = {file: self.files.header(file) for file in self.file_names(optimizer=optimizer)[part::parts]}
        for name, info in self.tensors.items():
            grid, files = self._pieces[name]
            expected = info.dtype, grid.box(0).shape if grid else info.shape
            for file in headers.keys() & files:
                entry = headers[file].entries.get(name)
                if entry is None or (headers[file].dtype(name), entry.shape) != expected:
                    raise DamagedCheckpointError(
                        f"{self.path / file} lacks the {name!r} that {paths.METADATA} describes",
                        file=self.path / file,
                        tensor=name,
                    )

    def _comparison(self) -> CopyComparison:
        return CopyComparison(self.tensors, self._compared, super().fill)

    def _add_whole_tensors(self, file: str) -> None:
        header = self.files.header(file)
        if paths.is_one_of_several(file):
            raise DamagedCheckpointError(
                f"{self.path} was saved by several ranks, but has no {paths.METADATA}", file=self.path
            )
        for name, entry in header.entries.items():
            if name in self.tensors:
                raise DamagedCheckpointError(
                    f"{name!r} is in two files of {self.path}, which has no {paths.METADATA}",
                    file=self.path,
                    tensor=name,
                )
            self.tensors[name] = TensorInfo(header.dtype(name), entry.shape, _role(file))
            self._pieces[name] = None, [file]

    def _add_described(
        self, name: str, tensor: _Tensor, locations: dict[str, list[_Location]], present: Collection[str]
    ) -> None:
        where = f"{name!r} in {self.path / paths.METADATA}"
        if (dtype := _DTYPE_BY_LOWER_NAME.get(tensor.properties.dtype.lower())) is None:
            raise UnsupportedFormatError(
                f"{where} has the unsupported dtype {tensor.properties.dtype!r}", file=self.path, tensor=name
            )
        fragments = _fragments(tensor, where)
        files, writers = [], []
        for piece in range(prod(fragments)):
            if (found := locations.get(str((name, (piece,))))) is None:
                raise DamagedCheckpointError(f"shard {piece} of {where} is missing", file=self.path, tensor=name)
            files.append(min(found, key=lambda location: location.storage_rank).file_name)
            writers.append({one.storage_rank: one.file_name for one in found if one.file_name in present})
        if len(set(files)) < len(files):
            raise DamagedCheckpointError(
                f"two shards of {where} are said to be in one file, which cannot hold both", file=self.path, tensor=name
            )
        grid = Sharding(fragments, tuple((dim,) for dim in range(len(fragments)))).grid(tensor.global_shape)
        if not grid.is_even:
            raise UnsupportedFormatError(
                f"{where} has uneven shards, whose positions MindFormers does not record", file=self.path, tensor=name
            )
        self.tensors[name] = TensorInfo(dtype, tensor.global_shape, _role(files[0]))
        self._pieces[name] = grid if len(files) > 1 else None, files
        if self.tensors[name].role == MODEL:
            self._writers.add(frozenset().union(*writers))
        if len(writers[0]) > 1 and names.leaf(name) not in names.SCRATCH:
            self._add_copies(name, writers, prod(tensor.layout.device_matrix) if tensor.layout else None)

    def _add_copies(self, name: str, writers: list[dict[int, str]], mesh_size: int | None) -> None:
        copies = find_copies(writers, mesh_size)
        if len(copies) > 1:
            self._copies[name] = copies
            # With no mesh every rank has a copy, and reading them all would cost ranks x ranks.
            compared = copies if mesh_size else [copies[0], copies[-1]]
            self._compared[name] = [min(copy.ranks) for copy in compared]


def _role(file: str) -> Role:
    return OPTIMIZER if paths.is_optimizer_file(file) else MODEL


def _fragments(tensor: _Tensor, where: str) -> Shape:
    """From the layout, as MindFormers does; `axis_fragmentations` has to agree."""
    shape = tensor.global_shape
    if not is_sane_shape(shape):
        raise DamagedCheckpointError(f"{where} has an impossible shape")
    fragments = (1,) * len(shape)
    if tensor.layout:
        try:
            sharding = read_sharding(tensor.layout.device_matrix, tensor.layout.tensor_map)
        except LayoutError as error:
            raise DamagedCheckpointError(f"{where}: {error}") from None
        fragments = sharding.fragments(len(shape))
    stated = tensor.axis_fragmentations or fragments
    if len(fragments) != len(shape) or (stated != fragments and not prod(stated) == prod(fragments) == 1):
        raise DamagedCheckpointError(f"the layout of {where} does not fit its shape or its axis_fragmentations")
    return fragments
