"""Reading a Hugging Face folder as it is stored: one safetensors file, or several and their index."""

import json
import re
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from mindformers_ckpt.errors import DamagedCheckpointError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.mindformers.reader import read_json
from mindformers_ckpt.formats.source import ForeignSource, TensorInfo
from mindformers_ckpt.formats.tensor_file.tensor_reader import TensorFiles
from mindformers_ckpt.layout.box import Grid
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
QUANTIZATION = "quantization_config"
WEIGHTS_FILE = "transformers_weights"  # a key of the config that names another file than these
DTYPE_KEYS = ("dtype", "torch_dtype")  # in transformers 5, and before
MODEL_DTYPES = ("bfloat16", "float16", "float32")
LFS_POINTER = b"version https://git-lfs"

MAX_CONFIG_BYTES = 16 << 20
MAX_INDEX_BYTES = 256 << 20
_SHARD = re.compile(r".*-\d+-of-\d+\.safetensors")
_PICKLE = re.compile(r"(pytorch_model|consolidated|model).*\.(bin|pt|pth)")


class _Index(Struct):
    weight_map: dict[str, str]


def is_huggingface(listing: Sequence[str]) -> bool:
    """Also where the weights cannot be read, so that the error can say why."""
    if WEIGHTS in listing or INDEX in listing:
        return True
    if paths.METADATA in listing or paths.COMMON in listing:
        return False
    may_be_pickled = CONFIG in listing or not any(name.endswith(".safetensors") for name in listing)
    return any(map(_SHARD.fullmatch, listing)) or (may_be_pickled and any(map(_PICKLE.fullmatch, listing)))


def read_config(folder: Location) -> dict[str, Any]:
    """Empty if there is no config.json."""
    path = folder / CONFIG
    if not path.exists():
        return {}
    with reading():
        text = path.get(MAX_CONFIG_BYTES)
    try:
        config = json.loads(text)  # transformers may write Infinity, which msgspec refuses
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is not valid: {error}", file=path) from None
    if not isinstance(config, dict):
        raise DamagedCheckpointError(f"{path} is not valid: expected an object", file=path)
    return config


class HuggingFaceFolder(ForeignSource):
    format = "huggingface"

    def __init__(self, folder: Location, listing: Sequence[str]) -> None:
        self.location = folder
        self.files = TensorFiles(folder)
        # With both, transformers takes the single file.
        indexed = {} if WEIGHTS in listing else self._read_index(listing)
        self._file_of: dict[str, str] = {}
        self.files.read_headers(files := sorted(set(indexed.values())) or [WEIGHTS])
        for file in files:
            for name in self.files.header(file).entries:
                if name in self._file_of and name not in indexed:
                    raise DamagedCheckpointError(
                        f"{name!r} is in two files of {folder}, and not in {INDEX}", file=folder, tensor=name
                    )
                if indexed.get(name, file) == file:
                    self._file_of[name] = file
        for name in sorted(indexed.keys() - self._file_of.keys()):
            raise DamagedCheckpointError(
                f"{folder / INDEX} places {name!r} in {indexed[name]}, which lacks it", file=folder / INDEX, tensor=name
            )
        headers = {name: self.files.header(file) for name, file in self._file_of.items()}
        self.tensors = {n: TensorInfo(header.dtype(n), header.entries[n].shape) for n, header in headers.items()}

    def pieces(self, name: str, rank: int | None = None) -> tuple[Grid | None, Sequence[str]]:
        return None, [self._file_of[name]]

    def _read_index(self, listing: Sequence[str]) -> dict[str, str]:
        if INDEX not in listing:
            if any(map(_SHARD.fullmatch, listing)):
                raise DamagedCheckpointError(
                    f"{self.path} holds shards, but not their {INDEX}; download it", file=self.path
                )
            raise UnsupportedFormatError(
                f"{self.path} has only pickled weights ({some_of(sorted(filter(_PICKLE.fullmatch, listing)))}), which "
                "are never read, since they can run code. Download the safetensors files, or write them with "
                "transformers' save_pretrained.",
                file=self.path,
            )
        indexed = read_json(self.location / INDEX, _Index, MAX_INDEX_BYTES).weight_map
        if not indexed:
            raise DamagedCheckpointError(f"{self.path / INDEX} names no tensors", file=self.path / INDEX)
        if absent := sorted(set(indexed.values()).difference(listing)):
            raise DamagedCheckpointError(
                f"{self.path / INDEX} names {some_of(absent)}, which the folder lacks; finish the download",
                file=self.path / INDEX,
            )
        return indexed
