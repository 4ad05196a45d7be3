"""Finding the copies that differ from the one that was written, from checksums alone.

Each keeper reports one 64-bit number for its piece. The numbers of a copy add up to the same
total as the writers' if, and only if, the copy is equal (but for hash collisions).
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import xxhash

from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import ITEMSIZE, Array
from mindformers_ckpt.layout.ownership import Assignment, Holders
from mindformers_ckpt.layout.reads import unflattened
from mindformers_ckpt.layout.writes import WriteItem

_SLAB_ELEMENTS = 1 << 20


def summand(item: WriteItem, data: Array, block_sums: bytes) -> int:
    """A keeper's number, from its piece's bytes and their block checksums."""
    if len(item.tensor.layouts) == 1:
        return xxhash.xxh3_64_intdigest(block_sums, seed=item.piece)
    return _cut_independent_sum(item, data)


def differing_copies(assignment: Assignment, summands_by_rank: Sequence[bytes]) -> dict[int, list[str]]:
    """For each rank, the tensors whose piece it has to store on the side."""
    holders = Holders(assignment.job, assignment.write_all)
    summands = np.frombuffer(b"".join(summands_by_rank), "<u8")
    differing: dict[int, list[str]] = defaultdict(list)
    if not summands.size:
        return differing
    cursor = np.cumsum([0] + [len(own) // 8 for own in summands_by_rank[:-1]])
    for tensor, rule in zip(assignment.job.tensors, assignment.writers, strict=True):
        if not holders.has_copies(tensor):
            continue
        written = summands[cursor[holders.writers(tensor, rule)]].sum()
        for layout in tensor.layouts:
            keepers = holders.keepers(tensor, rule, layout)
            for rank in keepers[summands[cursor[keepers]].sum(axis=1) != written].ravel().tolist():
                differing[rank].append(tensor.name)
            cursor[keepers] += 1
    return differing


def _cut_independent_sum(item: WriteItem, data: Array) -> int:
    """For copies cut in different ways: the sum of a hash of each element with its global position."""
    if not item.nbytes:
        return 0
    elements = data.view(f"<u{ITEMSIZE[item.tensor.dtype]}").reshape(item.box.shape)
    parts = [(item.box, elements)] if item.flattens is None else unflattened(item.flattens, item.box, elements)
    total = 0
    for box, values in parts:
        for slab in box.slabs(_SLAB_ELEMENTS):
            places = _scramble(_positions(slab, item.tensor.shape))
            total += int(_scramble(places ^ values[slab.relative_to(box).slices].ravel()).sum())
    return total % (1 << 64)


def _positions(box: Box, shape: Sequence[int]) -> Array:
    positions = np.zeros(1, np.uint64)
    for start, length, whole in zip(*box, shape, strict=True):
        positions = np.add.outer(
            positions * np.uint64(whole), np.arange(start, start + length, dtype=np.uint64)
        ).ravel()
    return positions


def _scramble(words: Array) -> Array:
    """SplitMix64's finaliser, in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return words
