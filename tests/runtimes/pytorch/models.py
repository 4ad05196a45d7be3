"""Small models, a training step, and exact comparisons."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from mindformers_ckpt import Checkpointer

CARD = "npu" if hasattr(torch, "npu") else "cuda"
needs_card = pytest.mark.skipif(not torch.get_device_module(CARD).is_available(), reason="there is no card")


def network(device="cpu", width=8):
    layers = nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, width)
    return nn.Sequential(*layers).to(device)


def train(model, optimizers, steps=1, schedulers=()):
    """Return the losses. The data and the dropout both come from the default generator."""
    weight, losses = next(model.parameters()), []
    for _ in range(steps):
        loss = model(torch.randn(4, weight.shape[1], device=weight.device, dtype=weight.dtype)).square().mean()
        loss.backward()
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            optimizer.step()
            optimizer.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
        losses.append(loss.item())
    return losses


def save(root, step, *arguments, **options):
    with Checkpointer(root, overwrite=True) as ckpt:
        return ckpt.save(step, *arguments, **options).wait()


def resume(root, *arguments, **options):
    with Checkpointer(root) as ckpt:
        return ckpt.resume(*arguments, **options)


def trains_on(root, saved, fresh):
    """Whether `fresh` carries on as `saved` does. Each is a model and its optimizer."""
    train(*saved, 2)
    save(root, 2, *saved)
    losses = train(*saved, 3)
    resume(root, *fresh)
    return train(*fresh, 3) == losses


def raw_bytes(tensor):
    return (
        tensor.detach().cpu().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).numpy().tobytes()
    )


def assert_same(actual, expected):
    if CARD == "npu":  # its stand-in cannot compare
        actual, expected = tree_map_only(torch.Tensor, torch.Tensor.cpu, (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
