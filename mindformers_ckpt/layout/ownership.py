"""Reading a writer rule: which rank's file holds a piece. Part of the format, unlike the planner.

Replicas that a mesh declares are written once. *Copies* are compared in full: a tensor has one copy per
mesh, or one per replica when its replicas may differ or when all replicas are written.
"""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.merge import GlobalTensor, JobLayout

# A column of `Holders.candidates`: one for all pieces, or one for each.
WriterRule = int | tuple[int, ...]


class Assignment(Struct, frozen=True):
    job: JobLayout
    writers: tuple[WriterRule, ...]  # one per tensor
    write_all: bool = False
    parts: tuple[int, ...] = ()  # for each tensor, which of its writers' files holds it; empty if always the first

    def part(self, number: int) -> int:
        return self.parts[number] if self.parts else 0


class Seat(NamedTuple):
    layout: int
    copy: int
    piece: int


class Holders:
    """The ranks that hold each piece, worked out once per layout."""

    def __init__(self, job: JobLayout, write_all: bool = False) -> None:
        self._job = job
        self._write_all = write_all
        self._arranged: dict[tuple[int, bool], Array] = {}

    def ranks(self, tensor: GlobalTensor, layout: int) -> Array:
        """Indexed [copy, piece, replica]."""
        key = layout, tensor.replicas_may_differ or self._write_all
        if key not in self._arranged:
            found = self._job.layouts[layout]
            ranks = found.sharding.arrange(found.meshes)
            self._arranged[key] = ranks.transpose(0, 2, 1).reshape(-1, ranks.shape[1], 1) if key[1] else ranks
        return self._arranged[key]

    def candidates(self, tensor: GlobalTensor) -> Array:
        """The possible writers, indexed [piece, copy x replica]."""
        ranks = self.ranks(tensor, tensor.layouts[0])
        return ranks.transpose(1, 0, 2).reshape(ranks.shape[1], -1)

    def writers(self, tensor: GlobalTensor, rule: WriterRule) -> Array:
        """The rank that writes each piece."""
        ranks = self.ranks(tensor, tensor.layouts[0])
        copy, replica = np.divmod(rule, ranks.shape[2])
        return np.asarray(ranks[copy, np.arange(ranks.shape[1]), replica])

    def has_copies(self, tensor: GlobalTensor) -> bool:
        return len(tensor.layouts) > 1 or len(self.ranks(tensor, tensor.layouts[0])) > 1

    def keepers(self, tensor: GlobalTensor, rule: WriterRule, layout: int) -> Array:
        """The rank that checks each piece of each copy, and stores it if it differs: [copy, piece].

        Writers are the keepers of their own copies.
        """
        ranks = self.ranks(tensor, layout)
        replica = np.remainder(rule, ranks.shape[2]) if layout == tensor.layouts[0] else 0
        return np.asarray(ranks[:, np.arange(ranks.shape[1]), replica])

    def seat(self, tensor: GlobalTensor, rank: int) -> Seat | None:
        for layout in tensor.layouts:
            for copy, piece, _ in np.argwhere(self.ranks(tensor, layout) == rank):
                return Seat(layout, int(copy), int(piece))
        return None
