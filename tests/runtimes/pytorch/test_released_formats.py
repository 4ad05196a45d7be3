"""A checkpoint that a released version wrote under PyTorch. It is never written again, and must always open."""

import shutil

import pytest
import torch
from torch import nn

from mindformers_ckpt import Checkpointer, MismatchError, load_checkpoint, offline
from tests.runtimes.pytorch.models import resume
from tests.support.paths import DATA

FORMAT_2 = DATA / "format_2" / "pytorch"


def job(steps):
    """Its gradients are given, and all its values are exact in binary, so they are the same on any machine."""
    model = nn.ParameterDict({"weight": torch.arange(6.0).reshape(2, 3), "bias": torch.ones(2, dtype=torch.bfloat16)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    for _ in range(steps):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        scheduler.step()
    return model, optimizer, {"scheduler": scheduler}


def test_format_2_resumes_whole(root):
    shutil.copytree(FORMAT_2, root)
    (model, optimizer, extra), (trained, stepped, _) = job(steps=0), job(steps=2)
    report = resume(root, model, optimizer, extra=extra)
    assert (report.step, extra["scheduler"].last_epoch, optimizer.param_groups[0]["lr"]) == (2, 2, 0.125)
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], stepped.state_dict()["state"], rtol=0, atol=0)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize(("stored", "loaded"), [(torch.neg, torch.neg), (torch.t, torch.t), (torch.Tensor.half,) * 2])
def test_format_2_has_the_parameters_themselves_whatever_the_hooks_give(stored, loaded, root):
    shutil.copytree(FORMAT_2, root)
    (model, optimizer, extra), (trained, _, _) = job(steps=0), job(steps=2)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(weight=stored(state["weight"]).clone()))
    model.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(weight=loaded(state["weight"])))
    resume(root, model, optimizer, extra=extra)
    assert torch.equal(model["weight"], trained["weight"])


def test_a_rewritten_step_of_format_2_still_has_the_parameters_themselves(root):
    offline.reshard(FORMAT_2, root)
    (model, optimizer, extra), (trained, _, _) = job(steps=0), job(steps=2)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(weight=-state["weight"]))
    model.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(weight=-state["weight"]))
    resume(root, model, optimizer, extra=extra)
    assert torch.equal(model["weight"], trained["weight"])


def test_format_2_is_not_averaged_with_what_the_hooks_give(root, tmp_path):
    (model, _, _), (trained, _, _) = job(steps=0), job(steps=2)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(weight=-state["weight"]))
    model.register_load_state_dict_pre_hook(lambda _, state, *__: state.update(weight=-state["weight"]))
    load_checkpoint(FORMAT_2, model)
    with Checkpointer(root) as checkpointer:
        checkpointer.save(2, model)
        checkpointer.save(3, model)
    with pytest.raises(MismatchError, match=r"format 2.*save it again"):
        offline.average(root, tmp_path / "mixed", steps=[FORMAT_2 / "iteration_00000002", 3])
    offline.reshard(FORMAT_2, tmp_path / "copy")
    old = [folder / "iteration_00000002" for folder in (FORMAT_2, tmp_path / "copy")]
    for name, steps in {"saved again": [2, 3], "both old": old}.items():
        offline.average(root, tmp_path / name, steps=steps)
        model["weight"].data.zero_()
        load_checkpoint(tmp_path / name, model)
        assert torch.equal(model["weight"], trained["weight"])
