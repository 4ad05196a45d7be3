"""Shards that are ranges of a flattened tensor."""

from itertools import pairwise
from math import prod
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindformers_ckpt import (
    Box,
    Checkpointer,
    InvalidArgumentError,
    LayoutError,
    mark_fused,
    mark_sharded,
    open_checkpoint,
)
from mindformers_ckpt.layout.box import boxes_of_range
from mindformers_ckpt.layout.sharding import Sharding
from mindformers_ckpt.offline.verification import verify
from tests.support.ranks import run_ranks

SHAPES = st.lists(st.integers(1, 5), max_size=3).map(tuple)


def flat(values, start, stop, shape=None, **mesh):
    piece = ms.Tensor(np.ravel(values)[start:stop].copy())
    return mark_sharded(piece, values.shape if shape is None else shape, flat_range=(start, stop), **mesh)


@given(SHAPES, st.data())
def test_a_range_is_few_consecutive_boxes(shape, data):
    start, stop = sorted(data.draw(st.integers(0, prod(shape))) for _ in range(2))
    boxes, values = list(boxes_of_range(shape, start, stop)), np.arange(prod(shape)).reshape(shape)
    assert [one for box in boxes for one in values[box.slices].ravel()] == list(range(start, stop))
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


@st.composite
def layouts(draw, shape):
    """For each rank, a function that gives its marked part of some values. There may be several copies."""
    parts = []
    for _ in range(draw(st.integers(1, 2))):
        dim = draw(st.sampled_from([None, *range(len(shape))]))
        ways = 1 if dim is None else 2
        grid = Sharding((ways,), () if dim is None else (*[()] * dim, (0,))).grid(shape)
        cuts = [sorted(draw(st.lists(st.integers(0, grid.box(n).size), max_size=2))) for n in range(ways)]
        is_flat = draw(st.booleans())
        ranges = [list(pairwise([0, *cuts[n], grid.box(n).size])) if is_flat else [None] for n in range(ways)]
        firsts = [len(parts) + sum(map(len, ranges[:n])) for n in range(ways)]
        tensor_map = [0 if other == dim else -1 for other in range(len(shape))]
        for piece in range(ways):
            for own in ranges[piece]:
                ranks = [len(parts) if other == piece else firsts[other] for other in range(ways)]
                parts.append((grid.box(piece), own, ((ways,), tensor_map, ranks)))
    return parts


def part_of(values, box, own, mesh):
    local = values[box.slices] if own is None else values[box.slices].ravel()[slice(*own)]
    return mark_sharded(ms.Tensor(local.copy()), values.shape, *mesh, flat_range=own)


@settings(max_examples=30, derandomize=True)
@given(SHAPES, st.data())
def test_any_ranges_and_boxes_load_into_any_others(tmp_path_factory, shape, data):
    root, values = tmp_path_factory.mktemp("root"), np.arange(1, prod(shape) + 1, dtype="f4").reshape(shape)
    before, after, balanced = data.draw(layouts(shape)), data.draw(layouts(shape)), data.draw(st.booleans())

    def save(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, {"w": part_of(values, *before[group.rank])})

    def resume(group):
        own, right = (part_of(one, *after[group.rank]) for one in (np.zeros_like(values), values))
        with Checkpointer(root, group=group) as ckpt:
            ckpt.resume({"w": own}, balanced=balanced)
        np.testing.assert_array_equal(own.asnumpy(), right.asnumpy())

    run_ranks(len(before), save)
    run_ranks(len(after), resume)
    stored = open_checkpoint(root)
    corner = Box(tuple(length // 2 for length in shape), tuple(length - length // 2 for length in shape))
    np.testing.assert_array_equal(stored.read("w", corner), values[corner.slices])
    assert not stored.differing and verify(root).ok


def test_flat_state_of_a_fused_weight_follows_it_to_another_tp_size(root):
    packed = np.array([0, 1, 4, 6, 2, 3, 5, 7], "f4").repeat(3).reshape(8, 3)

    def job(values, tp_size, own):
        weight = mark_fused(ms.Parameter(ms.Tensor(values), name="w"), (4, 2, 2), tp_size)
        return {"w": weight}, {"exp_avg.w": flat(values, *own)}

    def body(group):
        state = job(np.zeros_like(packed), 1, [(0, 4), (4, 24)][group.rank])
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, *job(packed, 2, [(0, 13), (13, 24)][group.rank]))
            ckpt.resume(*state)
        return state[1]["exp_avg.w"].asnumpy()

    assert np.concatenate(run_ranks(2, body)).tolist() == np.arange(8).repeat(3).tolist()


@pytest.mark.parametrize("ranges", [[(0, 3), (4, 6)], [(0, 4), (3, 6)], [(0, 0), (0, 0)], [(0, 6), (0, 2)]])
def test_ranges_that_do_not_cover_the_tensor_are_refused_until_they_do(root, ranges):
    values = np.arange(6.0).reshape(2, 3)

    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            with pytest.raises(LayoutError, match="Each flat_range must start where another stops"):
                ckpt.prepare({"w": flat(values, *ranges[group.rank])})
            ckpt.save(1, {"w": flat(values, *[(0, 4), (4, 6)][group.rank])})

    run_ranks(2, body)
    np.testing.assert_array_equal(open_checkpoint(root).read("w"), values)


def test_a_range_that_cannot_be_right_is_refused(root):
    for wrong in [(3, 2), (0, 7), (1,)]:
        with pytest.raises(LayoutError, match="flat_range must be"):
            mark_sharded(ms.ops.zeros(2), (2, 3), flat_range=wrong)
    for incomplete in [{}, {"mesh_shape": (1,), "flat_range": (0, 2)}]:
        with pytest.raises(InvalidArgumentError, match="give mesh_shape and tensor_map"):
            mark_sharded(ms.ops.zeros(2), (2, 3), **incomplete)
    with Checkpointer(root) as ckpt, pytest.raises(LayoutError, match=r"needs the shape \(6,\)"):
        ckpt.prepare({"w": mark_sharded(ms.ops.zeros((2, 3)), (2, 3), flat_range=(0, 6))})


def test_a_ragged_dtensor_is_a_range_in_proportion_to_its_units(root):
    values = np.arange(24, dtype="f4").reshape(6, 4)
    layout = SimpleNamespace(mesh_shape=(2, 2), tensor_map=(-1, -1), rank_list=(0, 1, 2, 3))
    placements = [
        SimpleNamespace(is_shard=lambda: False, is_replicate=lambda: True),
        SimpleNamespace(is_shard=lambda: False, is_replicate=lambda: False, dims=(0,), local_units=(1, 2)),
    ]

    def ragged(whole, rank):
        local = ms.Tensor(np.split(whole.ravel(), [8])[rank % 2].copy())
        return SimpleNamespace(shape=(6, 4), layout=layout, placements=placements, to_local=lambda: local)

    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, {"w": ragged(values, group.rank)})
            ckpt.resume({"w": (fresh := ragged(np.zeros_like(values), group.rank))})
        assert fresh.to_local().tolist() == ragged(values, group.rank).to_local().tolist()

    run_ranks(4, body)
    np.testing.assert_array_equal(open_checkpoint(root).read("w"), values)
