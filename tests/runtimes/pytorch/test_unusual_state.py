"""State that is easy to drop or to mix up."""

import torch
from torch import nn

from mindformers_ckpt import Checkpointer


def round_trip(root, saved, fresh, **extra):
    with Checkpointer(root) as ckpt:
        ckpt.save(1, *saved, extra={key: pair[0] for key, pair in extra.items()})
        ckpt.resume(*fresh, extra={key: pair[1] for key, pair in extra.items()})


def test_views_that_start_at_one_address_come_back(tmp_path):
    def build():
        whole = torch.randn(4, 4)
        return {"part": whole[:2], "whole": whole, "transposed": whole.t()}

    saved, fresh = build(), build()
    round_trip(tmp_path, [saved], [fresh])
    assert torch.equal(fresh["whole"], saved["whole"])


def test_a_scheduler_follows_groups_that_were_reordered(tmp_path):
    def build(order):
        model = nn.Linear(2, 2)
        groups = [{"params": [model.weight], "lr": 0.1}, {"params": [model.bias], "lr": 0.001}]
        optimizer = torch.optim.SGD(groups[::order])
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    saved, fresh = build(1), build(-1)
    round_trip(tmp_path, saved[:2], fresh[:2], scheduler=(saved[2], fresh[2]))
    fresh[1].step()
    fresh[2].step()
    assert [group["lr"] for group in fresh[1].param_groups] == [0.0005, 0.05]


def test_a_rate_that_the_loop_decayed_carries_on_in_an_optimizer_with_no_state(tmp_path):
    model = nn.Linear(2, 2)
    saved, fresh = (torch.optim.SGD(model.parameters(), lr=0.1) for _ in range(2))
    saved.param_groups[0]["lr"] = 0.01
    round_trip(tmp_path, [model, saved], [model, fresh])
    assert fresh.param_groups[0]["lr"] == 0.01


def test_a_rollback_within_one_process_takes_a_scheduled_momentum_back(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    extra = {"scheduler": torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=2)}
    with Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, model, optimizer, extra=extra)
        optimizer.step()
        extra["scheduler"].step()
        assert optimizer.param_groups[0]["momentum"] < 0.9
        ckpt.resume(model, optimizer, extra=extra)
    assert optimizer.param_groups[0]["momentum"] == 0.9
