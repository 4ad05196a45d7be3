"""Tensor subclasses that can be flattened: torchao's low-bit optimizer state, and weights of several tensors."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor

from mindformers_ckpt import open_checkpoint
from tests.runtimes.pytorch.models import assert_same, resume, save
from tests.runtimes.pytorch.parts import like, whole
from tests.runtimes.pytorch.processes import on_ranks

pytest.importorskip("torchao")

KINDS = ["AdamW8bit", "AdamW4bit", "AdamWFp8"]


def job(kind, layout=None):
    """The second weight's shards are whole blocks on two ranks, and not on three."""
    import torchao.optim

    model = nn.ParameterDict({"a": torch.randn(96, 256), "b": torch.randn(128, 64), "small": torch.randn(6, 2)})
    if layout:
        mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
        for name, weight in model.items():
            model[name] = nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(layout == "columns")]))
    return model, getattr(torchao.optim, kind)(model.parameters(), lr=0.01)


def train(model, optimizer, steps):
    for step in steps:
        for weight in model.parameters():
            weight.grad = like(weight, torch.randn(weight.shape, generator=torch.Generator().manual_seed(step)))
        with torch.compiler.set_stance("force_eager"):  # the step compiles itself, which takes minutes
            optimizer.step()
    return {name: whole(weight) for name, weight in model.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_low_bit_state_carries_on_bit_for_bit(root, kind):
    first, second = job(kind), job(kind)
    train(*first, range(2))
    save(root, 2, *first)
    resume(root, *second)
    assert type(second[1].state[second[0]["a"]]["exp_avg"]) is type(first[1].state[first[0]["a"]]["exp_avg"])
    assert_same(train(*second, [2, 3]), train(*first, [2, 3]))
    assert open_checkpoint(root).tensors["exp_avg:codes.a"].nbytes <= 96 * 256


def save_sharded(_, folder):
    ahead = {}
    for kind in KINDS:
        for layout in ("rows", "columns"):
            first, second = job(kind, layout), job(kind, layout)
            train(*first, range(2))
            save(folder / kind / layout, 2, *first)
            resume(folder / kind / layout, *second)
            ahead[kind, layout] = train(*first, [2])
            assert_same(train(*second, [2]), ahead[kind, layout])
    if distributed.get_rank() == 0:
        torch.save(ahead, folder / "ahead.pt")


def resume_elsewhere(_, folder, own_layout):
    """Blocks of rows stay as they are. Others are quantized anew, which moves an update by a small part of the rate."""
    for (kind, layout), right in torch.load(folder / "ahead.pt").items():
        resume(folder / kind / layout, *(other := job(kind, own_layout)))
        save(folder / kind / f"{layout} to {own_layout}", 2, *other)
        weights = train(*other, [2])
        assert all((weights[name] - right[name]).abs().mean() < 0.001 for name in right), (kind, layout)
        if layout == "rows":
            torch.testing.assert_close(weights, right, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_low_bit_state_reshards(tmp_path):
    on_ranks(2, "gloo", save_sharded, tmp_path)
    on_ranks(3, "gloo", resume_elsewhere, tmp_path, "rows")
    resume_elsewhere(0, tmp_path, None)


def paired(is_sharded):
    model = nn.Module()
    model.weight = nn.Parameter(TwoTensor(torch.randn(6, 2), torch.randn(6, 2)))
    return fully_shard(model, mesh=distributed.init_device_mesh("cpu", (2,))) if is_sharded else model


def load_paired(rank, root):
    resume(root, model := paired(is_sharded=True))
    return model.weight._local_tensor.b.tolist()


@pytest.mark.slow
def test_a_weight_of_several_tensors_reshards(root):
    save(root, 1, model := paired(is_sharded=False))
    assert open_checkpoint(root).names() == ["weight.a", "weight.b"]
    assert [row for part in on_ranks(2, "gloo", load_paired, root) for row in part] == model.weight.b.tolist()


def test_quantized_weights_come_back(root):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    saved, fresh = (nn.Sequential(nn.Linear(32, 16)) for _ in range(2))
    for model in (saved, fresh):
        quantize_(model, Int8WeightOnlyConfig())
    save(root, 1, saved)
    resume(root, fresh)
    assert_same(fresh(torch.eye(32)), saved(torch.eye(32)))
