"""Scenarios that need real collectives. They share one start of four ranks, since starting is slow."""

import random
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from examples.train_pytorch import VOCABULARY, Block, Stage, loss_of, train
from mindformers_ckpt import (
    Checkpointer,
    InvalidArgumentError,
    LayoutError,
    SingleProcess,
    export_hf,
    load_hf_checkpoint,
    mark_fused,
    mark_padded,
    open_checkpoint,
)
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, LossCallback, TrainerState
from tests.runtimes.pytorch.models import assert_same, resume, save
from tests.runtimes.pytorch.older_pytorch import mend_pytorch

SCENARIOS = {}
MESHES = {}
CUTS_UNEVENLY = torch.__version__ >= "2.8"  # 2.7 cannot stride, gather or save a dim that two axes cut unevenly


def scenario(body):
    SCENARIOS[body.__name__] = body
    return body


def mesh_of(ranks=(0, 1, 2, 3), **sizes):
    """Each mesh is made once, because each of its axes costs process groups."""
    if (key := (ranks, *sizes.items())) not in MESHES:
        MESHES[key] = DeviceMesh("cpu", torch.tensor(ranks).view(*sizes.values()), mesh_dim_names=tuple(sizes))
    return MESHES[key]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def whole_state(modules, optimizer):
    """The weights and the optimizer's state, as PyTorch itself assembles them, from all stages."""
    own = {}
    for name, weight in (pair for module in modules for pair in module.named_parameters()):
        name = name.replace("_checkpoint_wrapped_module.", "").removeprefix("_orig_mod.").removeprefix("module.")
        own[name] = whole(weight)
        own |= {f"{key}.{name}": whole(value) for key, value in sorted(optimizer.state[weight].items())}
    distributed.all_gather_object(parts := [None] * 4, own)
    return {name: tensor for part in parts for name, tensor in part.items()}


def with_tp(model, mesh):
    plan = {f"layers.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "up")}
    return parallelize_module(model, mesh, plan | {f"layers.*.{name}": RowwiseParallel() for name in ("out", "down")})


def with_fsdp(model, mesh, **options):
    for layer in model.layers.values():
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def wrapped_three_times(model):
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Block))
    return torch.compile(nn.parallel.DistributedDataParallel(model), disable=False, backend="eager")


def on_meta_first(_):
    with torch.device("meta"):
        model = Stage(0, 1)
    return with_fsdp(model, mesh_of(dp=4)).to_empty(device="cpu")


LAYOUTS = {
    "TP": lambda model: with_tp(model, mesh_of(dp=4)),
    "FSDP over TP": lambda model: with_fsdp(with_tp(model, mesh_of(dp=2, tp=2)["tp"]), mesh_of(dp=2, tp=2)["dp"]),
    "HSDP, left unsharded": lambda model: with_fsdp(model, mesh_of(dp=2, tp=2), reshard_after_forward=False),
    "FSDP from the meta device": on_meta_first,
    "DDP, compiled, with activation checkpointing": wrapped_three_times,
}


def step_once(model, optimizer):
    tokens = torch.arange(16).view(2, 8) % VOCABULARY
    model = getattr(model, "_orig_mod", model)  # compiling would take a minute, and changes no name
    loss_of(model(tokens), tokens).backward()
    optimizer.step()
    optimizer.zero_grad()


@scenario
def a_pipeline_resumes_to_equal_losses_and_on_other_layouts(folder):
    def run(name, pp, steps, seed):
        torch.manual_seed(seed + distributed.get_rank())
        stages, optimizer, losses = train(folder / name, pp, steps)
        return whole_state([stage.submod for stage in stages], optimizer), losses

    expected, losses = run("straight", 2, 4, seed=0)
    run("stopped", 2, 2, seed=0)
    state, resumed_losses = run("stopped", 2, 4, seed=50)
    assert resumed_losses == {step: loss for step, loss in losses.items() if step > 2}
    assert len(resumed_losses) == (2 if distributed.get_rank() >= 2 else 0)
    assert_same(state, expected)
    assert_same(run("stopped", 4, 4, seed=60)[0], expected)
    assert_same(run("stopped", 1, 4, seed=70)[0], expected)

    alone = Stage(0, 1)
    with Checkpointer(folder / f"alone{distributed.get_rank()}", group=SingleProcess()) as ckpt:
        ckpt.resume(alone, optimizer := torch.optim.AdamW(alone.parameters()), path=folder / "stopped")
    assert_same(whole_state([alone], optimizer), expected)

    # Each layout loads what the last one saved, and trains a step.
    source = folder / "stopped"
    for number, (name, lay_out) in enumerate(LAYOUTS.items()):
        torch.manual_seed(number)  # so that the ranks of a TP group drop out alike
        model = lay_out(Stage(0, 1))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        with Checkpointer(folder / name) as ckpt:
            ckpt.resume(model, optimizer, path=source, balanced=bool(number % 2))
            assert_same(whole_state([model], optimizer), expected)
            step_once(model, optimizer)
            expected = whole_state([model], optimizer)
            if "unsharded" in name:
                with torch.no_grad():
                    model(torch.zeros(1, 8, dtype=torch.long))
                assert not isinstance(model.head.weight, DTensor)
            ckpt.save(5 + number, model, optimizer)
        reader = open_checkpoint(source := folder / name)
        assert_same({key: torch.from_numpy(reader.read(key)) for key in expected}, expected)


