"""Streaming tensors into Hugging Face's files: size-limited shards, and their index."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from mindformers_ckpt.convert.casting import check_range
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import DTYPES, ITEMSIZE, Array
from mindformers_ckpt.planning.reads import Request
from mindformers_ckpt.storage.filesystem import FileSystem, aligned_buffer
from mindformers_ckpt.storage.header import FileLayout
from mindformers_ckpt.storage.huggingface import INDEX, WEIGHTS
from mindformers_ckpt.storage.source import Source, TensorInfo
from mindformers_ckpt.storage.tensor_writer import StreamWriter

Progress = Callable[[int, int], None]

_BATCH_BYTES = 32 << 20
_METADATA = {"format": "pt"}  # older releases of transformers refuse a file without it


def write_weights(
    fs: FileSystem,
    folder: Path,
    source: Source,
    tensors: Mapping[str, TensorInfo],
    max_shard_bytes: int,
    progress: Progress | None,
) -> None:
    """`tensors` are the source's, with the dtypes to write."""
    shards = _split(tensors, max_shard_bytes)
    files = [f"model-{n:05d}-of-{len(shards):05d}.safetensors" for n in range(1, len(shards) + 1)]
    done, total = 0, sum(info.nbytes for info in tensors.values())
    buffer = aligned_buffer(min(total, _BATCH_BYTES))
    for file, shard in zip(files if len(shards) > 1 else [WEIGHTS], shards, strict=True):
        layout = FileLayout((name, info.dtype, info.shape) for name, info in shard.items())
        with StreamWriter(fs, folder / file, layout, _METADATA) as writer:
            for requests, used in _batches(shard, buffer):
                source.fill(requests)
                for request in requests:
                    check_range(source, request)
                writer.append(buffer[:used])
                done += used
                if progress:
                    progress(done, total)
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


def _batches(tensors: Mapping[str, TensorInfo], buffer: Array) -> Iterator[tuple[list[Request], int]]:
    """Requests that fill the start of `buffer` with the file's next bytes, and the number of those."""
    requests: list[Request] = []
    used = 0
    for name, info in tensors.items():
        dtype = DTYPES[info.dtype].numpy
        for slab in Box.whole(info.shape).slabs(_BATCH_BYTES // dtype.itemsize):
            nbytes = slab.size * dtype.itemsize
            if used + nbytes > len(buffer):
                yield requests, used
                requests, used = [], 0
            requests.append(Request(name, slab, np.ndarray(slab.shape, dtype, buffer[used : used + nbytes])))
            used += nbytes
    yield requests, used
