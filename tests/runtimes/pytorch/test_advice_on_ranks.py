"""Following the advice in errors about sharded jobs works. The scenarios share one start of two ranks."""

import os
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch import distributed, nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from mindformers_ckpt import Checkpointer, CheckpointError, mark_sharded
from tests.runtimes.pytorch.models import assert_same, resume, save
from tests.runtimes.pytorch.parts import Fused, like, whole
from tests.runtimes.pytorch.processes import on_ranks
from tests.support.objects import Box

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.8", reason="its DTensor lacks the operators that these jobs use"),
]


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        loss = model(torch.randn(4, 3, generator=torch.Generator().manual_seed(step))).square().mean()
        losses.append(loss.item())
        if hasattr(model, "backward"):  # DeepSpeed's engine
            model.backward(loss)
            model.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return losses


def assert_trains_on(root, build):
    saved, fresh = build(), build()
    train(*saved, range(2))
    save(root, 2, *saved)
    resume(root, *fresh)
    assert train(*fresh, range(2, 5)) == train(*saved, range(2, 5))


def assert_refused(root, advice, *job):
    with Checkpointer(root) as ckpt, pytest.raises(CheckpointError, match=advice):
        ckpt.prepare(*job)


def with_adam(model):
    return model, optim.Adam(model.parameters(), 0.1)


def under_fsdp1(model):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def placements_are_redistributed(folder, mesh):
    def job(placement, advised=None):
        scale = DTensor.from_local(torch.rand(2) + distributed.get_rank(), mesh, [placement])
        model = fully_shard(nn.Linear(3, len(scale)), mesh=mesh)
        model.register_buffer("scale", scale.redistribute(placements=[advised]) if advised else scale)
        model.register_forward_hook(lambda module, _, output: output * module.scale.full_tensor())
        return with_adam(model)

    for number, placement in enumerate([Partial(), _StridedShard(0, split_factor=2)]):
        assert_refused(folder, "redistribute it to Shard or Replicate", *job(placement))
        for name, advised in {"shard": Shard(0), "replicate": Replicate()}.items():
            assert_trains_on(folder / f"{name}{number}", partial(job, placement, advised))


def flat_parameters_come_with_their_module(root, _):
    assert_refused(root, "pass the FullyShardedDataParallel", dict(under_fsdp1(nn.Linear(3, 5)).named_parameters()))
    assert_trains_on(root, lambda: with_adam(under_fsdp1(nn.Linear(3, 5))))


def hooks_move_from_fsdp1_to_fully_shard(root, mesh):
    assert_refused(root, "shard the model with fully_shard instead", under_fsdp1(Fused()))
    assert_trains_on(root, lambda: with_adam(fully_shard(Fused(), mesh=mesh)))


def a_mark_gives_way_to_from_local(root, mesh):
    grid = distributed.init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))

    def job():
        model = nn.Linear(3, 2, bias=False)
        model.weight = nn.Parameter(DTensor.from_local(torch.rand(2, 3) + grid.get_rank(), grid["tp"], [Shard(0)]))
        model.forward = lambda inputs: inputs @ model.weight.full_tensor().T
        return with_adam(fully_shard(model, mesh=grid["dp"]))

    mark_sharded((marked := nn.Linear(3, 2, bias=False)).weight, (4, 3), (2,), (0, -1))
    assert_refused(root, r"make it a DTensor with DTensor\.from_local", fully_shard(marked, mesh=mesh))
    assert_trains_on(root, job)


def shards_follow_their_weights_in_a_mapping(root, mesh):
    def job(layers):
        model = nn.ModuleDict({name: fully_shard(nn.Linear(3, 4, bias=False), mesh=mesh) for name in layers})
        sums = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
        return model, {"list": Box(sums=list(sums.values())), "mapping": Box(sums=sums)}

    @torch.no_grad()
    def descend(model, extra, steps):
        for step in steps:
            for name, weight in model.named_parameters():
                weight -= 0.1 * extra["mapping"].sums[name].add_(weight - like(weight, torch.full((4, 3), step)))
        return whole(model["b"].weight)

    (model, extra), (stage, own) = job("ab"), job("b")
    descend(model, extra, range(2))
    save(root / "list", 2, model, extra=extra)
    with pytest.raises(CheckpointError, match="only in a mapping by the weights' names"):
        resume(root / "list", stage, extra=own, strict=False)
    resume(root / "list", stage, extra=own, strict=False, exclude="extra.list")
    save(root / "mapping", 2, model, extra={"mapping": extra["mapping"]})
    right = descend(model, extra, range(2, 5))
    assert_same(descend(stage, own, range(2, 5)), right)
    resume(root / "mapping", stage, extra={"mapping": own["mapping"]}, strict=False)
    assert_same(descend(stage, own, range(2, 5)), right)


def run_scenarios(_, folder):
    torch.manual_seed(0)
    mesh = distributed.init_device_mesh("cpu", (2,))
    for scenario in (
        placements_are_redistributed,
        flat_parameters_come_with_their_module,
        hooks_move_from_fsdp1_to_fully_shard,
        a_mark_gives_way_to_from_local,
        shards_follow_their_weights_in_a_mapping,
    ):
        scenario(folder / scenario.__name__, mesh)


def test_the_advice_on_dtensors_and_fsdp(tmp_path):
    on_ranks(2, "gloo", run_scenarios, tmp_path)


def under_zero3(model, **zero):
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 4, "zero_force_ds_cpu_optimizer": False}
    config["zero_optimization"] = {"stage": 3, "reduce_bucket_size": 1000, **zero}
    return deepspeed.initialize(model=model, optimizer=with_adam(model)[1], config=config)[:2]


def run_zero3(_, folder):
    """NVMe, partial offload and quantizing need DeepSpeed's compiled operators, so their traces are set by hand."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # which takes minutes to compile
    cpu = {"device": "cpu", "pin_memory": False}

    def job(**zero):
        return under_zero3(nn.Linear(3, 5), **zero)

    for trace in ({"swap_optimizer": True}, {"partial_offload": 0.5}):
        engine, optimizer = job(offload_optimizer=cpu)
        vars(optimizer).update(trace)
        assert_refused(folder, "offload all of it to the CPU, or none", engine, optimizer)
    assert_trains_on(folder / "all", partial(job, offload_optimizer=cpu))
    assert_trains_on(folder / "none", partial(job, offload_optimizer={"device": "none", "ratio": 0.5}))

    for shard in (torch.empty(0), torch.zeros(15, dtype=torch.int8)):
        engine, optimizer = job()
        engine.module.weight.ds_tensor.data = shard
        assert_refused(folder, "offload it to the CPU instead, and turn zero_quantized", engine, optimizer)
    assert_trains_on(folder / "weights", partial(job, offload_optimizer=cpu, offload_param=cpu))

    assert_refused(folder, "shard the model with fully_shard instead", *under_zero3(Fused()))
    mesh = distributed.init_device_mesh("cpu", (1,))
    assert_trains_on(folder / "hooks", lambda: with_adam(fully_shard(Fused(), mesh=mesh)))


@pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")
def test_the_advice_on_zero3(tmp_path):
    on_ranks(1, "gloo", run_zero3, tmp_path)