@scenario
def dcp_loads_the_same_shards_from_its_own_save(folder):
    def job(layout):
        model = LAYOUTS[layout](Stage(0, 1))
        return model, torch.optim.AdamW(model.parameters(), foreach=False)

    torch.manual_seed(0)
    step_once(*(saved := job("FSDP over TP")))
    save(folder / "ours", 1, *saved)
    dcp.save(dict(enumerate(get_state_dict(*saved))), checkpoint_id=folder / "dcp")
    ours, theirs = job("HSDP, left unsharded"), get_state_dict(*job("HSDP, left unsharded"))
    resume(folder / "ours", *ours)
    dcp.load(dict(enumerate(theirs)), checkpoint_id=folder / "dcp")
    for name, weight in ours[0].named_parameters():
        assert_same(weight.to_local(), theirs[0][name].to_local())
        assert ours[1].state[weight].keys() == theirs[1]["state"][name].keys()
        for key, value in ours[1].state[weight].items():
            assert_same(*(getattr(one, "_local_tensor", one) for one in (value, theirs[1]["state"][name][key])))


def random_layout(chance, values):
    ranks = chance.choice([(0, 1, 2, 3), (0, 2, 1, 3)])
    mesh = chance.choice([mesh_of(dp=4), mesh_of(ranks, dp=2, tp=2), mesh_of(ep=2, dp=1, tp=2)])
    placements = [chance.choice([Replicate(), *map(Shard, range(values.ndim))]) for _ in range(mesh.ndim)]
    is_strided = mesh.ndim == 2 and placements[0] == placements[1] != Replicate() and chance.random() < 0.5
    if is_strided and (CUTS_UNEVENLY or values.shape[placements[0].dim] % 4 == 0):
        placements[0] = _StridedShard(placements[0].dim, split_factor=2)
    return distribute_tensor(values, mesh, placements, src_data_rank=None)


@scenario
def random_layouts_agree_with_full_tensor_and_with_dcp(folder):
    chance, kinds = random.Random(0), set()
    for turn in range(6):
        torch.manual_seed(turn)
        shapes = [[chance.choice([1, 2, 3, 5, 6, 8, 9]) for _ in range(chance.randrange(4))] for _ in range(40)]
        dtypes = torch.float32, torch.bfloat16, torch.int64
        values = {f"w{n}": (torch.randn(shape) * 99).to(chance.choice(dtypes)) for n, shape in enumerate(shapes)}
        saved = {name: random_layout(chance, value) for name, value in values.items()}
        loaded = {name: random_layout(chance, torch.zeros_like(value)) for name, value in values.items()}
        kinds |= {(type(one.placements[0]), one.to_local().numel() == 0) for one in saved.values()}
        save(root := folder / f"ours{turn}", 1, saved, blocking=bool(turn % 2))
        resume(root, loaded, balanced=turn % 3 == 0)
        reader = open_checkpoint(root)
        for name, value in values.items():
            assert reader.read(name).tobytes() == value.flatten().view(torch.uint8).numpy().tobytes(), name
            cut = distribute_tensor(value, loaded[name].device_mesh, loaded[name].placements, src_data_rank=None)
            assert_same(loaded[name].to_local(), cut.to_local())
            if CUTS_UNEVENLY:
                assert_same(loaded[name].full_tensor(), saved[name].full_tensor())
        if not CUTS_UNEVENLY:
            continue
        # DCP leaves out the strided ones here; the scenario above gives it those that FSDP makes.
        plain = [n for n in values if not any(type(one[n].placements[0]) is _StridedShard for one in (saved, loaded))]
        dcp.save({name: saved[name] for name in plain}, checkpoint_id=folder / f"dcp{turn}")
        dcp.load(
            judged := {name: torch.zeros_like(loaded[name]) for name in plain}, checkpoint_id=folder / f"dcp{turn}"
        )
        for name in plain:
            assert_same(loaded[name].to_local(), judged[name].to_local())
    distributed.all_gather_object(seen := [None] * 4, {(kind.__name__, is_empty) for kind, is_empty in kinds})
    assert set().union(*seen) >= {("Shard", True), ("Shard", False), ("_StridedShard", False), ("Replicate", False)}


@scenario
def fsdp_over_uneven_tp_and_experts_keep_their_rows(folder):
    def job(seed, ep_dim):
        torch.manual_seed(seed)
        mesh, model = mesh_of(dp=2, tp=2), nn.Module()
        values = {f"w{rows}": torch.randn(rows, 4, 2) for rows in ((2, 3, 5, 7, 9, 10) if CUTS_UNEVENLY else (4, 8))}
        for name, value in values.items():
            model.register_parameter(name, nn.Parameter(distribute_tensor(value, mesh["tp"], [Shard(ep_dim)])))
        return fully_shard(model, mesh=mesh["dp"]), values

    (saved, values), (loaded, _) = job(0, ep_dim=0), job(1, ep_dim=1)
    assert {type(weight.placements[0]) for weight in saved.parameters()} == {_StridedShard}
    save(folder, 1, saved)
    resume(folder, loaded)
    assert_same({name: whole(weight) for name, weight in loaded.named_parameters()}, values)


