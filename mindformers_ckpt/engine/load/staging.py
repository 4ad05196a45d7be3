"""Passing a load's bytes through host memory to tensors on a device, within a fixed budget.

Half of the budget is used here. The rest is left to the readers' own buffers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np

from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import ITEMSIZE, Array, as_bytes, count_bytes
from mindformers_ckpt.layout.shard import Shard
from mindformers_ckpt.store.buffers import ALIGNMENT, align_up, aligned_buffer, arrays_in, in_batches, room_for
from mindformers_ckpt.threads import run_ahead, thread_count

_SLOTS = 4  # one goes up to the device while the others are read into
_SMALLEST_SLOT = 8 << 20  # if the budget allows, since a checksum's block is read whole for any part of it

Wanted = Sequence[tuple[Shard, Box, Array]]  # boxes of shards, each with the array that it is to be read into


class _Slab(NamedTuple):
    """Consecutive elements of a shard."""

    position: int  # among the rank's shards
    box: Box
    start: int  # in the shard's bytes


def upload(state: LocalState, indexes: Sequence[int], budget: int, read: Callable[[Wanted], None]) -> None:
    """Read, verify and upload as one pipeline. Only the calling thread touches the tensors."""
    slot_bytes = max(budget // 2 // _SLOTS, min(budget // 2, _SMALLEST_SLOT), ALIGNMENT) // ALIGNMENT * ALIGNMENT
    slabs: list[tuple[_Slab, int]] = []
    indivisible = []
    for index in indexes:
        shard = state.shards[index]
        if (nbytes := room_for(shard.dtype, shard.box.shape)) <= slot_bytes:
            slabs.append((_Slab(index, shard.box, 0), nbytes))
        elif state.transfer.takes_ranges(state.tensors[index]):
            slabs += [(slab, room_for(shard.dtype, slab.box.shape)) for slab in _slabs(index, shard, slot_bytes)]
        else:
            indivisible.append(index)
    if batches := list(in_batches(slabs, slot_bytes)):
        size = min(slot_bytes, align_up(sum(nbytes for _, nbytes in slabs)))
        _pipe(state, batches, size, min(len(batches), max(1, budget // 2 // slot_bytes)), read)
    for batch, _ in staging_batches(state, indivisible, budget):
        read([(state.shards[index], state.shards[index].box, out) for index, out in batch.items()])
        state.transfer.copy_in([state.tensors[index] for index in batch], list(batch.values()))


def staging_batches(state: LocalState, indexes: Sequence[int], budget: int) -> Iterator[tuple[dict[int, Array], Array]]:
    """Host arrays for whole shards, a batch at a time, with the bytes that each batch spans."""
    if not indexes:
        return
    shards = {index: state.shards[index] for index in indexes}
    sizes = {index: room_for(shard.dtype, shard.box.shape) for index, shard in shards.items()}
    nbytes = min(sum(sizes.values()), max(budget // 2, *sizes.values()))
    # Pinned memory is scarce, so a shard above our half waits in plain memory and is uploaded in parts.
    memory = state.transfer.allocate(nbytes) if nbytes <= budget // 2 else aligned_buffer(nbytes)
    for batch in in_batches(sizes.items(), nbytes):
        arrays = arrays_in(memory, ((shards[index].dtype, shards[index].box.shape) for index in batch))
        yield dict(zip(batch, arrays, strict=True)), memory[: sum(sizes[index] for index in batch)]


def _slabs(index: int, shard: Shard, most_bytes: int) -> Iterator[_Slab]:
    """A shard is halved until it fits, which puts the cuts on the edges of its checksums' blocks where it can."""
    halvings = ((count_bytes(shard.dtype, shard.box.shape) - 1) // most_bytes).bit_length()
    start = 0
    for box in shard.box.slabs(-(-shard.box.size >> halvings)):
        yield _Slab(index, box, start)
        start += box.size * ITEMSIZE[shard.dtype]


def _pipe(state: LocalState, batches: list[list[_Slab]], size: int, count: int, read: Callable[[Wanted], None]) -> None:
    def read_into(slot: Array, batch: list[_Slab]) -> list[tuple[_Slab, Array]]:
        shards = [state.shards[slab.position] for slab in batch]
        outs = arrays_in(slot, ((shard.dtype, slab.box.shape) for shard, slab in zip(shards, batch, strict=True)))
        read(list(zip(shards, (slab.box for slab in batch), outs, strict=True)))
        return list(zip(batch, outs, strict=True))

    slots = np.split(state.transfer.allocate(count * size), count)
    reads = (partial(read_into, slot, batch) for slot, batch in zip(cycle(slots), batches))
    with closing(run_ahead(reads, threads=thread_count(), ahead=count - 1)) as filled:
        for batch in filled:
            whole = {slab: out for slab, out in batch if slab.box is state.shards[slab.position].box}
            state.transfer.copy_in([state.tensors[slab.position] for slab in whole], list(whole.values()))
            if parts := [(state.tensors[s.position], s.start, as_bytes(out)) for s, out in batch if s not in whole]:
                state.transfer.copy_ranges_in(*zip(*parts, strict=True))
