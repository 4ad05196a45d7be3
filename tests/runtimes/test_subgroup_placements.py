"""A placement on the job's ranks means the same on a subgroup's, or is refused."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindformers_ckpt import LayoutError
from mindformers_ckpt.engine.group import within_group
from mindformers_ckpt.layout.sharding import place


@st.composite
def meshes_and_parts(draw):
    """A placement of a matrix, and the ranks of a part of its mesh that has some of the indexes of each axis."""
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    ranks = draw(st.permutations(range(1, 1 + math.prod(shape))))
    tensor_map = draw(st.permutations([-1, -1, *range(len(shape))]))[:2]
    kept = [sorted(draw(st.sets(st.integers(0, length - 1), min_size=1))) for length in shape]
    return place(shape, tensor_map, ranks), tuple(sorted(np.reshape(ranks, shape)[np.ix_(*kept)].ravel().tolist()))


@given(meshes_and_parts())
def test_each_rank_keeps_its_piece_if_the_group_has_all_the_pieces(case):
    placement, job_ranks = case
    pieces = [placement.piece_of(rank) for rank in job_ranks]
    if len(set(pieces)) < placement.sharding.piece_count:
        with pytest.raises(LayoutError, match="the group has ranks"):
            within_group(placement, job_ranks)
        return
    renumbered = within_group(placement, job_ranks)
    assert sorted(renumbered.ranks) == list(range(len(job_ranks)))
    assert [renumbered.piece_of(rank) for rank in range(len(job_ranks))] == pieces
    assert renumbered.sharding.grid((7, 5)) == placement.sharding.grid((7, 5))


@given(st.sets(st.integers(0, 9), min_size=2).map(sorted).map(tuple))
def test_the_default_ranks_are_the_groups_first(job_ranks):
    assert within_group(place((2,), (0,)), job_ranks).ranks == (0, 1)
