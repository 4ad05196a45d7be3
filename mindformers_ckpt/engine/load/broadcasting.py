"""Balanced loading: of the ranks that want the same bytes, one reads and the others receive."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from mindformers_ckpt.engine.collectives import together
from mindformers_ckpt.engine.group import Group, Subgroups
from mindformers_ckpt.engine.load.matching import Match
from mindformers_ckpt.engine.load.staging import staging_batches
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.dtypes import as_bytes, count_bytes
from mindformers_ckpt.layout.merge import JobLayout


class BalancedLoad:
    """This rank's part in one: it reads the tensors in `to_read`, and then all ranks call `pass_on`."""

    def __init__(self, job: JobLayout, state: LocalState, matches: Mapping[str, Match], group: Group) -> None:
        self._state = state
        self._group = group
        # Layouts are visited in one order everywhere, and a rank is in one set of peers per layout.
        self._transfers: dict[tuple[int, Shape, int], list[int]] = defaultdict(list)
        peers_by_layout = {number: self._peers(job, number) for number in range(len(job.layouts))}
        loads: dict[int, Counter[int]] = defaultdict(Counter)
        for tensor in job.tensors:
            index, match = state.indexes.get(tensor.name), matches.get(tensor.name)
            if index is None or match is None or match.own_copy or len(tensor.layouts) > 1:
                continue
            layout, shard = tensor.layouts[0], state.shards[index]
            peers, nbytes = peers_by_layout[layout], count_bytes(shard.dtype, shard.box.shape)
            if len(peers) > 1 and nbytes:
                reader = min(peers, key=loads[layout].__getitem__)
                loads[layout][reader] += nbytes
                self._transfers[layout, peers, reader].append(index)
        received = {i for (*_, reader), indexes in self._transfers.items() if reader != group.rank for i in indexes}
        skipped = {state.shards[index].name for index in received}
        self.to_read = {name: match for name, match in matches.items() if name not in skipped}

    def pass_on(self, budget: int) -> None:
        """Collective. Every rank calls it, even one that neither sends nor receives."""
        group = self._group
        if not isinstance(group, Subgroups):
            self._broadcast(budget)
            return

        def open_subgroups() -> None:
            for peers in dict.fromkeys(peers for _, peers, _ in sorted(self._transfers)):
                group.open_subgroup(peers)

        try:
            together(group, open_subgroups)  # a rank that failed alone would leave its peers in a broadcast
            self._broadcast(budget)
        finally:
            group.close_subgroups()

    def _broadcast(self, budget: int) -> None:
        state = self._state
        for (_, peers, reader), indexes in sorted(self._transfers.items()):
            for batch, memory in staging_batches(state, indexes, budget):
                tensors = [state.tensors[index] for index in batch]
                if reader == self._group.rank:
                    state.transfer.copy_out(tensors, [as_bytes(array) for array in batch.values()])
                self._group.broadcast(memory.view(np.int32), reader, peers)
                if reader != self._group.rank:
                    state.transfer.copy_in(tensors, list(batch.values()))

    def _peers(self, job: JobLayout, number: int) -> Shape:
        layout = job.layouts[number]
        ranks = layout.sharding.arrange(layout.meshes)
        pieces = np.nonzero(ranks == self._group.rank)[1]
        return tuple(sorted(ranks[:, pieces[0]].ravel().tolist())) if len(pieces) else ()
