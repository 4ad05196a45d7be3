"""Mesh to box: hyper-parallel's vectors, and properties of boxes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindformers_ckpt import Checkpointer, LayoutError, load_checkpoint, mark_sharded
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.runtimes.state_builder import StateBuilder
from tests.support.oracle import unique
from tests.support.ranks import run_ranks
from tests.support.tensors import dtensor, parameter, placement, sharded

FOUR = (0, 1, 2, 3)


def rows(*starts):
    return [(start, 0) for start in starts]


def box_of(rank, local_shape, shape, mesh, tensor_map, ranks, placements=None):
    param = dtensor("w", np.zeros(local_shape, np.float32), shape, mesh, tensor_map, ranks, placements)
    return StateBuilder(rank).state({"w": param}).shards[0].box


@pytest.mark.parametrize(
    ("mesh", "tensor_map", "ranks", "local_shape", "offsets"),
    [
        ((2, 2), (1, 0), FOUR, (4, 3), [(0, 0), (0, 3), (4, 0), (4, 3)]),
        ((2, 2), (0, 1), FOUR, (4, 3), [(0, 0), (4, 0), (0, 3), (4, 3)]),
        ((2, 2), (0, -1), FOUR, (4, 6), rows(0, 4, 0, 4)),
        ((2, 2), (1, -1), FOUR, (4, 6), rows(0, 0, 4, 4)),
        ((2, 2), (-1, 0), FOUR, (8, 3), [(0, 0), (0, 3), (0, 0), (0, 3)]),
        ((2, 2), (-1, -1), FOUR, (8, 6), rows(0, 0, 0, 0)),
        ((2, 2), (1, 0), (0, 2, 1, 3), (4, 3), [(0, 0), (4, 0), (0, 3), (4, 3)]),
        ((2, 2), ((1, 0), -1), FOUR, (2, 6), rows(0, 2, 4, 6)),
        ((2, 2), ((0, 1), -1), FOUR, (2, 6), rows(0, 4, 2, 6)),
        ((2, 2), ((0, -1, 1), -1), FOUR, (2, 6), rows(0, 4, 2, 6)),
        ((2, 2, 2), ((0, 1), -1), tuple(range(8, 16)), (2, 6), rows(0, 4, 2, 6, 0, 4, 2, 6)),
    ],
)
@pytest.mark.mindspore
def test_hyper_parallel_vectors(mesh, tensor_map, ranks, local_shape, offsets):
    boxes = [box_of(rank, local_shape, (8, 6), mesh, tensor_map, ranks) for rank in sorted(ranks)]
    assert boxes == [(offset, local_shape) for offset in offsets]


@pytest.mark.parametrize(
    ("length", "mesh", "entry", "ranges"),
    [
        (6, (4,), 0, [(0, 2), (2, 2), (4, 1), (5, 1)]),
        (10, (4,), 0, [(0, 3), (3, 3), (6, 2), (8, 2)]),
        (10, (2, 2), (0, 1), [(0, 3), (5, 3), (3, 2), (8, 2)]),
    ],
)
@pytest.mark.mindspore
def test_uneven_dims_follow_the_balanced_rule(length, mesh, entry, ranges):
    for rank, (start, size) in enumerate(ranges):
        assert box_of(rank, (size,), (length,), mesh, (entry,), FOUR) == ((start,), (size,))


@pytest.mark.parametrize(("length", "sizes"), [(6, [2, 2, 2, 0]), (10, [3, 3, 3, 1]), (1, [1, 0, 0, 0])])
def test_chunks_load_as_balanced_shards_and_stop_mindformers(root, length, sizes):
    whole = unique("w", (length, 3))

    def save(group):
        local = parameter(np.split(whole, np.cumsum(sizes))[group.rank], "w")
        with Checkpointer(root, group=group) as ckpt:
            return ckpt.save(1, {"w": mark_sharded(local, whole.shape, (4,), (0, -1), uneven="chunk")}).wait()

    def load(group):
        local = sharded("w", np.zeros_like(whole), (4,), (0, -1), FOUR, group.rank)
        assert not load_checkpoint(root, {"w": local}, group=group).same_layout
        return local.asnumpy().copy()

    assert "uneven shards" in (run_ranks(4, save)[0] / "metadata.json").read_text()
    np.testing.assert_array_equal(np.concatenate(run_ranks(4, load)), whole)


@pytest.mark.mindspore
def test_the_ceiling_rule_is_refused():
    with pytest.raises(LayoutError, match=r"shape \(2,\), but its layout gives that rank \(1,\)"):
        box_of(2, (2,), (6,), (4,), (0,), FOUR)


@pytest.mark.parametrize("kind", ["partial", "ragged"])
@pytest.mark.mindspore
def test_placements_that_are_no_box_are_refused(kind):
    with pytest.raises(LayoutError, match=kind):
        box_of(0, (8, 6), (8, 6), (2, 2), (-1, -1), FOUR, [placement(kind), placement("replicate")])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 5), st.integers(0, 3)), max_size=4), st.integers(1, 200))
def test_slabs_cover_a_box_in_order_and_within_their_span(dims, max_span):
    within = tuple(sum(dim) for dim in dims)
    box = Box(tuple(dim[0] for dim in dims), tuple(dim[1] for dim in dims))
    positions = np.arange(int(np.prod(within))).reshape(within)
    parts = [positions[slab.slices].ravel() for slab in box.slabs(max_span, within)]
    assert np.concatenate(parts).tolist() == positions[box.slices].ravel().tolist()
    assert all(part[-1] - part[0] < max_span for part in parts)
