"""Compares the copies that stock MindFormers stores of one tensor, such as the embedding of a model with MTP.

Its files have no checksums. So a sample of each copy is compared before a load, and the rest as it is read.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mindformers_ckpt.errors import DamagedCheckpointError
from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.dtypes import DTYPES, as_bytes
from mindformers_ckpt.layout.reads import Request

_SAMPLE_ELEMENTS = 1 << 10
_BATCH_BYTES = 32 << 20


class Copy(NamedTuple):
    """One stored copy of a tensor."""

    ranks: frozenset[int]
    files: list[str]  # of each piece


def find_copies(writers: Sequence[Mapping[int, str]], mesh_size: int | None) -> list[Copy]:
    """Group the files that hold each piece into whole copies, the lowest rank's first.

    Args:
        writers: For each piece, the file of each rank that wrote it.
        mesh_size: The ranks in the tensor's mesh, which a pipeline repeats for each stage. None if it has no mesh.
    """
    by_stage: dict[int, dict[int, str]] = defaultdict(dict)
    ranks: dict[int, set[int]] = defaultdict(set)
    for piece, files in enumerate(writers):
        for rank in sorted(files):
            stage = rank // (mesh_size or 1)
            by_stage[stage].setdefault(piece, files[rank])
            ranks[stage].add(rank)
    return [
        Copy(frozenset(ranks[stage]), list(files.values()))
        for stage, files in sorted(by_stage.items())
        if len(files) == len(writers)
    ]


class CopyComparison:
    """Finds the tensors whose copies are not equal. `ranks` has one rank of each copy that is compared."""

    def __init__(
        self,
        tensors: Mapping[str, TensorInfo],
        ranks: Mapping[str, Collection[int]],
        fill: Callable[[list[Request]], None],
    ) -> None:
        self._tensors, self._ranks, self._fill = tensors, ranks, fill

    def differing_samples(self, names: Iterable[str]) -> set[str]:
        """Compare the first elements of each tensor."""
        wholes = [(name, Box.whole(self._tensors[name].shape)) for name in names]
        with suppress(DamagedCheckpointError):  # a load that needs the file reports it
            return self.differing_boxes((name, next(box.slabs(_SAMPLE_ELEMENTS))) for name, box in wholes if box.size)
        return set()

    def differing_boxes(self, boxes: Iterable[tuple[str, Box]]) -> set[str]:
        """Compare these boxes in full, a batch at a time."""
        differing: set[str] = set()
        batch: list[list[Request]] = []
        nbytes = 0
        for name, box in boxes:
            dtype = np.dtype(DTYPES[self._tensors[name].dtype].numpy)
            for slab in box.slabs(_BATCH_BYTES // dtype.itemsize):
                batch.append([Request(name, slab, np.empty(slab.shape, dtype), rank) for rank in self._ranks[name]])
                nbytes += sum(request.out.nbytes for request in batch[-1])
                if nbytes >= _BATCH_BYTES:
                    differing |= self._compare(batch)
                    batch, nbytes = [], 0
        return differing | self._compare(batch)

    def _compare(self, batch: list[list[Request]]) -> set[str]:
        self._fill([request for requests in batch for request in requests])
        return {
            first.name
            for first, *others in batch
            if not all(np.array_equal(as_bytes(first.out), as_bytes(other.out)) for other in others)
        }
