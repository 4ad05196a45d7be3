"""The files of an export: shards of weights, their index, and the config that describes them."""

import json
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from mindformers_ckpt.convert.tables.model_config import TEXT_CONFIG, is_nested
from mindformers_ckpt.formats.huggingface import (
    DTYPE_KEYS,
    INDEX,
    MODEL_DTYPES,
    QUANTIZATION,
    WEIGHTS,
    WEIGHTS_FILE,
)
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.formats.tensor_file.header import FileLayout
from mindformers_ckpt.formats.tensor_file.writer import feed_arrays, write_files
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import ITEMSIZE
from mindformers_ckpt.offline.streaming import Meter, OnProgress, Origin, stream
from mindformers_ckpt.store.location import Location

_METADATA = {"format": "pt"}  # older releases of transformers refuse a file without it
_OF_OLD_WEIGHTS = (QUANTIZATION, WEIGHTS_FILE, "expert_dtype")


def write_weights(
    folder: Location,
    source: Source,
    tensors: Mapping[str, TensorInfo],
    max_shard_bytes: int,
    progress: OnProgress | None,
) -> None:
    """`tensors` are the source's, with the dtypes to write."""
    shards = _split(tensors, max_shard_bytes)
    files = [f"model-{n:05d}-of-{len(shards):05d}.safetensors" for n in range(1, len(shards) + 1)]
    total = sum(info.nbytes for info in tensors.values())
    meter = Meter(progress, total)
    for file, shard in zip(files if len(shards) > 1 else [WEIGHTS], shards, strict=True):
        write_one_file(folder / file, source, shard, meter)
    if len(shards) > 1:
        weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write([json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"])


def write_one_file(file: Location, source: Source, tensors: Mapping[str, TensorInfo], meter: Meter) -> None:
    """The widest dtypes come first, so that every tensor is aligned."""
    infos = sorted(tensors.items(), key=lambda entry: -ITEMSIZE[entry[1].dtype])
    layout = FileLayout((name, info.dtype, info.shape) for name, info in infos)
    wanted = ((name, Box.whole(info.shape), [Origin(source, name, cast_to=info.dtype)]) for name, info in infos)
    write_files({file: layout}, _METADATA, partial(feed_arrays, meter.values(stream(wanted))))


def _split(tensors: Mapping[str, TensorInfo], limit: int) -> list[dict[str, TensorInfo]]:
    """A tensor above the limit gets a file to itself."""
    shards: list[list[str]] = [[]]
    size = 0
    for name, info in tensors.items():
        if shards[-1] and size + info.nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += info.nbytes
    return [{n: tensors[n] for n in names} for names in shards]


def updated_config(config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """transformers casts to the dtype that the config states, and would look for the old files and their scales."""
    sizes: Counter[str] = Counter()
    for info in tensors.values():
        if info.dtype in MODEL_DTYPES:
            sizes[info.dtype] += info.nbytes
    stated = {key: dtype for key in DTYPE_KEYS if key in config for dtype, _ in sizes.most_common(1)}
    nested = {TEXT_CONFIG: updated_config(config[TEXT_CONFIG], tensors)} if is_nested(config) else {}
    return {key: value for key, value in {**config, **stated, **nested}.items() if key not in _OF_OLD_WEIGHTS}
