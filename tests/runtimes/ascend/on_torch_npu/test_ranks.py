"""FSDP2 on several stand-in cards, connected by HCCL, and the selftest under torchrun."""

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

from mindformers_ckpt import Checkpointer, open_checkpoint
from tests.runtimes.ascend.stand_in import cpu_kernels  # noqa: F401
from tests.runtimes.ascend.stand_in.controls import card
from tests.runtimes.pytorch.launching import torchrun
from tests.runtimes.pytorch.models import network, raw_bytes, train
from tests.runtimes.pytorch.processes import on_ranks

WIDTH = 1536  # a quarter of such a weight is still large enough to overlap


def sharded_job(rank, mesh_shape, seed):
    torch.npu.set_device(rank)
    torch.manual_seed(seed)
    mesh = distributed.init_device_mesh("npu", mesh_shape, mesh_dim_names=("replicate", "shard")[-len(mesh_shape) :])
    model = fully_shard(network("npu", WIDTH), mesh=mesh)
    return model, torch.optim.AdamW(model.parameters())


def whole_weights(model):
    return {name: raw_bytes(weight.full_tensor()) for name, weight in model.named_parameters()}


def train_and_resume(rank, root):
    """Returns the weights of step 2."""
    first, second = sharded_job(rank, (2,), 0), sharded_job(rank, (2,), 1)
    train(*first, steps=2)
    weights = whole_weights(first[0])
    with Checkpointer(root, local=root.with_name("memory"), overlap=True) as ckpt:
        ckpt.save(2, *first)
        losses = train(*first, steps=2)
    with Checkpointer(root, local=root.with_name("memory")) as ckpt:
        report = ckpt.resume(*second)
    assert report.step == 2 and report.rng_restored
    assert train(*second, steps=2) == losses and whole_weights(second[0]) == whole_weights(first[0])
    assert card.opened() == [rank]
    return weights


def resume_with_replicas(rank, root):
    job = sharded_job(rank, (2, 2), 2)
    with Checkpointer(root) as ckpt:
        assert ckpt.resume(*job, balanced=True).step == 2
    assert card.opened() == [rank]
    return whole_weights(job[0])


def test_fsdp2_resumes_bit_for_bit_and_on_more_ranks(root):
    saved = on_ranks(2, "hccl", train_and_resume, root)[0]
    assert all(open_checkpoint(root).read(name).tobytes() == data for name, data in saved.items())
    assert on_ranks(4, "hccl", resume_with_replicas, root) == [saved] * 4


def test_the_selftest_passes_on_two_ranks(root):
    output = torchrun(2, "-m", "mindformers_ckpt.selftest", root, "--megabytes", 8)
    for line in ("on npu, 2 rank(s)", "Pinned copies: yes", "Overlapped copies: yes", "Everything works"):
        assert line in output
