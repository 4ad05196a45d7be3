"""Following the advice in the PyTorch runtime's errors works."""

import pytest
import torch
from torch import nn, optim

from mindformers_ckpt import CheckpointError
from tests.pytorch.models import assert_same, resume, save, train


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


class Wrapping(optim.SGD):
    def __init__(self, inner):
        super().__init__(inner.param_groups)
        self.inner = inner

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


def test_a_module_with_extra_state_is_saved_as_its_tensors_and_extra(root):
    model, fresh = Counting(2, 2), Counting(2, 2)
    model.count = 3
    with pytest.raises(CheckpointError, match="Pass a mapping of names to its tensors as the stage"):
        save(root, 1, model)
    save(root, 1, dict(model.named_parameters()), extra={"count": model.get_extra_state()})
    fresh.set_extra_state(resume(root, dict(fresh.named_parameters())).extra["count"])
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "remedy", [lambda outer: {"optimizer": outer.inner}, lambda outer: {"extra": {"optimizer": outer}}]
)
def test_an_optimizer_with_a_format_of_its_own_is_unwrapped_or_goes_in_extra(root, remedy):
    (model, outer), (fresh, fresh_outer) = ((m := nn.Linear(2, 2), Wrapping(optim.Adam(m.parameters()))) for _ in "ab")
    train(model, outer.inner)
    with pytest.raises(CheckpointError, match="Pass the optimizers that it wraps, or"):
        save(root, 1, model, outer)
    save(root, 1, model, **remedy(outer))
    resume(root, fresh, **remedy(fresh_outer))
    assert_same(fresh_outer.state_dict()["state"], outer.state_dict()["state"])


def test_an_optimizer_of_two_stages_is_saved_with_both(root):
    stages = [nn.ModuleDict({name: nn.Linear(2, 2)}) for name in "ab"]
    optimizer = optim.Adam(nn.ModuleList(stages).parameters())
    with pytest.raises(CheckpointError, match="Pass every stage"):
        save(root, 1, stages[0], optimizer)
    save(root, 1, stages, optimizer)
    assert resume(root, stages, optimizer).step == 1


@pytest.mark.parametrize(("is_grouped", "options", "rate"), [(True, {}, 0.25), (False, {"exclude": "settings_*"}, 1)])
def test_rates_that_have_moved_apart_get_their_groups_back_or_are_left_out(root, is_grouped, options, rate):
    def optimizer_of(model, is_grouped):
        return optim.SGD([{"params": [one]} for one in model.parameters()] if is_grouped else model.parameters(), 1.0)

    optimizer = optimizer_of(model := nn.Linear(2, 2), True)
    save(root, 1, model, optimizer)
    optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = 0.25, 0.5
    save(root, 2, model, optimizer)
    with pytest.raises(CheckpointError, match=r"Give them groups of their own, or pass exclude='settings_\*'"):
        resume(root, model, optimizer_of(model, False))
    resume(root, model, optimizer := optimizer_of(model, is_grouped), **options)
    assert optimizer.param_groups[0]["lr"] == rate


def test_a_model_on_the_meta_device_loads_after_to_empty(root):
    save(root, 1, model := nn.Linear(2, 2))
    with torch.device("meta"):
        fresh = nn.Linear(2, 2)
    with pytest.raises(CheckpointError, match=r"call to_empty\(\) first"):
        resume(root, fresh)
    resume(root, fresh.to_empty(device="cpu"))
    assert_same(fresh.state_dict(), model.state_dict())
