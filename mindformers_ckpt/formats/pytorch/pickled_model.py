"""A Hugging Face folder whose weights are in `pytorch_model.bin`, in shards of it, or in `adapter_model.bin`."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from mindformers_ckpt.errors import DamagedCheckpointError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.huggingface import MAX_INDEX_BYTES, HuggingFaceFolder
from mindformers_ckpt.formats.mindformers.reader import read_json
from mindformers_ckpt.formats.pytorch.files import PyTorchFiles
from mindformers_ckpt.formats.pytorch.source import ChunkedSource
from mindformers_ckpt.formats.pytorch.tree import StoredTensor
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.store.location import Location

INDEX = "pytorch_model.bin.index.json"
ADAPTER_WEIGHTS = "adapter_model.bin"
ENTRIES = ("pytorch_model.bin", INDEX, ADAPTER_WEIGHTS)  # in the order in which transformers looks for them


class _Index(Struct):
    weight_map: dict[str, str]


class PickledModel(ChunkedSource, HuggingFaceFolder):
    def __init__(self, folder: Location, listing: Sequence[str]) -> None:
        self.location, self.files = folder, PyTorchFiles(folder)
        entry = next(name for name in ENTRIES if name in listing)
        self.is_adapter = entry == ADAPTER_WEIGHTS
        indexed = read_json(folder / INDEX, _Index, MAX_INDEX_BYTES).weight_map if entry == INDEX else {}
        self.index_files = [INDEX] if indexed else []
        if absent := sorted(set(indexed.values()).difference(listing)):
            raise DamagedCheckpointError(
                f"{folder / INDEX} names {some_of(absent)}, which the folder lacks; finish the download", file=folder
            )
        files = sorted(set(indexed.values())) or [entry]
        stored: dict[str, StoredTensor] = {}
        for file, tree in zip(files, folder.store.each(self.files.tree_of, files), strict=True):
            if not isinstance(tree, Mapping) or any(isinstance(value, Mapping) for value in tree.values()):
                raise UnsupportedFormatError(
                    f"{folder / file} holds more than a model's state dict; give the file itself", file=folder / file
                )
            tensors = {str(name): value for name, value in tree.items() if isinstance(value, StoredTensor)}
            stored |= {name: tensor for name, tensor in tensors.items() if indexed.get(name, file) == file}
        for name in sorted(indexed.keys() - stored.keys()):
            raise DamagedCheckpointError(
                f"{folder / INDEX} places {name!r} in {indexed[name]}, which lacks it", file=folder, tensor=name
            )
        self.stored = stored
        self.tensors = {name: TensorInfo(tensor.dtype, tensor.shape) for name, tensor in stored.items()}