@scenario
def fused_and_padded_dtensors_change_their_tp(folder):
    gate, up, embedding = torch.arange(16.0).view(8, 2), -torch.arange(16.0).view(8, 2), torch.arange(10.0).view(5, 2)

    def job(mesh, scale):
        fused = torch.cat(
            [part for pair in zip(gate.chunk(mesh.size()), up.chunk(mesh.size()), strict=True) for part in pair]
        )
        padded = torch.cat([embedding, torch.zeros(-5 % mesh.size(), 2)])
        fused, padded = (nn.Parameter(distribute_tensor(one * scale, mesh, [Shard(0)])) for one in (fused, padded))
        weights = {"fused": mark_fused(fused, (8, 8), mesh.size()), "padded": mark_padded(padded, 5)}
        return weights, torch.optim.SGD(weights.values(), lr=0, momentum=0.9)

    saved, loaded, expected = job(mesh_of(dp=2, tp=2)["tp"], 1), job(mesh_of(dp=4), 0), job(mesh_of(dp=4), 1)[0]
    for weight in saved[0].values():
        weight.grad = weight.detach() * 2
    saved[1].step()
    save(folder, 1, *saved)
    resume(folder, *loaded)
    for name, weight in loaded[0].items():
        assert_same(whole(weight), whole(expected[name]))
        assert_same(whole(loaded[1].state[weight]["momentum_buffer"]), whole(expected[name]) * 2)


@scenario
def what_is_no_block_is_refused_on_every_rank(folder):
    pending = DTensor.from_local(torch.ones(2), mesh_of(dp=4), [Partial()])
    scattered = DTensor.from_local(torch.ones(2), mesh_of(dp=4), [_StridedShard(0, split_factor=2)])
    for tensor, message in ((pending, "Partial"), (scattered, "not one block")):
        with pytest.raises(LayoutError, match=message) as raised:
            save(folder, 1, {"w": tensor if distributed.get_rank() == 3 else torch.ones(2)})
        assert raised.value.tensor == "w"
    save(folder / "summed", 1, {"w": pending.redistribute(placements=[Replicate()])})
    assert open_checkpoint(folder / "summed").read("w").tolist() == [4, 4]
    flat = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
    with pytest.raises(InvalidArgumentError, match="pass the FullyShardedDataParallel module"):
        save(folder, 1, dict(flat.named_parameters()))


@scenario
def the_callbacks_overlap_and_resume_an_average_too(folder):
    def run(root, steps):
        torch.manual_seed(0)
        model, average = (with_fsdp(Stage(0, 1), mesh_of(dp=4)) for _ in range(2))
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        saving = CheckpointCallback(root, 2, 1, auto_resume=True, overlap=True, extra={"average": average})
        handler = CallbackHandler([saving, LossCallback()], model, optimizer=optimizer, lr_scheduler=scheduler)
        handler.on_train_begin(None, state := TrainerState(max_steps=steps, global_batch_size=8))
        while state.global_step < state.max_steps:
            step_once(model, optimizer)
            scheduler.step()
            average.head.bias.data.lerp_(model.head.bias.data, 0.5)
            state.advance()
            handler.on_step_end(None, state)
        handler.on_train_end(None, state)
        return whole_state([model], optimizer), whole(average.head.bias)

    run(folder / "stopped", 2)
    assert_same(run(folder / "stopped", 3), run(folder / "straight", 3))


@scenario
def a_sharded_transformers_model_loads_and_exports(folder):
    from tests.runtimes.pytorch.hugging_face import assert_same_folder, build

    if distributed.get_rank() == 0:
        build("tied llama").save_pretrained(folder / "hf")
    distributed.barrier()
    with torch.device("meta"):
        model = build("tied llama")
    fully_shard(model, mesh=mesh_of(dp=4)).to_empty(device="cpu")
    load_hf_checkpoint(folder / "hf", model)
    expected = build("tied llama").state_dict()
    assert_same({name: whole(tensor) for name, tensor in model.state_dict().items()}, expected)
    save(folder / "run", 1, model)
    if distributed.get_rank() == 0:
        assert_same_folder(export_hf(folder / "run", folder / "out", config_from=folder / "hf"), folder / "hf")


if __name__ == "__main__":
    mend_pytorch()
    distributed.init_process_group("gloo")
    for name in sys.argv[2:] or SCENARIOS:
        SCENARIOS[name](Path(sys.argv[1]) / name)
        distributed.barrier()
        if distributed.get_rank() == 0:
            print(f"passed: {name}", flush=True)
    distributed.destroy_process_group()
