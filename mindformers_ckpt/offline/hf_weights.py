"""Streaming tensors into Hugging Face's files: size-limited shards, and their index."""

import json
from collections.abc import Mapping
from pathlib import Path

from mindformers_ckpt.formats.huggingface import INDEX, WEIGHTS
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.formats.tensor_file.header import FileLayout
from mindformers_ckpt.formats.tensor_file.tensor_writer import StreamWriter
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import ITEMSIZE
from mindformers_ckpt.offline.streaming import Meter, OnProgress, Origin, stream
from mindformers_ckpt.store.filesystem import FileSystem

_METADATA = {"format": "pt"}  # older releases of transformers refuse a file without it


def write_weights(
    fs: FileSystem,
    folder: Path,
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
        layout = FileLayout((name, info.dtype, info.shape) for name, info in shard.items())
        wanted = ((n, Box.whole(info.shape), [Origin(source, n, cast_to=info.dtype)]) for n, info in shard.items())
        with StreamWriter(fs, folder / file, layout, _METADATA) as writer:
            for _, (array,) in stream(wanted):
                writer.append(array)
                meter.add(array.nbytes)
            writer.finish()
    if len(shards) > 1:
        weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        fs.write_bytes(folder / INDEX, json.dumps(index, indent=2, sort_keys=True).encode() + b"\n", durable=True)


def _split(tensors: Mapping[str, TensorInfo], limit: int) -> list[dict[str, TensorInfo]]:
    """A tensor above the limit gets a file to itself. In a file, the widest dtypes come first."""
    shards: list[list[str]] = [[]]
    size = 0
    for name, info in tensors.items():
        if shards[-1] and size + info.nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += info.nbytes
    return [{n: tensors[n] for n in sorted(names, key=lambda n: -ITEMSIZE[tensors[n].dtype])} for names in shards]
