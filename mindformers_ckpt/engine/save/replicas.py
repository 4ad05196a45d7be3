"""Checking, at every save, that the replicas which a mesh declares are really equal.

Only one replica is written, so the others' bytes never reach a checksum. Instead each rank hashes a small tensor
whole, and a sample of a large one that moves from save to save. The first replica counts its fingerprint negatively,
once for each of the others, so the sum over all ranks is zero unless some replica differs.
"""

import random
from collections.abc import Container, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import xxhash

from mindformers_ckpt.engine.collectives import sum_over_ranks
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.state import RANGE_ALIGNMENT, LocalState
from mindformers_ckpt.layout.dtypes import Array, count_bytes
from mindformers_ckpt.layout.merge import JobLayout
from mindformers_ckpt.layout.shard import Shard
from mindformers_ckpt.layout.sharding import Placement

LARGEST_COMPARED_WHOLE = 64 << 10
_WINDOWS, _WINDOW_BYTES = 4, 4 << 10
_BATCH_BYTES = 1 << 20
_PRIME = 2039  # its remainders add up within an int32, even over the largest number of ranks


class Replica(NamedTuple):
    position: int  # among the rank's shards
    name: str
    nbytes: int
    weight: int  # the weights of one piece's replicas add up to zero
    seed: int


class Fingerprints(NamedTuple):
    replicas: Sequence[Replica]
    digests: list[int]

    @property
    def total(self) -> int:
        """Summed over all ranks, modulo 2**64, it is zero if all replicas look alike."""
        return sum(r.weight * digest for r, digest in zip(self.replicas, self.digests, strict=True)) % (1 << 64)


def declared_replicas(shards: Sequence[Shard], rank: int) -> list[Replica]:
    @cache
    def weight_in(placement: Placement) -> int:
        ranks = placement.sharding.arrange([placement.ranks])[0]
        return 1 if np.argwhere(ranks == rank)[0, 1] else 1 - int(ranks.shape[1])

    return [
        Replica(index, shard.name, nbytes, weight, xxhash.xxh3_64_intdigest(repr((shard.name, shard.box)).encode()))
        for index, shard in enumerate(shards)
        if shard.placement
        and not shard.scratch
        and (weight := weight_in(shard.placement))
        and (nbytes := count_bytes(shard.dtype, shard.box.shape))
    ]


def fingerprints(state: LocalState, replicas: Sequence[Replica], known: Container[str], seed: str) -> Fingerprints:
    """`known` tensors are left out. All ranks pass the same `seed`, which places the samples."""
    replicas = [replica for replica in replicas if replica.name not in known]
    digests: list[int] = []
    if not replicas:
        return Fingerprints(replicas, digests)
    chance, memory = random.Random(seed), state.transfer.allocate(_BATCH_BYTES)
    shares = [(window + chance.random()) / _WINDOWS for window in range(_WINDOWS)]
    while len(digests) < len(replicas):
        tensors, starts, buffers, samples, used = [], [], [], [], 0
        for number in range(len(digests), len(replicas)):
            replica, first = replicas[number], used
            if used + LARGEST_COMPARED_WHOLE > len(memory):
                break
            for start, length in _ranges(replica.nbytes, shares):
                tensors.append(state.tensors[replica.position])
                starts.append(start)
                buffers.append(memory[used : (used := used + length)])
            samples.append((memory[first:used], replica.seed))
            used += -used % RANGE_ALIGNMENT
        state.transfer.copy_ranges_out(tensors, starts, buffers)
        digests += [xxhash.xxh3_64_intdigest(sample.data, own_seed) for sample, own_seed in samples]
    return Fingerprints(replicas, digests)


def unequal_tensors(group: Group, job: JobLayout, own: Fingerprints) -> frozenset[str]:
    """Collective. The same sum once more, tensor by tensor, to find those whose replicas differ."""
    numbers = {tensor.name: number for number, tensor in enumerate(job.tensors)}
    weights = np.array([replica.weight for replica in own.replicas], np.int64)
    limbs: Array = np.array(own.digests, np.uint64).view(np.uint16).reshape(-1, 4)
    table = np.zeros((len(numbers), 4), np.int32)
    table[[numbers[replica.name] for replica in own.replicas]] = limbs * weights[:, None] % _PRIME
    differs = (sum_over_ranks(group, table) % _PRIME).any(axis=1)
    return frozenset(job.tensors[number].name for number in differs.nonzero()[0])


def _ranges(nbytes: int, shares: Sequence[float]) -> list[tuple[int, int]]:
    if nbytes <= LARGEST_COMPARED_WHOLE:
        return [(0, nbytes)]
    # Windows lie on a grid, so that the first and the last bytes are sampled as often as any.
    starts = (int(share * nbytes) // _WINDOW_BYTES * _WINDOW_BYTES for share in shares)
    return [(start, min(_WINDOW_BYTES, nbytes - start)) for start in starts]
