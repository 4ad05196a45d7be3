"""Getting stored bytes into a rank's tensors, within a fixed amount of extra memory."""

from collections.abc import Container, Hashable, Mapping
from functools import partial

import numpy as np

from mindformers_ckpt.engine.load.copies import Whose
from mindformers_ckpt.engine.load.matching import Match
from mindformers_ckpt.engine.load.staging import Wanted, staging_batches, upload
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import Array, as_bytes, count_bytes
from mindformers_ckpt.layout.reads import Request, to_plain, unflattened
from mindformers_ckpt.layout.shard import Shard


def fill(
    state: LocalState, source: Source, matches: Mapping[str, Match], rank: int, budget: int, shared: Container[str] = ()
) -> None:
    """Tensors in host memory are read into directly; the others pass through reused buffers.

    `shared` names those of which another rank reads the same part.
    """
    transfer = state.transfer
    in_place: dict[int, Array] = {}
    staged: list[int] = []
    owners: dict[Hashable, int] = {}
    tied: dict[int, int] = {}
    for index, (shard, tensor) in enumerate(zip(state.shards, state.tensors, strict=True)):
        if shard.name not in matches:
            continue
        if (owner := owners.setdefault((transfer.storage_id(tensor), _nbytes(shard)), index)) != index:
            tied[index] = owner
        elif (memory := transfer.alias(tensor)) is None:
            staged.append(index)
        else:
            in_place[index] = memory
    read_shards(state, source, matches, rank, in_place, shared)

    upload(state, staged, budget, partial(_read_boxes, source, matches, rank, shared))
    for batch, _ in staging_batches(state, list(tied), budget):
        read_shards(state, source, matches, rank, batch, shared)
        for index, values in batch.items():
            if not np.array_equal(as_bytes(values), as_bytes(state.read(index))):
                raise MismatchError(
                    f"{state.shards[tied[index]].name!r} and {state.shards[index].name!r} are one tensor here, but "
                    f"differ in {source.path}. Untie them, or leave one out with `exclude`.",
                    tensor=state.shards[index].name,
                )


def _nbytes(shard: Shard) -> int:
    return count_bytes(shard.dtype, shard.box.shape)


def read_shards(
    state: LocalState,
    source: Source,
    matches: Mapping[str, Match],
    rank: int,
    outs: Mapping[int, Array],
    shared: Container[str],
) -> None:
    _read_boxes(source, matches, rank, shared, [(state.shards[i], state.shards[i].box, out) for i, out in outs.items()])


def _read_boxes(
    source: Source, matches: Mapping[str, Match], rank: int, shared: Container[str], wanted: Wanted
) -> None:
    requests: dict[bool, list[Request]] = {False: [], True: []}
    for shard, box, out in wanted:
        order = shard.flat_order.grid(shard.global_shape) if shard.flat_order else None
        for part, values in [(box, out)] if order is None else unflattened(order, box, out):
            requests[shard.name in shared] += _requests(shard, part, matches[shard.name], values, source, rank)
    for is_shared, own in requests.items():
        if own:
            source.fill(own, shared=is_shared)


def fill_duplicates(state: LocalState, matches: Mapping[str, Match]) -> None:
    for duplicate in state.duplicates:
        first = state.tensors[duplicate.index]
        is_separate = state.transfer.storage_id(first) != state.transfer.storage_id(duplicate.tensor)
        if is_separate and state.shards[duplicate.index].name in matches:
            state.transfer.copy_in([duplicate.tensor], [state.values_of(first)])


def _requests(shard: Shard, box: Box, match: Match, out: Array, source: Source, rank: int) -> list[Request]:
    request = Request(match.stored, box, out, None if match.whose is Whose.ANY else match.whose.rank_for(rank))
    if not match.repack:
        return [request]
    if (packing := shard.packing) is None:
        return list(source.as_stored(request))
    padding = packing.packed_length - box.offset[packing.dim]
    np.moveaxis(out, packing.dim, 0)[max(0, padding) :] = 0
    return [part for plain in to_plain(request, packing) for part in source.as_stored(plain)]
