"""Following the advice in errors about shards, `extra` and Cells' state leads to the values of an unbroken run."""

from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from mindformers_ckpt import Checkpointer, CheckpointError, mark_fused, mark_sharded
from mindformers_ckpt.offline.resharding import reshard
from tests.support.objects import Box
from tests.support.ranks import run_ranks

START = np.arange(24, dtype="f4").reshape(6, 4)


def descend(weight, targets):
    """Works element by element, so a shard trains as its part of the whole does."""
    for target in targets:
        weight = weight - np.float32(0.25) * (weight - np.float32(target))
    return weight


def values_of(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).asnumpy().astype("f4")


def flat(ranges, **mesh):
    def shard(whole, rank):
        local = ms.Tensor(whole.ravel()[slice(*ranges[rank])].copy())
        return mark_sharded(local, whole.shape, flat_range=ranges[rank], **mesh)

    return shard


def unflattened(whole, rank):
    return mark_sharded(ms.Tensor(whole[3 * rank : 3 * rank + 3]), whole.shape, flat_range=(12 * rank, 12 * rank + 12))


def flat_within_rows(whole, rank):
    local = ms.Tensor(np.split(whole, 2)[rank].flatten())
    return mark_sharded(local, whole.shape, (2,), (0, -1), flat_range=(0, 12))


def ragged(units, is_other_axis_cut=False):
    """Has what hyper-parallel's DTensor has, with a RaggedShard on the second axis of its mesh."""
    layout = SimpleNamespace(mesh_shape=(1, 2), tensor_map=(-1, -1), rank_list=(0, 1))
    placements = [
        SimpleNamespace(is_shard=lambda: is_other_axis_cut, is_replicate=lambda: not is_other_axis_cut),
        SimpleNamespace(is_shard=lambda: False, is_replicate=lambda: False, dims=(0,), local_units=units),
    ]

    def shard(whole, rank):
        local = ms.Tensor(np.split(whole.ravel(), [8])[rank].copy())
        return SimpleNamespace(shape=whole.shape, layout=layout, placements=placements, to_local=lambda: local)

    return shard


COVERING = flat([(0, 10), (10, 24)])


@pytest.mark.parametrize(
    ("advice", "refused", "advised"),
    [
        ("must start where another stops", flat([(0, 9), (10, 24)]), COVERING),
        ("must start where another stops", flat([(0, 11), (10, 24)]), COVERING),
        ("must be a start and a stop among 24", flat([(0, 25), (10, 25)]), COVERING),
        ("give mesh_shape and tensor_map together", flat([(0, 12)] * 2, mesh_shape=(2,)), flat_within_rows),
        ("beyond this rank's shard", flat([(12, 24)] * 2, mesh_shape=(2,), tensor_map=(0, -1)), flat_within_rows),
        (r"needs the shape \(12,\)", unflattened, flat([(0, 12), (12, 24)])),
        ("Replicate on all other axes", ragged((1, 2), is_other_axis_cut=True), ragged((1, 2))),
        ("one unit count for each rank", ragged((1, 1, 1)), ragged((1, 2))),
    ],
)
def test_a_shard_that_is_refused_is_saved_in_the_advised_form(root, advice, refused, advised):
    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            with pytest.raises(CheckpointError, match=advice):
                ckpt.prepare({"w": refused(START, group.rank)})
            ckpt.save(2, {"w": advised(descend(START, range(2)), group.rank)}).wait()
            ckpt.resume({"w": (fresh := advised(START * 0, group.rank))})
        return descend(values_of(fresh), range(2, 5))

    np.testing.assert_array_equal(np.concatenate(run_ranks(2, body)), descend(START, range(5)).ravel())


def save(root, ranks, job):
    """`job` gives a rank's stage and its `extra`."""

    def body(group):
        stage, extra = job(group.rank)
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(2, stage, extra=extra)

    run_ranks(ranks, body)


def resume_as_advised(root, ranks, job, advice, options, advised_job=None):
    """Each rank's stage and `extra`, after a load that is refused and one that follows the advice."""

    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            stage, extra = job(group.rank)
            with pytest.raises(CheckpointError, match=advice):
                ckpt.resume(stage, extra=extra)
            stage, extra = (advised_job or job)(group.rank)
            ckpt.resume(stage, extra=extra, **options)
        return stage, extra

    return run_ranks(ranks, body)


@pytest.mark.parametrize(("options", "position"), [({"differing_copies": "first"}, 2), ({"exclude": "extra.data"}, 50)])
def test_a_position_that_differs_between_ranks_is_the_firsts_or_the_given_one(root, options, position):
    save(root, 2, lambda rank: ({"w": descend(START, range(2))}, {"data": Box(position=2 + rank)}))
    advice = "exclude='extra.data', or differing_copies"
    ((stage, extra),) = resume_as_advised(
        root, 1, lambda _: ({"w": START * 0}, {"data": Box(position=50)}), advice, options
    )
    found = descend(stage["w"], extra["data"].position + np.arange(3))
    np.testing.assert_array_equal(found, descend(START, [0, 1, *range(position, position + 3)]))


