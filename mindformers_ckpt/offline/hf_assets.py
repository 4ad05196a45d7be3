"""What an export copies from the model's folder: the tokenizer, the code, the licence, and further modules."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.huggingface import ADAPTER_CONFIG, CONFIG, LFS_POINTER, MAX_CONFIG_BYTES, WEIGHTS
from mindformers_ckpt.formats.mindformers.reader import read_json
from mindformers_ckpt.store.interface import reading
from mindformers_ckpt.store.location import Location

_COPIED = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py", ".vocab", ".spm", ".codes", "license", "notice")
# These describe the old weights or their training, or would make the export pass for something else.
_NOT_COPIED = (ADAPTER_CONFIG, "trainer_state.json", paths.MANIFEST, paths.METADATA, paths.COMMON, paths.TRACKER)
_MODULES = "modules.json"  # of sentence-transformers
# Where a processor keeps its further parts. Any other sub-folder may be a checkpoint, a cache or a run's logs.
_PROCESSOR_PARTS = re.compile(r"additional_chat_templates|(\w+_)?(tokenizer|processor|feature_extractor)(_\d+)?")
_DECODER_LM = "language_model"  # the n-grams of a speech model's decoder, beside an `attrs.json`
_MAX_DEPTH = 8  # links may lead in a circle


class _Module(Struct):
    path: str = ""


def copy_assets(origin: Location, folder: Location, new_config: Mapping[str, Any] | None = None) -> None:
    """Copy all that the model needs besides its weights. `new_config` replaces its config."""
    with reading():
        files = sorted({*_assets(origin, ""), *_module_files(origin)})
    parents = sorted({file[: slash.start()] for file in files for slash in re.finditer("/", file)})
    for parent in parents:
        _within(folder, parent).make_folder()
    for file in files:
        if file == CONFIG and new_config is not None:
            (folder / file).write([json.dumps(new_config, indent=2).encode() + b"\n"])
        else:
            _within(folder, file).write(_chunks(_within(origin, file)))
    for parent in parents:
        _within(folder, parent).sync()


def _assets(folder: Location, prefix: str) -> Iterator[str]:
    for name in _listing(folder, prefix):
        entry = folder / name
        if not entry.is_folder():
            if name.lower().endswith(_COPIED) and not name.lower().endswith(_NOT_COPIED) and ".index." not in name:
                yield prefix + name
        elif name == _DECODER_LM and (entry / "attrs.json").exists():
            yield from _all_files(entry, f"{prefix}{name}/")
        elif _PROCESSOR_PARTS.fullmatch(name) or (entry / "__init__.py").exists():
            yield from _assets(entry, f"{prefix}{name}/")


def _module_files(origin: Location) -> Iterator[str]:
    """The files of a sentence-transformers model's later modules, such as its pooling and its dense layers."""
    if not (origin / _MODULES).exists():
        return
    for module in read_json(origin / _MODULES, list[_Module], MAX_CONFIG_BYTES):
        parts = [part for part in module.path.split("/") if part not in ("", ".")]
        if ".." in parts or module.path.startswith("/"):
            raise DamagedCheckpointError(
                f"{origin / _MODULES} names {module.path!r}, which is outside its folder", file=origin / _MODULES
            )
        path = "/".join(parts)
        if parts and _within(origin, path).is_folder():  # one that has no files, as `Normalize`, is often absent
            yield from _all_files(_within(origin, path), f"{path}/")


def _all_files(folder: Location, prefix: str) -> Iterator[str]:
    names = _listing(folder, prefix)
    for name in names:
        if (folder / name).is_folder():
            yield from _all_files(folder / name, f"{prefix}{name}/")
        elif not (name == "pytorch_model.bin" and WEIGHTS in names):
            yield prefix + name


def _listing(folder: Location, prefix: str) -> list[str]:
    if prefix.count("/") > _MAX_DEPTH:
        raise DamagedCheckpointError(f"{folder} lies more than {_MAX_DEPTH} folders deep in a model", file=folder)
    return [name for name in folder.list() if not name.startswith(".") and name != "__pycache__"]


def _within(folder: Location, path: str) -> Location:
    for part in path.split("/"):
        folder /= part
    return folder


def _chunks(origin: Location) -> Iterator[bytearray]:
    with reading():
        for number, chunk in enumerate(origin.chunks()):
            if not number and chunk.startswith(LFS_POINTER):
                raise DamagedCheckpointError(
                    f"{origin} is a Git LFS pointer, not the file; run `git lfs pull`", file=origin
                )
            yield chunk
