"""Replicas that a mesh declares are compared at every save, and all kept if they differ."""

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, MismatchError, load_checkpoint, offline, open_checkpoint
from tests.support.oracle import unique
from tests.support.ranks import run_ranks
from tests.support.tensors import parameter, raw_bytes, sharded

MESH, RANKS = (3, 2), (4, 0, 5, 2, 1, 3)


def job(rank, size, changes=None):
    weight = unique("w", (2, size))
    moment = parameter(weight[RANKS.index(rank) % 2][None] * 0 + 1, "accum.w")  # it only inherits the weight's claim
    model = {
        "w": sharded("w", weight, MESH, (0, -1), RANKS, rank),
        "v": sharded("v", weight, MESH, (-1, -1), RANKS, rank),
    }
    tensors = model | {"accum.w": moment}
    for name, where in (changes or {}).items():
        tensors[name].asnumpy()[0, where] += 1
    return model, {"accum.w": moment}


def bytes_of(tensors):
    return [raw_bytes(tensor) for part in tensors for tensor in part.values()]


@pytest.mark.usefixtures("transfer_path")
@pytest.mark.parametrize("blocking", [False, True])
@pytest.mark.parametrize(("size", "where"), [(5000, 4999), (100_000, slice(None))], ids=["one element", "large"])
@pytest.mark.parametrize(("name", "odd_rank"), [("w", 4), ("accum.w", 3)])
def test_each_rank_gets_its_own_back(root, name, odd_rank, size, where, blocking, caplog):
    def body(group):
        changed = job(group.rank, size, {name: where} if group.rank == odd_rank else None)
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, *job(group.rank, size), blocking=blocking)
            ckpt.save(2, *changed, blocking=blocking)
            fresh = job(group.rank, size, {"w": 0, "v": 0, "accum.w": 0})
            ckpt.resume(*fresh)
        assert bytes_of(fresh) == bytes_of(changed)

    run_ranks(6, body)
    assert [open_checkpoint(root / f"iteration_0000000{step}").differing for step in (1, 2)] == [set(), {name}]
    assert f"Ranks hold different values of {name!r}" in caplog.text
    assert offline.verify(root).ok
    with pytest.raises(MismatchError, match="differ between ranks"):
        load_checkpoint(root, {"w": np.zeros((2, size), "f4")}, {"accum.w": np.zeros((2, size), "f4")})


def test_the_sample_moves_until_it_finds_a_local_difference_and_then_remembers(root):
    def body(group):
        tensors = job(group.rank, 40_000, {"w": slice(-4000, None)} if group.rank == 1 else None)
        with Checkpointer(root, keep_last=1, group=group) as ckpt:
            return [bool(open_checkpoint(ckpt.save(1, *tensors).wait()).differing) for _ in range(40)]

    found = run_ranks(6, body)[0]
    assert found[-1] and found == sorted(found)


def test_equal_replicas_cost_no_collective_and_are_written_once(root):
    def body(group):
        tensors = job(group.rank, 100_000)
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, *tensors).wait()
            before = group.collectives
            handle = ckpt.save(2, *tensors)
            assert group.collectives == before + 1
        return handle.nbytes

    assert run_ranks(6, body)[0] < 1.1 * 3 * 800_000