@pytest.mark.parametrize(
    ("options", "positions"), [({"strict": False}, [2, 3, 50]), ({"exclude": "extra.data"}, [50, 50, 50])]
)
def test_a_rank_whose_key_none_saved_starts_from_its_own_position(root, options, positions):
    def job(rank):
        return {"w": START * 0}, {"data": Box(**{f"dp_rank_{rank}": 50})}

    save(root, 2, lambda rank: ({"w": descend(START, range(2))}, {"data": Box(**{f"dp_rank_{rank}": 2 + rank})}))
    advice = r"\['dp_rank_2'\] \(see `exclude` and strict=False"
    for rank, (stage, extra) in enumerate(resume_as_advised(root, 3, job, advice, options)):
        found = descend(stage["w"], vars(extra["data"])[f"dp_rank_{rank}"] + np.arange(3))
        np.testing.assert_array_equal(found, descend(START, [0, 1, *range(positions[rank], positions[rank] + 3)]))


def rows(whole, rank=0, ranks=1):
    return mark_sharded(ms.Tensor(np.split(whole, ranks)[rank].copy()), whole.shape, (ranks,), (0, -1))


@pytest.mark.parametrize(
    ("advice", "refused", "advised", "options"),
    [
        ("pass cast=True", lambda zeros: rows(zeros.astype("f2")), None, {"cast": True}),
        (r"has shape \(4, 4\) here but \(6, 4\) there", lambda zeros: rows(zeros[:4]), rows, {}),
        ("needs the same mark_fused", lambda zeros: mark_fused(rows(zeros), (4, 2), 1), rows, {}),
    ],
)
def test_a_shard_in_extra_that_does_not_fit_is_cast_or_declared_as_it_was(root, advice, refused, advised, options):
    def job(form):
        return form and (lambda _: ({"w": np.ones(1)}, {"table": form(START * 0)}))

    save(root, 2, lambda rank: ({"w": np.ones(1)}, {"table": rows(descend(START, range(2)), rank, 2)}))
    ((_, extra),) = resume_as_advised(root, 1, job(refused), advice, options, job(advised))
    np.testing.assert_array_equal(descend(values_of(extra["table"]), range(2, 5)), descend(START, range(5)))


def with_sums(weight, shift):
    """The tensor in `extra` has a weight's name and shape, so it is stored by name."""
    return {"w": weight}, {"sums": Box(w=ms.Tensor(START * 0 + shift), count=0)}


@pytest.mark.parametrize(("options", "shift"), [({"differing_copies": "first"}, 2), ({"exclude": "extra.sums"}, 50)])
def test_a_copy_of_a_weight_that_differs_between_ranks_is_the_firsts_or_the_given_one(root, options, shift):
    save(root, 2, lambda rank: with_sums(descend(START, range(2)), 2 + rank))
    advice = "copies of 'extra:sums.w' differ between ranks"
    ((stage, extra),) = resume_as_advised(root, 1, lambda _: with_sums(START * 0, 50), advice, options)
    found = descend(stage["w"], [values_of(extra["sums"].w)] * 3)
    np.testing.assert_array_equal(found, descend(START, [0, 1, shift, shift, shift]))


def test_a_value_whose_tensor_was_dropped_is_left_out(root):
    tables = {"kept": rows(START), "dropped": rows(START)}
    save(root / "run", 1, lambda _: ({"w": descend(START, range(2))}, {"tables": tables}))
    reshard(root / "run", root / "out", exclude="extra:tables.dropped")

    def job(_):
        return {"w": START * 0}, {"tables": {name: rows(START * 0 + 50) for name in tables}}

    advice = r"lacks 'extra:tables.dropped', which is .* \(see `exclude`"
    ((stage, extra),) = resume_as_advised(root / "out", 1, job, advice, {"exclude": "extra.tables"})
    found = descend(stage["w"], map(values_of, extra["tables"].values()))
    np.testing.assert_array_equal(found, descend(START, [0, 1, 50, 50]))


class Reading(nn.Cell):
    """Has its place in the data as its extra state."""

    def __init__(self, values, position):
        super().__init__()
        self.weight, self.position = ms.Parameter(ms.Tensor(values), name="weight"), position

    def get_extra_state(self):
        return self.position

    def set_extra_state(self, state):
        self.position = state


@pytest.mark.parametrize(
    ("options", "position"), [({"differing_copies": "first"}, 2), ({"exclude": "_extra_state"}, 50)]
)
def test_extra_state_that_differs_between_ranks_is_the_firsts_or_the_given_one(root, options, position):
    save(root, 2, lambda rank: (Reading(descend(START, range(2)), 2 + rank), {}))
    advice = "exclude='_extra_state', or differing_copies"
    ((cell, _),) = resume_as_advised(root, 1, lambda _: (Reading(START * 0, 50), {}), advice, options)
    found = descend(values_of(cell.weight), cell.position + np.arange(3))
    np.testing.assert_array_equal(found, descend(START, [0, 1, *range(position, position + 3)]))


def test_a_parameter_whose_storage_was_released_is_saved_once_it_is_back(root):
    weight, fresh = (ms.Parameter(ms.ops.ones((6, 4)) + 1, name="w") for _ in range(2))
    weight.untyped_storage().resize_(0)
    with Checkpointer(root) as ckpt:
        with pytest.raises(CheckpointError, match="bring it back"):
            ckpt.prepare({"w": weight})
        weight.set_data(ms.Tensor(descend(START, range(2))))
        ckpt.save(2, {"w": weight})
        ckpt.resume({"w": fresh})
    np.testing.assert_array_equal(descend(values_of(fresh), range(2, 5)), descend(START, range(5)))
