"""DTensors and each rank's own values in `extra`, and marks on weights that sharding replaces."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from mindformers_ckpt import (
    LayoutError,
    MismatchError,
    load_checkpoint,
    mark_fused,
    mark_sharded,
    open_checkpoint,
)
from tests.runtimes.pytorch.models import assert_same, resume, save
from tests.runtimes.pytorch.parts import WithHistory, whole
from tests.runtimes.pytorch.processes import on_ranks
from tests.support.objects import Box

TABLE = torch.arange(35.0).reshape(5, 7)


def mesh():
    return distributed.init_device_mesh("cpu", (distributed.get_world_size(),))


def sharded_job(seed):
    torch.manual_seed(seed)
    model = fully_shard(nn.Linear(3, 5), mesh=mesh())
    optimizer = torch.optim.AdamW(model.parameters())
    table = distribute_tensor(TABLE * seed, mesh(), [Shard(1)])
    return model, {"optimizer": optimizer, "deep": [Box(inner=Box(tables=(table, 1)))], "table": table.clone()}


def save_sharded(_, root):
    model, extra = sharded_job(1)
    model(torch.ones(3)).sum().backward()
    extra["optimizer"].step()
    save(root, 1, model, extra=extra)
    return whole(extra["optimizer"].state[model.weight]["exp_avg"]).tolist()


def resume_sharded(_, root, saved_moment):
    model, extra = sharded_job(0)
    del extra["table"]
    report = resume(root, model, extra=extra)
    moment = extra["optimizer"].state[model.weight]["exp_avg"]
    for tensor in (extra["deep"][0].inner.tables[0], report.extra["table"]):
        assert tensor.placements == (Shard(1),)
        assert_same(whole(tensor), TABLE)
    assert moment.placements == model.weight.placements
    assert whole(moment).tolist() == saved_moment and whole(moment).all()


@pytest.mark.slow
def test_every_dtensor_reshards_and_comes_back_as_one(root):
    moment, _ = on_ranks(2, "gloo", save_sharded, root)
    on_ranks(3, "gloo", resume_sharded, root, moment)
    extra = {"table": torch.zeros(5, 7)}
    resume(root, nn.Linear(3, 5), extra=extra)
    assert_same(extra["table"], TABLE)
    assert open_checkpoint(root).extra["deep"][0]["inner"]["tables"][0].tolist() == TABLE.tolist()


def load_into_shards(_, root):
    model, extra = sharded_job(0)
    resume(root, model, extra={key: extra[key] for key in ("deep", "table")})
    assert_same([whole(extra["table"]), whole(extra["deep"][0].inner.tables[0])], [TABLE, TABLE])


@pytest.mark.slow
def test_tensors_that_were_whole_load_into_dtensors(root):
    save(root, 1, nn.Linear(3, 5), extra={"deep": [Box(inner=Box(tables=(TABLE, 1)))], "table": TABLE})
    on_ranks(2, "gloo", load_into_shards, root)


def test_an_objects_copy_of_the_weights_is_not_loaded_into_the_weights_themselves(root):
    model, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    save(root, 1, model, extra={"best": Box(weights={"weight": torch.ones(2, 2)})})
    resume(root, fresh, extra={"best": (best := Box(weights=fresh.state_dict()))})
    assert_same([fresh.weight, best.weights["weight"]], [model.weight, torch.ones(2, 2)])


def test_dtypes_devices_and_sizes_keep_their_types(root):
    values = [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])]
    save(root, 1, nn.Linear(2, 2), extra={"values": values})
    assert repr(resume(root, nn.Linear(2, 2)).extra["values"]) == repr(values)


def save_histories(rank, root):
    (layer := WithHistory()).history = [rank + 1]
    nn.init.ones_(layer.weight)
    save(root, 1, layer)
    resume(root, fresh := WithHistory())
    return fresh.history


@pytest.mark.slow
def test_extra_state_that_differs_between_ranks_is_each_ones_own_or_the_firsts(root):
    assert on_ranks(2, "gloo", save_histories, root) == [[1], [2]]
    with pytest.raises(MismatchError, match="exclude='_extra_state', or differing_copies"):
        resume(root, WithHistory())
    resume(root, first := WithHistory(), differing_copies="first")
    resume(root, neither := WithHistory(), exclude="_extra_state")
    assert (first.advance(), neither.advance(), neither.weight.min()) == (3, 1, 1)


def test_extra_state_follows_a_rename_and_a_load_of_weights_alone(root):
    (saved := WithHistory()).advance()
    save(root, 1, nn.ModuleDict({"old": saved}))
    load_checkpoint(root, nn.ModuleDict({"new": (fresh := WithHistory())}), rename={"old": "new"}, weights_only=True)
    assert fresh.history == [1]


def stage_list(_, root, layers, saves):
    model = nn.ModuleDict({name: fully_shard(nn.Linear(2, 2, bias=False), mesh=mesh()) for name in layers})
    by_name = {name: weight.detach() * 0 + len(name) * saves for name, weight in model.named_parameters()}
    extra = {"list": Box(shadow=[one.clone() for one in by_name.values()]), "mapping": Box(shadow=by_name)}
    if saves:
        return save(root, 1, model, extra=extra) and None
    with pytest.raises(MismatchError, match="only in a mapping by the weights' names"):
        resume(root, model, extra=extra, strict=False)
    resume(root, model, extra=extra, strict=False, exclude="extra.list")
    return {name: whole(one).min().item() for name, one in extra["mapping"].shadow.items()}


@pytest.mark.slow
def test_shards_in_a_list_are_refused_on_another_stage_and_those_in_a_mapping_follow(root):
    on_ranks(2, "gloo", stage_list, root, ["a", "bb"], True)
    assert on_ranks(1, "gloo", stage_list, root, ["bb"], False) == [{"bb.weight": 9}]


def fused(tp_size, way):
    """Marked, and only then replaced."""
    with torch.device("meta" if way == "to_empty" else "cpu"):
        model = nn.Linear(1, 8, bias=False)
    if way == "before it has a module":
        model.weight = mark_fused(nn.Parameter(torch.zeros(8, 1)), (4, 2, 2), tp_size)
    else:
        mark_fused(model.weight, (4, 2, 2), tp_size)
    if way == "parallelize_module":
        return parallelize_module(model, mesh(), ColwiseParallel())
    return model.to_empty(device="cpu") if way == "to_empty" else fully_shard(model, mesh=mesh())


def change_tp_size(_, folder):
    for way in ("fully_shard", "parallelize_module", "to_empty", "before it has a module"):
        saved, rows = fused(2, way), torch.tensor([0.0, 1, 4, 6, 2, 3, 5, 7])[:, None]
        saved.weight.data.copy_(rows if way == "to_empty" else distribute_tensor(rows, mesh(), [Shard(0)]))
        save(folder / way, 1, saved)
        resume(folder / way, fresh := fused(1, way))
        assert whole(fresh.weight).flatten().tolist() == list(range(8)), way

    model = nn.Linear(2, 2, bias=False)
    mark_sharded(model.weight, (4, 2), (2,), (0, -1))
    with pytest.raises(LayoutError, match=r"make it a DTensor with DTensor\.from_local"):
        save(folder / "twice", 1, fully_shard(model, mesh=mesh()))
    grid = distributed.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Linear(2, 2, bias=False)
    model.weight = nn.Parameter(
        DTensor.from_local(torch.full((2, 2), 1.0 * distributed.get_rank()), grid["tp"], [Shard(0)])
    )
    save(folder / "twice", 1, fully_shard(model, mesh=grid["dp"]))
    assert open_checkpoint(folder / "twice").read("weight")[:, 0].tolist() == [0, 0, 1, 1]


@pytest.mark.slow
def test_a_mark_outlives_its_weights_object(tmp_path):
    on_ranks(2, "gloo", change_tp_size, tmp_path)
