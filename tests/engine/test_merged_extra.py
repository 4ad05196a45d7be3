"""`extra` as one tree: its values merge across ranks by their paths, and its shards reshard."""

import random
from argparse import Namespace
from pathlib import Path, PurePosixPath

import mindspore as ms
import ml_dtypes
import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, MismatchError, mark_sharded, open_checkpoint
from mindformers_ckpt.offline.resharding import reshard
from tests.support.objects import Box
from tests.support.ranks import run_ranks


def save(root, ranks, extra_of, step=1):
    def body(group):
        with Checkpointer(root, group=group, overwrite=True) as ckpt:
            ckpt.save(step, {"w": np.ones(1)}, extra=extra_of(group.rank))

    run_ranks(ranks, body)


def resume(root, ranks, extra_of, **options):
    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            return ckpt.resume({"w": np.zeros(1)}, extra=extra_of(group.rank), **options).extra

    return run_ranks(ranks, body)


@pytest.mark.parametrize("kind", [dict, Box])
def test_a_position_keyed_by_data_parallel_rank_survives_other_stages(root, kind):
    def loader(dp_rank, position):
        return {"loader": kind(**{f"dp_rank_{dp_rank}": position, "world_size": 2})}

    save(root, 4, lambda rank: loader(rank % 2, 100 + rank % 2))
    for ranks in (2, 6):
        for rank, extra in enumerate(resume(root, ranks, lambda rank: loader(rank % 2, 0))):
            state = extra["loader"] if kind is dict else vars(extra["loader"])
            assert state == {f"dp_rank_{rank % 2}": 100 + rank % 2, "world_size": 2}


def test_an_object_whose_key_no_rank_saved_is_refused_until_it_is_left_out(root):
    save(root, 2, lambda rank: {"loader": Box(**{f"dp_rank_{rank}": 5})})

    def fresh(rank):
        return {"loader": Box(**{f"dp_rank_{rank}": 0})}

    with pytest.raises(MismatchError, match=r"nothing is stored for extra\['loader'\]\['dp_rank_2'\] \(see `exclude`"):
        resume(root, 3, fresh)
    assert vars(resume(root, 3, fresh, exclude="extra.loader")[2]["loader"]) == {"dp_rank_2": 0}


def test_values_that_conflict_are_refused_by_their_path_or_give_way_to_the_first(root):
    save(root, 2, lambda rank: {"data": {"epoch": 3, "seeds": [7, rank]}})
    assert [extra["data"]["seeds"] for extra in resume(root, 2, lambda _: {})] == [[7, 0], [7, 1]]
    with pytest.raises(MismatchError, match=r"at extra\['data'\]\['seeds'\]\[1\].*differing_copies"):
        resume(root, 1, lambda _: {})
    assert resume(root, 1, lambda _: {}, differing_copies="first") == [{"data": {"epoch": 3, "seeds": [7, 0]}}]


def test_marked_tensors_reshard_at_any_depth(root):
    values = np.arange(10, dtype="f4").reshape(5, 2)

    def extra(whole, rank, ranks):
        own = mark_sharded(ms.Tensor(np.array_split(whole, ranks)[rank].copy()), (5, 2), (ranks,), (0, -1))
        return {"state": Box(inner=Box(tables=[own]))}

    save(root, 2, lambda rank: extra(values, rank, 2))
    found = resume(root, 3, lambda rank: extra(values * 0, rank, 3))
    np.testing.assert_array_equal(np.concatenate([one["state"].inner.tables[0].asnumpy() for one in found]), values)
    np.testing.assert_array_equal(open_checkpoint(root).extra["state"]["inner"]["tables"][0], values)


def test_paths_dtypes_and_namespaces_keep_their_types(root):
    dtypes = [np.dtype("f2"), np.dtype(">i4"), np.dtype(ml_dtypes.bfloat16), np.float32, ms.bfloat16, ms.bool_]
    options = Namespace(out=Path("a/b"), url=PurePosixPath("/c"), dtypes=dtypes)
    save(root, 1, lambda _: {"options": options})
    assert repr(resume(root, 1, lambda _: {})[0]["options"]) == repr(options)
    given = Namespace(out=Path())
    resume(root, 1, lambda _: {"options": given})
    assert given == options


@pytest.mark.parametrize(
    "make",
    [
        random.Random,
        np.random.RandomState,
        np.random.default_rng,
        lambda seed: np.random.Generator(np.random.Philox(seed)),
    ],
)
def test_a_generator_carries_on_in_place_or_comes_back_as_one(root, make):
    used, fresh = make(1), make(2)
    used.random()
    save(root, 1, lambda _: {"given": used, "other": [used]})
    (extra,) = resume(root, 1, lambda _: {"given": fresh})
    assert fresh.random() == extra["other"][0].random() == used.random()


def test_an_offline_reshard_keeps_values_that_merge(root):
    save(root / "run", 2, lambda rank: {"loader": {f"dp_rank_{rank}": 5 + rank}})
    reshard(root / "run", root / "out")
    found = resume(root / "out", 2, lambda rank: {"loader": {f"dp_rank_{rank}": 0}})
    assert found == [{"loader": {"dp_rank_0": 5}}, {"loader": {"dp_rank_1": 6}}]


def test_a_save_does_not_say_that_values_which_merge_need_an_option(root, caplog):
    save(root, 2, lambda rank: {"loader": {f"dp_rank_{rank}": rank}})
    (line,) = caplog.messages
    assert "'extra.loader'" in line and "merged by their paths" in line and "differing_copies" not in line
