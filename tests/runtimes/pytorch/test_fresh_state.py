"""The memory that a load makes for an optimizer that has never stepped."""

import pytest
import torch
from torch import nn

from mindformers_ckpt import Checkpointer, DamagedCheckpointError, load_checkpoint


@pytest.fixture
def saved(root, monkeypatch):
    """A trained optimizer. From then on, memory that nothing has written to holds NaN."""
    model, optimizer = job()
    model(torch.ones(1, 8, 16, 16)).sum().backward()
    optimizer.step()
    with Checkpointer(root) as ckpt:
        ckpt.save(1, model, optimizer)
    empty_like = torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda *given, **named: empty_like(*given, **named).fill_(torch.nan))
    return optimizer.state[model.weight]


def job():
    model = nn.Conv2d(8, 129, 11, bias=False).to(memory_format=torch.channels_last)
    return model, torch.optim.AdamW(model.parameters())


def test_it_is_laid_out_like_the_weight_and_can_be_released(root, saved):
    model, optimizer = job()
    load_checkpoint(root, model, optimizer)
    moment = optimizer.state[model.weight]["exp_avg"]
    assert torch.equal(moment, saved["exp_avg"]) and moment.stride() == model.weight.stride()
    assert moment.untyped_storage().resize_(0).nbytes() == 0


def test_what_the_load_leaves_out_is_zero(root, saved):
    model, optimizer = job()
    load_checkpoint(root, model, optimizer, exclude="exp_avg.*")
    state = optimizer.state[model.weight]
    assert not state["exp_avg"].any() and torch.equal(state["exp_avg_sq"], saved["exp_avg_sq"])


def test_a_load_that_fails_hands_none_of_it_over(root, saved):
    largest = max(root.rglob("*.safetensors"), key=lambda file: file.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-4] + b"junk")
    model, optimizer = job()
    with pytest.raises(DamagedCheckpointError):
        load_checkpoint(root, model, optimizer)
    assert not optimizer.state
