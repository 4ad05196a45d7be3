"""The base of the sources whose tensors are chunks in PyTorch's files."""

from collections.abc import Iterable, Mapping, Sequence

from mindformers_ckpt.formats.pytorch.files import BoxRead, PyTorchFiles
from mindformers_ckpt.formats.pytorch.tree import StoredTensor
from mindformers_ckpt.formats.source import ForeignSource
from mindformers_ckpt.layout.box import Grid, Shape
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.layout.shard import MODEL


class ChunkedSource(ForeignSource):
    """Its chunks need not form a grid, so `pieces` only lists their files."""

    files: PyTorchFiles
    stored: Mapping[str, StoredTensor | Array]  # an array is a tensor that the files hold in another form
    index_files: Sequence[str] = ()  # the small files that say what the others hold

    def pieces(self, name: str, rank: int | None = None) -> tuple[Grid | None, Sequence[str]]:
        tensor = self.stored[name]
        return None, [chunk.span.file for chunk in tensor.chunks] if isinstance(tensor, StoredTensor) else []

    def fragments(self, name: str) -> Shape:
        tensor = self.stored[name]
        chunks = tensor.chunks if isinstance(tensor, StoredTensor) else ()
        return tuple(len({chunk.box.offset[dim] for chunk in chunks}) or 1 for dim in range(len(tensor.shape)))

    def in_files(self, *, optimizer: bool = True) -> list[StoredTensor]:
        wanted = (self.stored[name] for name, info in self.tensors.items() if optimizer or info.role == MODEL)
        return [tensor for tensor in wanted if isinstance(tensor, StoredTensor)]

    def check_files(self, *, optimizer: bool = True, part: int = 0, parts: int = 1) -> None:
        self.files.check_ends(self.in_files(optimizer=optimizer), self.file_names(optimizer=optimizer)[part::parts])

    def fill(self, requests: Iterable[Request], *, shared: bool = False) -> None:
        reads = []
        for request in requests:
            tensor = self.stored[request.name]
            if isinstance(tensor, StoredTensor):
                reads.append(BoxRead(tensor, request.box, request.out))
            else:
                copy_values(request.name, request.out, tensor[request.box.slices])
        self.files.read_boxes(reads, shared=shared)
