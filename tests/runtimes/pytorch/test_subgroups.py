"""`group=` takes a process group or a mesh, and only its ranks take part. The same runs on gloo and on NCCL."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from mindformers_ckpt import (
    Checkpointer,
    InvalidArgumentError,
    LayoutError,
    load_checkpoint,
    mark_sharded,
    open_checkpoint,
    save_checkpoint,
)
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, TrainerState
from tests.runtimes.pytorch.models import assert_same, train
from tests.runtimes.pytorch.processes import on_ranks

needs_four_cards = pytest.mark.skipif(torch.cuda.device_count() < 4, reason="this needs four CUDA cards")
pytestmark = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_four_cards)])
def on_four_ranks(request, tmp_path):
    """Runs `function(rank, kind of device, folder)`."""
    kind = request.param
    backend = "nccl" if kind == "cuda" else "gloo"
    return lambda function: on_ranks(4, backend, function, kind, tmp_path, binds_card=kind == "cuda")


def job_on(mesh, seed):
    torch.manual_seed(seed)
    model = fully_shard(nn.Sequential(nn.Linear(6, 5), nn.Dropout(0.2), nn.Linear(5, 6)), mesh=mesh)
    return model, torch.optim.AdamW(model.parameters())


def whole(model):
    return {name: weight.full_tensor().detach().cpu() for name, weight in model.named_parameters()}


def values(kind="cpu", rows=8):
    return torch.arange(rows * 3.0, device=kind).view(rows, 3)


def actor_and_critic(rank, kind, folder):
    """The actor has ranks 0 and 2. The critic has 1 and 3, and saves more often. They share a local folder."""
    mesh = init_device_mesh(kind, (2, 2), mesh_dim_names=("data", "role"))["data"]
    role, last = ("critic", 3) if rank % 2 else ("actor", 1)
    options = {"group": mesh if role == "critic" else mesh.get_group(), "local": folder / "local"}
    job = job_on(mesh, last)
    with Checkpointer(folder / role, overlap=True, **options) as ckpt:
        for step in range(1, last + 1):
            train(*job)
            ckpt.save(step, *job, extra={"rank": rank}, local_only=step == 3)
            ckpt.wait()
            if step < 3:
                in_root = whole(job[0])
        losses = train(*job, steps=2)
    fresh = job_on(mesh, 9)
    with Checkpointer(folder / role, **options) as ckpt:
        report = ckpt.resume(*fresh, balanced=True)
    assert report.rng_restored and train(*fresh, steps=2) == losses
    for name, expected in in_root.items():
        assert open_checkpoint(folder / role).read(name).tolist() == expected.tolist()

    everywhere = job_on(init_device_mesh(kind, (4,)), 9)
    distributed.barrier()
    load_checkpoint(folder / "actor", *everywhere)
    loaded = whole(everywhere[0])
    if role == "actor":
        assert_same(loaded, in_root)
    return report.step, report.tier, report.extra["rank"]


def test_an_actor_and_a_critic_each_keep_their_own_root(on_four_ranks):
    assert on_four_ranks(actor_and_critic) == [(1, "root", 0), (3, "local", 1), (1, "root", 2), (3, "local", 3)]


def callbacks_of_two_roles(rank, kind, folder):
    mesh = init_device_mesh(kind, (2, 2), mesh_dim_names=("role", "data"))["data"]

    def run(name, steps):
        model, optimizer = job_on(mesh, 1)
        callback = CheckpointCallback(folder / f"{name}{rank // 2}", auto_resume=True, group=mesh)
        handler = CallbackHandler([callback], model, optimizer=optimizer)
        handler.on_train_begin(None, state := TrainerState(max_steps=steps, global_batch_size=4))
        losses = []
        while state.global_step < steps:
            handler.on_step_begin(None, state)
            losses += train(model, optimizer)
            state.advance()
            handler.on_step_end(None, state, loss=losses[-1])
        handler.on_train_end(None, state)
        return losses

    steps = 3 + rank // 2
    first, rest = run("stopped", 2), run("stopped", steps)
    assert len(rest) == steps - 2 and first + rest == run("straight", steps)


def test_the_callback_takes_a_group_too(on_four_ranks):
    on_four_ranks(callbacks_of_two_roles)


def replicas_in_a_group(rank, kind, folder):
    """Rank 0 takes no part, and one mark lists the others out of order."""
    mesh = DeviceMesh(kind, [1, 2, 3])
    if rank == 0:
        with pytest.raises(InvalidArgumentError, match="not in the given group"):
            Checkpointer(folder, group=mesh)
        return

    def state(scale):
        third = values(kind, 9).chunk(3)[rank - 1] * scale
        return {
            **{f"copy{n}": distribute_tensor(values(kind) * scale * n, mesh, [Replicate()]) for n in (1, 2, 3)},
            "default ranks": mark_sharded(third.clone(), (9, 3), (3,), (0, -1)),
            "the job's ranks": mark_sharded(
                values(kind, 9).chunk(3)[3 - rank] * scale, (9, 3), (3,), (0, -1), (3, 2, 1)
            ),
        }

    save_checkpoint(1, state(1), save_checkpoint_path=folder, group=mesh.get_group())
    for name in ("default ranks", "the job's ranks"):
        assert open_checkpoint(folder).read(name).tolist() == values(rows=9).tolist()
    load_checkpoint(folder, fresh := state(0), group=mesh, balanced=True)
    for name, expected in state(1).items():
        assert_same(*(one.to_local() if hasattr(one, "to_local") else one for one in (fresh[name], expected)))


def test_a_group_without_rank_0_saves_marked_tensors_and_loads_balanced(on_four_ranks):
    on_four_ranks(replicas_in_a_group)


def parts_of_a_mesh(rank, kind, folder):
    mesh = init_device_mesh(kind, (2, 2), mesh_dim_names=("replicate", "shard"))

    def state(scale):
        placements = {"rows": [Replicate(), Shard(0)], **{f"copy{n}": [Replicate(), Replicate()] for n in range(4)}}
        return {name: distribute_tensor(values(kind) * scale, mesh, own) for name, own in placements.items()}

    saved, fresh = state(1), state(0)
    if rank >= 2:  # one replica saves for both
        with Checkpointer(folder / "replica", group=mesh["shard"]) as ckpt:
            ckpt.save(1, saved)
    distributed.barrier()
    load_checkpoint(folder / "replica", fresh, group=mesh, balanced=True)
    assert all(torch.equal(fresh[name].to_local(), saved[name].to_local()) for name in saved)

    with pytest.raises(LayoutError, match=r"'rows'.* but the group has ranks .*own mesh"):
        save_checkpoint(1, saved, save_checkpoint_path=folder / f"half{rank % 2}", group=mesh["replicate"])
    with Checkpointer(folder / "advised", group=saved["rows"].device_mesh) as ckpt:
        ckpt.save(1, saved)
    assert open_checkpoint(folder / "advised").read("rows").tolist() == values().tolist()


def test_a_mesh_of_two_axes_and_a_group_that_holds_one_replica_or_half_a_tensor(on_four_ranks):
    on_four_ranks(parts_of_a_mesh)


def overlapping_groups(rank, kind, folder):
    """Rank 0 is the first of two groups of one size, which the functions must not take for each other."""
    groups = {name: distributed.new_group(ranks) for name, ranks in {"actor": [0, 1], "critic": [0, 2]}.items()}
    for step in (1, 2):
        for number, (name, group) in enumerate(groups.items(), 1):
            state = {f"of_rank_{rank}": values(kind) * step}
            if rank in (0, number):
                save_checkpoint(step, state, save_checkpoint_path=folder / name, group=group)
                assert load_checkpoint(folder / name, state, group=group).saved_step == step
            else:
                with pytest.raises(InvalidArgumentError, match="not in the given group"):
                    load_checkpoint(folder / name, state, group=group)


def test_one_rank_saves_with_two_groups(on_four_ranks):
    on_four_ranks(overlapping_groups)


@pytest.mark.parametrize("group", [3, [0, 1], object()])
def test_anything_else_is_refused_as_a_group(root, group):
    with pytest.raises(InvalidArgumentError, match="group must be a PyTorch process group"):
        Checkpointer(root, group=group)
