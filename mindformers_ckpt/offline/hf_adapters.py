"""Finding what an export needs beside a LoRA checkpoint: its base, and the adapters' scale."""

import math
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from mindformers_ckpt.convert.lora import adapters
from mindformers_ckpt.convert.recorded import LORA_KEY
from mindformers_ckpt.convert.rules import Conversion
from mindformers_ckpt.engine.sources import open_source
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.storage.filesystem import FileSystem
from mindformers_ckpt.storage.layered import LayeredSource
from mindformers_ckpt.storage.mindformers_reader import MAX_COMMON_BYTES, MindFormersCheckpoint, read_json
from mindformers_ckpt.storage.opening import find_step, open_folder
from mindformers_ckpt.storage.paths import ADAPTER_CONFIG
from mindformers_ckpt.storage.source import Source


class _LoraConfig(Struct):
    lora_alpha: float | None = None


class _Record(Struct):
    base_load_path: str = ""
    lora_config: dict[str, Any] | None = None


def open_with_base(fs: FileSystem, path: Path, base: Path | None, rules: Conversion) -> Source:
    top = open_folder(fs, find_step(fs, path))
    factors = adapters(top)

    def packing_of(name: str) -> Packing | None:
        """A frozen weight was marked as its adapter was."""
        marks = (top.tensors[factor].packing for factor in factors.get(name, ()) if factor in top.tensors)
        return next(filter(None, marks), None)

    if not isinstance(top, MindFormersCheckpoint):
        return open_source(fs, top.path, base, rules=rules, packing_of=packing_of)
    if base is None and (recorded := _mindformers_record(fs, top).base_load_path):
        base = Path(recorded)
    return top if base is None else LayeredSource(top, open_source(fs, base, rules=rules))


def check_base_is_used(source: Source) -> None:
    """A base that adds nothing means that another checkpoint was meant."""
    if not isinstance(source, LayeredSource) or (source.job is None and source.spare <= source.base.spare):
        raise InvalidArgumentError(f"{source.path} holds all of its weights, so `base` would have no effect")


def mindformers_lora_note(fs: FileSystem, source: Source) -> dict[str, Any]:
    """What MindFormers keeps in a file beside an adapter, as we keep it in `extra`."""
    config = _mindformers_record(fs, source).lora_config
    return {LORA_KEY: config} if config else {}


def untrained_aliases(source: Source) -> frozenset[str]:
    """The tied head that a Hugging Face base offers. It says nothing about an embedding that has been trained since."""
    if not isinstance(source, LayeredSource):
        return frozenset()
    return source.base.spare.difference(source.adapter.tensors, adapters(source))


def find_alpha(fs: FileSystem, source: Source, given: float | None) -> float:
    """The tensors give the rank of an adapter, but not its scale."""
    try:
        if given is None:
            saved = (mindformers_lora_note(fs, source) or source.extra).get(LORA_KEY, {})
            given = msgspec.convert(saved, _LoraConfig, strict=False).lora_alpha
        alpha = msgspec.convert(given, float | None, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidArgumentError(f"lora_alpha must be a number: {error}") from None
    if alpha is None:
        raise InvalidArgumentError(f"{source.path} does not record the adapters' scale; pass lora_alpha")
    if not 0 < alpha < math.inf:
        raise InvalidArgumentError(f"lora_alpha must be a positive number, not {alpha}")
    return float(alpha)


def _mindformers_record(fs: FileSystem, source: Source) -> _Record:
    path = source.path / ADAPTER_CONFIG
    return read_json(fs, path, _Record, MAX_COMMON_BYTES) if fs.exists(path) else _Record()
