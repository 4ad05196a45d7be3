"""Getting stored bytes into a rank's tensors, within a fixed amount of extra memory."""

from collections.abc import Container, Hashable, Mapping
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from mindformers_ckpt.engine.load.copies import Whose
from mindformers_ckpt.engine.load.matching import Match
from mindformers_ckpt.engine.load.staging import Wanted, staging_batches, upload
from mindformers_ckpt.engine.state import LocalState, Transfer
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import Source
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import Array, as_bytes, count_bytes
from mindformers_ckpt.layout.reads import Request, SmallReads, to_plain, unflattened
from mindformers_ckpt.layout.shard import Shard

_name_of = attrgetter("name")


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
    for index in _fill_small(state, source, matches, shared):
        shard, tensor = state.shards[index], state.tensors[index]
        if (owner := owners.setdefault((transfer.storage_id(tensor), _nbytes(shard)), index)) != index:
            tied[index] = owner
        elif (memory := transfer.alias(tensor)) is None:
            staged.append(index)
        else:
            in_place[index] = memory
    _read_boxes(source, matches, rank, shared, _whole(state, in_place))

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


def _fill_small(state: LocalState, source: Source, matches: Mapping[str, Match], shared: Container[str]) -> list[int]:
    """Read small tensors in host memory all at once, where the source can. Return the positions of those left."""
    wanted = [index for index, shard in enumerate(state.shards) if shard.name in matches]
    shards = list(map(state.shards.__getitem__, wanted))
    tensors = list(map(state.tensors.__getitem__, wanted))
    addresses = state.transfer.addresses_of(tensors)
    is_plain = [
        match.stored == shard.name and match.whose is Whose.ANY and not (match.repack or shard.flat_order)
        for shard, match in zip(shards, map(matches.__getitem__, map(_name_of, shards)), strict=True)
    ]
    is_chosen = np.array(is_plain, bool) & _are_untied(state.transfer, tensors, addresses)
    chosen = list(compress(shards, is_chosen.tolist()))
    is_shared = np.fromiter(map(shared.__contains__, map(_name_of, chosen)), bool, len(chosen))
    source.fill_small(reads := SmallReads(chosen, addresses[is_chosen], is_shared, np.zeros(len(chosen), bool)))
    is_chosen[is_chosen] = reads.is_filled
    return list(compress(wanted, (~is_chosen).tolist()))


def _are_untied(transfer: Transfer, tensors: list[Any], addresses: Array) -> Array:
    """Which tensors have an address at which no other begins. Tied ones are compared, after they are read."""
    _, places, counts = np.unique(addresses, return_inverse=True, return_counts=True)
    strided = map(transfer.storage_id, compress(tensors, (addresses == 0).tolist()))
    taken = [0, *(one for one in strided if isinstance(one, int))]
    are_untied: Array = (counts[places] == 1) & ~np.isin(addresses, taken)
    return are_untied


def _whole(state: LocalState, outs: Mapping[int, Array]) -> Wanted:
    return [(state.shards[index], state.shards[index].box, out) for index, out in outs.items()]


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
    _read_boxes(source, matches, rank, shared, _whole(state, outs))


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
