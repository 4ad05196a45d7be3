"""The files beside the weights: the config, the tokenizer, the model's own code and its licence."""

import json
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.huggingface import (
    CONFIG,
    DTYPE_KEYS,
    LFS_POINTER,
    MODEL_DTYPES,
    QUANTIZATION,
    WEIGHTS_FILE,
)
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.store.filesystem import FileSystem, reading

_COPIED = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py", ".vocab", "license", "notice")
# These describe the old weights, or would make the export pass for something else.
_NOT_COPIED = (".index.json", "adapter_config.json", paths.MANIFEST, paths.METADATA, paths.COMMON, paths.TRACKER)
_TEMPLATES = "additional_chat_templates"


def updated_config(config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """transformers casts to the dtype that the config states, and would look for the old files and their scales."""
    sizes: Counter[str] = Counter()
    for info in tensors.values():
        if info.dtype in MODEL_DTYPES:
            sizes[info.dtype] += info.nbytes
    stated = {key: dtype for key in DTYPE_KEYS if key in config for dtype, _ in sizes.most_common(1)}
    return {key: value for key, value in {**config, **stated}.items() if key not in (QUANTIZATION, WEIGHTS_FILE)}


def copy_assets(fs: FileSystem, origin: Path, folder: Path, new_config: Mapping[str, Any] | None = None) -> None:
    with reading(origin):
        listing = sorted(fs.list_folder(origin))
    for name in listing:
        if name == CONFIG and new_config is not None:
            fs.write_bytes(folder / name, json.dumps(new_config, indent=2).encode() + b"\n", durable=True)
        elif name == _TEMPLATES and fs.is_folder(origin / name):
            fs.make_folder(folder / name)
            copy_assets(fs, origin / name, folder / name)
            fs.sync_folder(folder / name)
        elif _is_asset(name.lower()) and not fs.is_folder(origin / name):
            _copy(fs, origin / name, folder / name)


def _is_asset(name: str) -> bool:
    return name.endswith(_COPIED) and not name.endswith(_NOT_COPIED) and not name.startswith(".")


def _copy(fs: FileSystem, origin: Path, target: Path) -> None:
    chunks, offset = fs.read_chunks(origin), 0
    with closing(fs.create(target)) as file:
        while True:
            with reading(origin):
                chunk = next(chunks, None)
            if chunk is None:
                break
            if not offset and chunk.startswith(LFS_POINTER):
                raise DamagedCheckpointError(f"{origin} is a Git LFS pointer, not the file; run `git lfs pull`")
            file.write(chunk, offset)
            offset += len(chunk)
        file.sync()
