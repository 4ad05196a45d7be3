"""Giving each distinct shard to one writer, so that all ranks write about as many bytes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache, reduce

import numpy as np

from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.dtypes import ITEMSIZE, Array
from mindformers_ckpt.layout.merge import JobLayout
from mindformers_ckpt.layout.ownership import Assignment, Holders, WriterRule
from mindformers_ckpt.layout.sharding import Sharding
from mindformers_ckpt.layout.writes import SMALL_PIECE_BYTES

# Above this, all pieces of a tensor share one rule, which keeps the manifest at tensors + ranks.
MAX_PIECES_WITH_OWN_RULE = 16
_BUNDLES_PER_SHARE = 50  # so a bundle of small tensors puts a rank at most 2% above an even share


def assign_writers(job: JobLayout, *, write_all: bool = False) -> Assignment:
    """Greedy: bytes that have no choice count first, then the rest, largest first, go to the least loaded."""
    holders = Holders(job, write_all)
    load = np.zeros(job.world_size, np.int64)
    rules: list[WriterRule] = [0] * len(job.tensors)
    alike: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for index, tensor in enumerate(job.tensors):
        alike[tensor.layouts[0], tensor.replicas_may_differ].append(index)

    open_choices = []
    for (layout, scratch), indexes in alike.items():
        candidates = holders.candidates(job.tensors[indexes[0]])
        sharding = job.layouts[layout].sharding
        kinds = [(job.tensors[index].shape, job.tensors[index].dtype) for index in indexes]
        sizes = {kind: _piece_elements(sharding, kind[0]) * ITEMSIZE[kind[1]] for kind in set(kinds)}
        if scratch or candidates.shape[1] == 1:
            # Scratch comes from the lowest rank, because that is the copy other layouts get.
            column = int(candidates.min(axis=0).argmin())
            load[candidates[:, column]] += sum(sizes[kind] * count for kind, count in Counter(kinds).items())
            for index in indexes:
                rules[index] = column
        else:
            open_choices.append(({index: sizes[kind] for index, kind in zip(indexes, kinds, strict=True)}, candidates))

    total = int(load.sum()) + sum(int(size.sum()) for own, _ in open_choices for size in own.values())
    bundles = [
        (*bundle, candidates)
        for own, candidates in open_choices
        for bundle in _bundles(own, total // job.world_size // _BUNDLES_PER_SHARE)
    ]
    bundles.sort(key=lambda bundle: (bundle[2].shape[1], -int(bundle[1][0]), bundle[0][0]))
    for indexes, piece_bytes, candidates in bundles:
        rule = _least_loaded(load[candidates], piece_bytes)
        load[candidates[np.arange(len(candidates)), rule]] += piece_bytes
        for index in indexes:
            rules[index] = rule
    return Assignment(job, tuple(rules), write_all)


def _bundles(sizes: dict[int, Array], most_bytes: int) -> Iterator[tuple[list[int], Array]]:
    """Tensors that go to one writer, with their pieces' bytes. Small ones go together, so a resume opens few files."""
    small: list[int] = []
    used = 0
    for index, piece_bytes in sizes.items():
        if (nbytes := int(piece_bytes[0])) > SMALL_PIECE_BYTES:
            yield [index], piece_bytes
            continue
        if small and used + nbytes > most_bytes:
            yield small, np.sum([sizes[member] for member in small], axis=0)
            small, used = [], 0
        small.append(index)
        used += nbytes
    if small:
        yield small, np.sum([sizes[member] for member in small], axis=0)


def _least_loaded(loads: Array, piece_bytes: Array) -> WriterRule:
    if len(loads) > MAX_PIECES_WITH_OWN_RULE:
        return int((loads + piece_bytes[:, None]).max(axis=0).argmin())
    columns: list[int] = loads.argmin(axis=1).tolist()
    return columns[0] if len(set(columns)) == 1 else tuple(columns)


@lru_cache(maxsize=256)
def _piece_elements(sharding: Sharding, shape: Shape) -> Array:
    lengths = [np.diff(cuts) for cuts in sharding.grid(shape).edges]
    return np.ravel(reduce(np.multiply.outer, lengths, np.ones((), np.int64)))
