"""Reports, before training, the tensors that several ranks hold with different values."""

import logging

import numpy as np

from mindformers_ckpt.engine.collectives import share, together
from mindformers_ckpt.engine.group import Group
from mindformers_ckpt.engine.save.plan import RankPlan
from mindformers_ckpt.engine.save.replicas import declared_replicas, fingerprints, unequal_tensors
from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import some_of
from mindformers_ckpt.formats.tensor_file.checksums import tensor_sums
from mindformers_ckpt.layout.copies import differing_copies, summand
from mindformers_ckpt.layout.dtypes import as_bytes

logger = logging.getLogger("mindformers_ckpt")


def warn_of_differing_copies(group: Group, plan: RankPlan, state: LocalState) -> list[str]:
    """Collective. Compare copies and replicas as a save would, warn on rank 0, and return the names that differ."""
    if group.size == 1:
        return []
    differing = sorted(_differing_copies(group, plan, state) | _differing_replicas(group, plan, state))
    if differing and group.rank == 0:
        logger.warning(
            "Before training, ranks hold different values of %s. Each will get its own back on the same layout, but "
            'another layout or an export will need differing_copies="first". If they should be equal, broadcast them '
            "now. If they are shards, declare them with mark_sharded; if they are different layers, see "
            "renumber_layers.",
            some_of(differing),
        )
    return differing


def _differing_copies(group: Group, plan: RankPlan, state: LocalState) -> set[str]:
    def own_summands() -> list[bytes]:
        summands = np.zeros(len(plan.writes.compared), "<u8")
        for number, item in enumerate(plan.writes.compared):
            if not item.tensor.scratch:
                data = as_bytes(state.values_of(state.tensors[plan.indexes[item.tensor.name]]))
                summands[number] = summand(item, data, tensor_sums(data))
        return [summands.tobytes()]

    shared = share(group, own_summands)
    by_rank = differing_copies(plan.assignment, [shared.blobs[own] for (own,) in shared.by_rank])
    return {name for names in by_rank.values() for name in names}


def _differing_replicas(group: Group, plan: RankPlan, state: LocalState) -> frozenset[str]:
    own = together(group, lambda: fingerprints(state, declared_replicas(state.shards, group.rank), (), "prepare"))
    return unequal_tensors(group, plan.assignment.job, own)
