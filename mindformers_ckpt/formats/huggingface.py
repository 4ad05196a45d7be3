"""Reading a Hugging Face folder as it is stored: one safetensors file, several and their index, or an adapter."""

import json
import logging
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

logger = logging.getLogger("mindformers_ckpt")

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
QUANTIZATION = "quantization_config"
WEIGHTS_FILE = "transformers_weights"  # a key of the config that names another file than these
DTYPE_KEYS = ("dtype", "torch_dtype")  # in transformers 5, and before
MODEL_DTYPES = ("bfloat16", "float16", "float32")
LFS_POINTER = b"version https://git-lfs"

MAX_CONFIG_BYTES = 16 << 20
MAX_INDEX_BYTES = 256 << 20
_SHARD = re.compile(r".*-\d+-of-\d+(\.[\w-]+)?\.safetensors")
_PICKLE = re.compile(r"(pytorch_model|adapter_model|consolidated|model).*\.(bin|pt|pth)")
# Such as model.fp16.safetensors and model.safetensors.index.fp16.json.
_VARIANT = re.compile(
    r"(diffusion_pytorch_|pytorch_)?model(\.[\w-]+)?\.safetensors(\.index(\.[\w-]+)?\.json)?", re.IGNORECASE
)


class _Index(Struct):
    weight_map: dict[str, str]


def is_huggingface(listing: Sequence[str]) -> bool:
    """Also where the weights cannot be read, so that the error can say why."""
    if WEIGHTS in listing or INDEX in listing or ADAPTER_WEIGHTS in listing:
        return True
    if paths.METADATA in listing or paths.COMMON in listing:
        return False
    if CONFIG in listing and any(map(_VARIANT.fullmatch, listing)):
        return True
    may_be_pickled = CONFIG in listing or not any(name.endswith(".safetensors") for name in listing)
    return any(map(_SHARD.fullmatch, listing)) or (may_be_pickled and any(map(_PICKLE.fullmatch, listing)))


def read_config(folder: Location, name: str = CONFIG) -> dict[str, Any]:
    """Empty if there is no such file."""
    path = folder / name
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
        entry = self._entry(listing)
        self.is_adapter = entry == ADAPTER_WEIGHTS
        indexed = self._read_index(entry, listing) if entry.lower().endswith(".json") else {}
        self.files.read_headers(files := sorted(set(indexed.values())) or [entry])
        held = [(name, file) for file in files for name in self.files.header(file).entries]
        self._file_of = {name: file for name, file in held if not indexed or indexed.get(name) == file}
        if strays := sorted({name for name, _ in held}.difference(self._file_of, indexed)):
            logger.warning(
                "%s does not name %s, which its files hold, so they are left out", folder / entry, some_of(strays)
            )
        for name in sorted(indexed.keys() - self._file_of.keys()):
            raise DamagedCheckpointError(
                f"{folder / entry} places {name!r} in {indexed[name]}, which lacks it", file=folder / entry, tensor=name
            )
        headers = {name: self.files.header(file) for name, file in self._file_of.items()}
        self.tensors = {n: TensorInfo(header.dtype(n), header.entries[n].shape) for n, header in headers.items()}

    def pieces(self, name: str, rank: int | None = None) -> tuple[Grid | None, Sequence[str]]:
        return None, [self._file_of[name]]

    def _entry(self, listing: Sequence[str]) -> str:
        """The file that holds the weights, or their index. The choice is transformers', where it would make one."""
        if (named := read_config(self.location).get(WEIGHTS_FILE)) is not None:
            if named not in listing:
                raise DamagedCheckpointError(
                    f"{self.path / CONFIG} says that the weights are in {named!r}, which the folder lacks",
                    file=self.path / CONFIG,
                )
            return str(named)
        usual = [name for name in (WEIGHTS, INDEX) if name in listing]
        variants = sorted(name for name in listing if _VARIANT.fullmatch(name) and not _SHARD.fullmatch(name))
        if not usual and len(variants) > 1:
            raise UnsupportedFormatError(
                f"{self.path} holds several variants of its weights: {some_of(variants)}. Choose one by adding "
                f'"{WEIGHTS_FILE}": "{variants[0]}" to its {CONFIG}.',
                file=self.path,
            )
        if usual or variants:
            return (usual or variants)[0]
        if any(map(_SHARD.fullmatch, listing)):
            raise DamagedCheckpointError(
                f"{self.path} holds shards, but not their {INDEX}; download it", file=self.path
            )
        if ADAPTER_WEIGHTS in listing:
            return ADAPTER_WEIGHTS
        raise UnsupportedFormatError(
            f"{self.path} has no weights under a name that transformers reads. To load one of "
            f"{some_of(sorted(filter(_PICKLE.fullmatch, listing)))}, give the file itself.",
            file=self.path,
        )

    def _read_index(self, index: str, listing: Sequence[str]) -> dict[str, str]:
        indexed = read_json(self.location / index, _Index, MAX_INDEX_BYTES).weight_map
        if not indexed:
            raise DamagedCheckpointError(f"{self.path / index} names no tensors", file=self.path / index)
        if absent := sorted(set(indexed.values()).difference(listing)):
            raise DamagedCheckpointError(
                f"{self.path / index} names {some_of(absent)}, which the folder lacks; finish the download",
                file=self.path / index,
            )
        return indexed
