"""Several ranks under NCCL, each on a card of its own."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from mindformers_ckpt import Checkpointer, load_checkpoint, mark_sharded, open_checkpoint
from tests.runtimes.cuda.support import MB, mistakes, needs_cards, opened_cards
from tests.runtimes.pytorch.models import assert_same, train
from tests.runtimes.pytorch.processes import on_ranks
from tests.support.paths import REPO
from tests.support.processes import environment, free_port

WIDTH = 1536  # a quarter of a weight is large enough to overlap


def sharded_job(mesh, seed, offloads=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, 7))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy() if offloads else OffloadPolicy())
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def whole_state(model, optimizer):
    tensors = dict(model.named_parameters())
    tensors |= {f"exp_avg.{name}": optimizer.state[weight]["exp_avg"] for name, weight in tensors.items()}
    return {name: tensor.detach().cuda().full_tensor().cpu() for name, tensor in tensors.items()}


def train_and_resume(rank, folder, offloads):
    torch.cuda.set_device(rank)
    size = torch.distributed.get_world_size()
    mesh = init_device_mesh("cuda", (size,))
    job = sharded_job(mesh, 1, offloads)
    with Checkpointer(folder / "root", local=folder / "local", overlap=True) as ckpt:
        train(*job)
        ckpt.prepare(*job)
        expected = whole_state(*job)
        ckpt.save(1, *job)
        losses = train(*job, steps=2)
    with Checkpointer(folder / "root") as ckpt:
        assert ckpt.resume(*(fresh := sharded_job(mesh, 2, offloads))).rng_restored
    assert train(*fresh, steps=2) == losses

    hybrid = init_device_mesh("cuda", (2, size // 2), mesh_dim_names=("replicate", "shard"))
    load_checkpoint(folder / "root", *(fresh := sharded_job(hybrid, 3)), balanced=True)
    assert_same(whole_state(*fresh), expected)
    return opened_cards(), mistakes()


@pytest.mark.parametrize(
    ("ranks", "binds_card", "offloads"),
    [pytest.param(4, True, False, marks=needs_cards(4)), pytest.param(2, False, True, marks=needs_cards(2))],
)
def test_fsdp_carries_on_bit_for_bit_and_loads_balanced_as_hsdp(tmp_path, ranks, binds_card, offloads):
    results = on_ranks(ranks, "nccl", train_and_resume, tmp_path, offloads, binds_card=binds_card)
    assert results == [([rank], 0) for rank in range(ranks)]


def card_memory_for_replicas(rank, root):
    """With no `set_device`. Return the most card memory that a save and a balanced load take."""
    card, peaks = torch.device("cuda", rank), []
    shapes = [(64, 64, 3, 3)] * 40 + [(80, 64, 64, 64)]

    def replicas(scale):
        tensors = (torch.full(shape, scale, device=card).to(memory_format=torch.channels_last) for shape in shapes)
        return {str(n): mark_sharded(tensor, tensor.shape, (2,), (-1,) * 4) for n, tensor in enumerate(tensors)}

    saved, fresh = replicas(1.0), replicas(0.0)
    with Checkpointer(root) as ckpt:
        for call in (lambda: ckpt.save(1, saved).wait(), lambda: ckpt.resume(fresh, balanced=True)):
            torch.cuda.reset_peak_memory_stats(card)
            call()
            peaks.append(torch.cuda.max_memory_allocated(card) - torch.cuda.memory_allocated(card))
    assert all(bool((tensor == 1).all()) for tensor in fresh.values())
    assert (opened_cards(), mistakes()) == ([rank], 0)
    return peaks


@needs_cards(2)
def test_strided_replicas_are_compared_and_passed_on_in_little_card_memory(root):
    for saving, loading in on_ranks(2, "nccl", card_memory_for_replicas, root):
        assert saving <= 16 * MB and loading <= 32 * MB
    assert (open_checkpoint(root).read("40") == 1).all()


@needs_cards(2)
def test_the_selftest_finds_pinned_and_overlapped_copies_under_torchrun(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    selftest = ["-m", "mindformers_ckpt.selftest", tmp_path, "--megabytes=8"]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", *selftest]
    done = subprocess.run(command, cwd=REPO, env=environment(NCCL_SOCKET_IFNAME="lo"), capture_output=True, text=True)
    assert done.returncode == 0 and "stand-in card" not in done.stderr, done.stdout + done.stderr
    for line in ("on cuda", "Pinned copies: yes", "Overlapped copies: yes", "Everything works"):
        assert line in done.stdout
