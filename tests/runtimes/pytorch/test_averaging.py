"""Averaging steps whose weights have master copies."""

import pytest
import torch
from torch import nn

from mindformers_ckpt import Checkpointer, MismatchError, load_checkpoint, offline, open_checkpoint

VALUES = torch.tensor([[1.001, 2.001], [3.001, 4.001]])


def save_two_steps(root, model):
    master = model["weight"].main_param = nn.Parameter(VALUES.clone())
    optimizer = torch.optim.AdamW([master])
    with Checkpointer(root) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, model, optimizer)


def test_the_mean_is_that_of_the_masters(root, tmp_path):
    save_two_steps(root, nn.ParameterDict({"weight": VALUES.bfloat16()}))
    offline.average(root, tmp_path / "mean", last=2, dtype="fp32")
    assert open_checkpoint(tmp_path / "mean").read("weight").tolist() == VALUES.tolist()


def test_a_master_does_not_stand_for_a_weight_that_a_hook_has_transformed(root, tmp_path):
    def build(values):
        model = nn.ParameterDict({"weight": values.bfloat16()})
        model.register_state_dict_post_hook(lambda _, state, *__: state.update(weight=state["weight"].t().contiguous()))
        model.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(weight=state["weight"].t()))
        return model

    save_two_steps(root, build(VALUES))
    offline.average(root, tmp_path / "mean", last=2)
    load_checkpoint(tmp_path / "mean", fresh := build(torch.zeros(2, 2)))
    assert torch.equal(fresh["weight"], VALUES.bfloat16())
    with pytest.raises(MismatchError, match="not laid out as its weight"):
        offline.average(root, tmp_path / "to train on", last=2, with_optimizer=True)
