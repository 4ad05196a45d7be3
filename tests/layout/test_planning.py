"""Each shard once, bytes spread evenly, and costs that grow with tensors + ranks."""

import random
from collections import Counter
from itertools import permutations

import numpy as np
import pytest

from benchmarks.simulated_job import simulated_assignment
from mindformers_ckpt import Checkpointer, open_checkpoint
from mindformers_ckpt.formats.native.manifest import encode_assignment
from mindformers_ckpt.layout.balancing import assign_writers
from mindformers_ckpt.layout.merge import describe, merge
from mindformers_ckpt.layout.shard import Shard
from mindformers_ckpt.layout.sharding import place
from mindformers_ckpt.layout.writes import divide_into_parts, plan_writes
from tests.support.oracle import unique
from tests.support.ranks import run_ranks
from tests.support.tensors import sharded


def merge_shards(shards_by_rank):
    blobs = {}
    by_rank = [[blobs.setdefault(blob, len(blobs)) for blob in describe(shards)] for shards in shards_by_rank]
    return merge(list(blobs), by_rank)


def shard(name, shape, placement, rank):
    return Shard(
        name, "float32", shape, placement.sharding.grid(shape).box(placement.piece_of(rank)), placement=placement
    )


@pytest.mark.parametrize(("dp", "tp"), [(4, 1), (2, 2), (3, 4), (4, 32)])
@pytest.mark.parametrize("seed", range(3))
def test_replicas_are_written_once_and_evenly(dp, tp, seed):
    rng, world = random.Random(seed), dp * tp
    ranks = rng.sample(range(world), world)
    placements = [place((dp, tp), tensor_map, ranks) for tensor_map in [(0, -1), (-1, 0), (1, 0)]]
    tensors = [(f"t{n}", (rng.randint(64, 999), rng.randint(64, 999)), rng.choice(placements)) for n in range(80)]
    assignment = assign_writers(merge_shards([shard(*tensor, rank) for tensor in tensors] for rank in range(world)))
    plans = [plan_writes(assignment, rank).files["model", 0] for rank in range(world)]
    written = Counter((item.tensor.name, item.box) for plan in plans for item in plan)
    assert set(written.values()) == {1}
    loads = [sum(item.nbytes for item in plan) for plan in plans]
    assert sum(loads) == sum(4 * rows * columns for _, (rows, columns), _ in tensors)
    assert max(loads) <= 1.05 * sum(loads) / world


def test_bytes_that_have_no_choice_count_first():
    both, first = place((2,), (-1,)), place((1,), (-1,))
    shared = [[shard(f"s{n}", (10,), both, rank) for n in range(4)] for rank in range(2)]
    assignment = assign_writers(merge_shards([[*shared[0], shard("own", (40,), first, 0)], shared[1]]))
    assert [item.tensor.name for item in plan_writes(assignment, 0).files["model", 0]] == ["own"]


def test_a_resume_on_the_same_layout_reads_small_replicas_from_few_ranks():
    world = 16
    split, replicated = place((world,), (0, -1)), place((world,), (-1,))
    tensors = [(f"w{n}", (4096, 4096), split) for n in range(64)] + [(f"n{n}", (4096,), replicated) for n in range(128)]
    assignment = assign_writers(merge_shards([shard(*tensor, rank) for tensor in tensors] for rank in range(world)))
    assignment = divide_into_parts(assignment, 8)
    files = [items for rank in range(world) for items in plan_writes(assignment, rank).files.values()]
    assert sum(any(item.tensor.name.startswith("n") for item in items) for items in files) == 1


def test_the_manifest_grows_with_tensors_plus_ranks():
    small, large = (len(encode_assignment(simulated_assignment(ranks))) for ranks in (256, 4096))
    assert small < 3000 * 150
    assert large - small < (4096 - 256) * 20


def test_the_plan_is_cached_until_the_layout_changes_on_any_rank(root):
    whole = unique("w", (8, 4))

    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            state, counts = {"w": sharded("w", whole, (3,), (0, -1), (0, 1, 2), group.rank)}, []
            for step in range(5):
                if step == 2 and group.rank == 2:
                    state["late"] = np.ones(3)
                if step == 4:
                    state["w"] = sharded("w", whole, (3,), (-1, 0), (2, 0, 1), group.rank)
                before = group.collectives
                ckpt.save(step, state)
                counts.append(group.collectives - before)
        return counts

    assert run_ranks(3, body) == [[3, 1, 3, 1, 3]] * 3
    assert open_checkpoint(root).names() == ["late", "w"]
    np.testing.assert_array_equal(open_checkpoint(root).read("w"), whole)


def test_a_rank_with_many_meshes(root):
    whole = unique("w", (6,))
    orders = list(permutations(range(3)))

    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, {str(order): sharded("w", whole, (3,), (0,), order, group.rank) for order in orders})

    run_ranks(3, body)
    assert [open_checkpoint(root).read(str(order)).tolist() for order in orders] == [whole.tolist()] * 6
