"""Which files make up one of PyTorch's checkpoints, for the tools that list and verify it."""

import re
from collections import defaultdict

from mindformers_ckpt.formats.pytorch.source import ChunkedSource
from mindformers_ckpt.formats.pytorch.trainer import TrainerCheckpoint
from mindformers_ckpt.formats.pytorch.tree import Chunk, StoredTensor
from mindformers_ckpt.formats.source import Source

_RANK = re.compile(r"__(\d+)_\d+\.distcp|_rank(\d+)_\.safetensors|shard-(\d+)-model-.*")


def chunked_part(source: Source) -> ChunkedSource | None:
    """Return the part of a checkpoint that is in PyTorch's files, if any is."""
    if isinstance(source, TrainerCheckpoint):
        return source.state
    return source if isinstance(source, ChunkedSource) else None


def writers_of(source: ChunkedSource) -> dict[str, int]:
    """Return the rank that wrote each file."""
    return {file: _rank_of(file) for file in (*source.index_files, *source.file_names())}


def chunks_by_file(source: ChunkedSource) -> dict[str, list[tuple[StoredTensor, Chunk]]]:
    chunks = defaultdict(list)
    for tensor in source.in_files():
        for chunk in tensor.chunks:
            chunks[chunk.span.file].append((tensor, chunk))
    return chunks


def _rank_of(file: str) -> int:
    found = _RANK.fullmatch(file.rpartition("/")[2])
    if not found:
        return 0
    return int(found[1] or found[2]) if found[3] is None else max(0, int(found[3]) - 1)  # shards count from 1
