"""Finding the frozen weights that differ from a base, by a digest of every byte of them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import xxhash

from mindformers_ckpt.convert.tables.links import fused_parts
from mindformers_ckpt.engine.load.filling import read_shards
from mindformers_ckpt.engine.load.matching import Match
from mindformers_ckpt.engine.load.options import DEFAULT_MEMORY_BUDGET
from mindformers_ckpt.engine.load.staging import staging_batches
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.dtypes import DTYPES, Array, as_bytes
from mindformers_ckpt.layout.shard import MODEL, Shard
from mindformers_ckpt.threads import run_all

_PART_BYTES = 8 << 20  # so that one large weight is hashed on several threads


class FrozenWeights:
    """Compares one rank's shards with one base. Each is read from the base once, and only its digest is kept."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._in_base: dict[Shard, bytes | None] = {}  # None where the base cannot give the shard back

    def differing(self, frozen: LocalState, open_base: Callable[[], Source]) -> set[str]:
        """The names of those that a resume would not get from the base exactly as they are now."""
        if (unseen := frozen.select(lambda shard: shard not in self._in_base)).shards:
            self._in_base |= dict.fromkeys(unseen.shards) | dict(self._stored_digests(unseen, open_base()))
        # A second tensor under one name is restored from the same stored one.
        shards = [*frozen.shards, *(frozen.shards[one.index] for one in frozen.duplicates)]
        tensors = [*frozen.tensors, *(one.tensor for one in frozen.duplicates)]
        current = _current_digests(LocalState(shards, tensors, frozen.transfer))
        return {shard.name for shard, digest in current if digest != self._in_base[shard]}

    def _stored_digests(self, state: LocalState, base: Source) -> Iterator[tuple[Shard, bytes]]:
        matches = {shard.name: match for shard in state.shards if (match := _match(shard, base))}
        for batch, _ in staging_batches(state, [state.indexes[name] for name in matches], DEFAULT_MEMORY_BUDGET):
            read_shards(state, base, matches, self._rank, batch, shared=matches)
            yield from _digests(state.shards, batch)


def _match(shard: Shard, base: Source) -> Match | None:
    """How a load would fill the shard from the base, or None if it would refuse."""
    info, packing = base.tensors.get(shard.name), shard.packing
    if info is None or info.role != MODEL or shard.name in base.differing:
        return None
    can_cast = info.dtype == shard.dtype or (DTYPES[info.dtype].is_float and DTYPES[shard.dtype].is_float)
    if not can_cast or fused_parts(info.packing) != fused_parts(packing):
        return None
    if info.shape == shard.global_shape and (info.packing == packing or not (info.packing and packing)):
        return Match(shard.name)
    return Match(shard.name, repack=True) if info.plain_shape == shard.plain_shape else None


def _current_digests(state: LocalState) -> Iterator[tuple[Shard, bytes]]:
    """Tensors in host memory are hashed where they are. The others pass through a reused buffer."""
    memories = enumerate(map(state.transfer.alias, state.tensors))
    in_place = {index: memory for index, memory in memories if memory is not None and memory.flags.c_contiguous}
    yield from _digests(state.shards, in_place)
    staged = [index for index in range(len(state.shards)) if index not in in_place]
    for batch, _ in staging_batches(state, staged, DEFAULT_MEMORY_BUDGET):
        state.transfer.copy_out([state.tensors[index] for index in batch], map(as_bytes, batch.values()))
        yield from _digests(state.shards, batch)


def _digests(shards: Sequence[Shard], arrays: dict[int, Array]) -> list[tuple[Shard, bytes]]:
    parts = [
        (index, data[start : start + _PART_BYTES])
        for index, data in zip(arrays, map(as_bytes, arrays.values()), strict=True)
        for start in range(0, len(data), _PART_BYTES)
    ]

    digests = dict.fromkeys(arrays, b"")
    for (index, _), digest in zip(
        parts, run_all(partial(xxhash.xxh3_128_digest, part.data) for _, part in parts), strict=True
    ):
        digests[index] += digest
    return [(shards[index], digest) for index, digest in digests.items()]
