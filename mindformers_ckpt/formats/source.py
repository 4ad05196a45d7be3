"""What every readable checkpoint offers, whatever its format: named global tensors, by the box."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from mindformers_ckpt.errors import InvalidArgumentError, MismatchError
from mindformers_ckpt.formats.extra_tensors import is_optimizer_state, resolved
from mindformers_ckpt.formats.tensor_file.tensor_reader import TensorFiles
from mindformers_ckpt.formats.values import decode_value
from mindformers_ckpt.layout.box import Box, Grid, Shape
from mindformers_ckpt.layout.dtypes import DTYPES, Array, count_bytes
from mindformers_ckpt.layout.merge import JobLayout
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.reads import ReadItem, Request, SmallReads, plan_reads, to_packed
from mindformers_ckpt.layout.shard import MODEL, Role
from mindformers_ckpt.store.location import Location, PublicPath

# What to do with a tensor whose stored copies differ, where the ranks cannot each get their own back.
DifferingCopies = Literal["refuse", "first"]
FIRST_COPY = -1  # as a request's rank: the lowest rank that holds the tensor


class TensorInfo(Struct, frozen=True, gc=False):
    """What a checkpoint's index says of one global tensor. `Source.tensors` has one for each name.

    Attributes:
        dtype: The name of its dtype, such as "bfloat16".
        shape: Its shape as stored, with any padding and repeated heads. `plain_shape` is the shape that `read` gives.
        role: Whether it belongs to the "model" or to the "optimizer".
        packing: How it is fused or padded, if it was saved with `mark_fused` or `mark_padded`.
    """

    dtype: str
    shape: Shape
    role: Role = MODEL
    packing: Packing | None = None

    @property
    def plain_shape(self) -> Shape:
        return self.packing.plain_shape(self.shape) if self.packing else self.shape

    @property
    def nbytes(self) -> int:
        return count_bytes(self.dtype, self.shape)


class Source(ABC):
    """A checkpoint that can be read by name and box, as `open_checkpoint` returns it. It holds no file open.

    Attributes:
        format: One of "mindformers_ckpt", "mindformers", "mindspore", "huggingface", "pytorch" and "hyper-parallel".
        tensors: The dtype, shape and role of each tensor, by name.
        step: The training step, if the checkpoint records one.
        consumed_samples: The position in the data, if the checkpoint records it.
        skipped_samples: The samples that were passed over without training.
        global_batch_size: The batch size of the job that saved it, if the checkpoint records it.
        divergence: What is not finite, if the checkpoint is marked as diverged.

    Example:
        >>> open_checkpoint("saved").read("layers.0.weight", Box(offset=(1, 0), shape=(2, 4))).shape
        (2, 4)
    """

    format: str
    location: Location
    tensors: Mapping[str, TensorInfo]
    step: int | None = None
    consumed_samples: int | None = None
    skipped_samples: int = 0
    global_batch_size: int | None = None
    divergence: str | None = None
    runtime: str = "mindspore"  # whose names the optimizer's state has
    job: JobLayout | None = None  # of the job that saved it, where the format records that
    differing: frozenset[str] = frozenset()  # tensors whose copies differ between ranks
    # The ranks of each copy, for a format that records no `job` and does not compare its copies when it saves them.
    copy_holders: Mapping[str, Sequence[frozenset[int]]] = MappingProxyType({})
    spare: frozenset[str] = frozenset()  # tensors that a model need not ask for
    differing_extra: frozenset[str] = frozenset()

    @property
    def path(self) -> PublicPath:
        """The folder that is read, or the file."""
        return self.location.public

    @property
    def is_pipeline(self) -> bool:
        """Whether the job that saved it had several stages."""
        return self.job is not None and is_pipeline(self.job)

    @abstractmethod
    def check_files(self, *, optimizer: bool = True, part: int = 0, parts: int = 1) -> None:
        """Check the header and size of every file, or of one share of them.

        No data is read, except from a file whose one checksum covers all of it.
        """

    def extra_blobs(self, rank: int | None = None, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, bytes]:
        """The `wanted` keys of the encoded `extra`, as `rank` saved them; by default as the lowest rank did."""
        return {}

    def why_copies_differ(self, name: str) -> str:
        """Why a tensor in `differing` cannot be loaded on another layout, and what to do."""
        return (
            f"the saved copies of {name!r} differ between ranks, so it loads only on the layout that saved it "
            '(pass differing_copies="first" to take the lowest rank\'s, or leave it out with `exclude`)'
        )

    def random_state_blob(self, rank: int) -> bytes | None:
        return None

    @property
    def extra(self) -> dict[str, Any]:
        """The user's `extra`; the lowest rank's for the keys in `differing_extra`."""
        return {key: resolved(self, key, decode_value(blob, key)) for key, blob in self.extra_blobs().items()}

    @abstractmethod
    def fill(self, requests: Iterable[Request], *, shared: bool = False) -> None:
        """Carry out requests for boxes of the tensors as stored. Pass many at once: reads are merged.

        `shared` says that other ranks ask for the same boxes.
        """

    def fill_small(self, reads: SmallReads) -> None:
        """Fill any of these that can be read more quickly together. The others then come as requests."""
        return

    @property
    @abstractmethod
    def bytes_read(self) -> int: ...

    @abstractmethod
    def weights_digest(self) -> str:
        """Identifies the weights by content, wherever they are copied to."""

    @property
    def has_optimizer(self) -> bool:
        return any(is_optimizer_state(name, info.role) for name, info in self.tensors.items())

    def names(self) -> list[str]:
        """Return the names of all tensors, sorted."""
        return sorted(self.tensors)

    def fragments(self, name: str) -> Shape:
        """How many pieces the job that saved it had along each dim."""
        return (1,) * len(self.tensors[name].shape)

    def as_stored(self, request: Request) -> Iterable[Request]:
        """Restate a request for a box of the plain tensor, with no padding and no per-rank fusing."""
        packing = self.tensors[request.name].packing
        return to_packed(request, packing) if packing else (request,)

    def read(self, name: str, box: Box | None = None, *, rank: int | None = None) -> Array:
        """Read a tensor as a NumPy array, with no padding and with the parts of a fused weight one after the other.

        Args:
            name: The tensor's name.
            box: The part to read. By default it is the whole tensor.
            rank: Whose copy to read, where the saved copies differ between ranks.
        """
        if name not in self.tensors:
            raise MismatchError(f"{self.path} has no tensor named {name!r}; see names()", file=self.path, tensor=name)
        info = self.tensors[name]
        whole = Box.whole(info.plain_shape)
        box = box or whole
        if len(box.shape) != len(whole.shape) or (box.size and whole.intersect(box) != box):
            raise InvalidArgumentError(f"{box} is not within {name!r}, whose shape is {whole.shape}")
        try:
            out = np.empty(box.shape, DTYPES[info.dtype].numpy)
        except (MemoryError, ValueError):
            raise InvalidArgumentError(f"{name!r} {box.shape} does not fit in memory; read it by the box") from None
        self.fill(self.as_stored(Request(name, box, out, rank)))
        return out

    def __enter__(self) -> "Source":
        return self

    def __exit__(self, *exception: Any) -> None:
        return None


class FileSource(Source):
    """A source whose tensors are grids of pieces in safetensors files."""

    files: TensorFiles

    @abstractmethod
    def pieces(self, name: str, rank: int | None = None) -> tuple[Grid | None, Sequence[str]]:
        """How a tensor is cut (None if it is stored whole), and the file of each piece."""

    @abstractmethod
    def file_names(self, *, optimizer: bool = True) -> list[str]:
        """The tensor files that belong to the checkpoint."""

    def check_files(self, *, optimizer: bool = True, part: int = 0, parts: int = 1) -> None:
        self.files.read_headers(self.file_names(optimizer=optimizer)[part::parts])

    @property
    def bytes_read(self) -> int:
        return self.files.bytes_read

    def fragments(self, name: str) -> Shape:
        grid, _ = self.pieces(name)
        return grid.fragments if grid else super().fragments(name)

    def plan(self, requests: Iterable[Request]) -> dict[str, list[ReadItem]]:
        items: dict[str, list[ReadItem]] = defaultdict(list)
        for request in requests:
            self._plan_one(request, self.tensors[request.name], items)
        return items

    def _plan_one(self, request: Request, info: TensorInfo, items: dict[str, list[ReadItem]]) -> None:
        if not request.out.size:
            return
        rank = self._first_holders.get(request.name) if request.rank == FIRST_COPY else request.rank
        grid, files = self.pieces(request.name, rank)
        if grid is None:
            items[files[0]].append(ReadItem(request.name, info.dtype, info.shape, request.box, request.out))
            return
        for piece, item in plan_reads(request, info.dtype, grid):
            items[files[piece]].append(item)

    def fill(self, requests: Iterable[Request], *, shared: bool = False) -> None:
        self.files.read(self.plan(requests), shared=shared)

    @cached_property
    def _first_holders(self) -> dict[str, int]:
        """The lowest rank that holds each tensor whose copies differ. For any other, `pieces` needs no rank."""
        if self.job is None:
            return {}
        lowest = [min(map(min, layout.meshes)) for layout in self.job.layouts]
        differing = (tensor for tensor in self.job.tensors if tensor.name in self.differing)
        return {tensor.name: min(lowest[layout] for layout in tensor.layouts) for tensor in differing}


class ForeignSource(FileSource):
    """A checkpoint that others wrote. It has no checksums, so only its structure can be checked."""

    def file_names(self, *, optimizer: bool = True) -> list[str]:
        names = (name for name, info in self.tensors.items() if optimizer or info.role == MODEL)
        return sorted({file for name in names for file in self.pieces(name)[1]})

    def weights_digest(self) -> str:
        return self.files.digest_contents(self.file_names(optimizer=False))


def is_pipeline(job: JobLayout) -> bool:
    """Whether some weight is held by only some of the ranks."""
    sizes = [sum(map(len, layout.meshes)) for layout in job.layouts]
    held_by = {tensor.layouts for tensor in job.tensors if tensor.role == MODEL}
    return any(sum(sizes[layout] for layout in layouts) < job.world_size for layouts in held_by)
