"""Following the advice in the PyTorch runtime's errors works."""

import pytest
import torch
from torch import nn, optim

from mindformers_ckpt import Checkpointer, CheckpointError, mark_padded
from tests.pytorch.models import assert_same, resume, save, train
from tests.pytorch.parts import Fused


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


def trains_on(root, saved, fresh):
    """Whether `fresh` carries on as `saved` does. Each is a model and its optimizer."""
    train(*saved, 2)
    save(root, 2, *saved)
    losses = train(*saved, 2)
    resume(root, *fresh)
    return train(*fresh, 2) == losses


def with_adam(model):
    return model, optim.Adam(model.parameters())


def test_state_whose_storage_was_released_is_saved_once_it_is_back(root):
    train(*(saved := with_adam(nn.Linear(4, 4))))
    moment = saved[1].state[saved[0].weight]["exp_avg"]
    mirror = moment.clone()
    moment.untyped_storage().resize_(0)
    for call in (Checkpointer.prepare, Checkpointer.resume):
        with Checkpointer(root) as ckpt, pytest.raises(CheckpointError, match="bring it back before this call"):
            call(ckpt, *saved)
    moment.untyped_storage().resize_(mirror.nbytes)
    moment.copy_(mirror)
    assert trains_on(root, saved, with_adam(nn.Linear(4, 4)))


def test_masters_that_nothing_links_to_their_weights_are_saved_as_their_main_param(root):
    def job(is_linked):
        model = nn.Linear(4, 4, dtype=torch.bfloat16)
        masters = {weight: nn.Parameter(weight.detach().float()) for weight in model.parameters()}
        optimizer = optim.Adam(masters.values())
        for weight, master in masters.items():
            vars(weight).update({"main_param": master} if is_linked else {})
            weight.register_post_accumulate_grad_hook(lambda one: setattr(masters[one], "grad", one.grad.float()))
        optimizer.register_step_post_hook(lambda *_: [one.data.copy_(masters[one]) for one in masters])
        optimizer.zero_grad = model.zero_grad
        return model, optimizer

    with pytest.raises(CheckpointError, match="set it as its weight's `main_param`"):
        save(root, 1, *job(is_linked=False))
    assert trains_on(root, job(is_linked=True), job(is_linked=True))


class Opaque(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return function(*(getattr(one, "inner", one) for one in args), **kwargs or {})


class Flattenable(Opaque):
    def __tensor_flatten__(self):
        return ["inner"], None


@pytest.mark.parametrize(
    ("advice", "refused", "accepted"),
    [
        ("Give it __tensor_flatten__", Opaque, Flattenable),
        ("call to_dense", torch.Tensor.to_sparse, lambda mask: mask.to_sparse().to_dense()),
    ],
)
def test_a_buffer_that_is_refused_is_saved_in_the_advised_form(root, advice, refused, accepted):
    def job(form):
        model = nn.Linear(4, 4)
        model.register_buffer("mask", form(torch.rand(4)))
        model.register_forward_hook(lambda module, _, output: output * module.mask.clone())
        return with_adam(model)

    with pytest.raises(CheckpointError, match=advice):
        save(root, 1, *job(refused))
    assert trains_on(root, job(accepted), job(accepted))


def test_a_lazy_module_is_saved_after_its_first_call_and_loads_before_it(root):
    with pytest.raises(CheckpointError, match="call its module once"):
        save(root, 1, saved := nn.Sequential(nn.LazyLinear(2)))
    outputs = saved(torch.ones(3))
    save(root, 1, saved)
    resume(root, fresh := nn.Sequential(nn.LazyLinear(2)))
    assert_same(fresh(torch.ones(3)), outputs)


def test_a_weight_that_was_resized_after_its_mark_is_marked_again(root):
    def job():
        mark_padded((model := nn.Linear(4, 6, bias=False)).weight, 5)
        model.weight = nn.Parameter(torch.randn(8, 4))
        return with_adam(model)

    with pytest.raises(CheckpointError, match="mark it again"):
        save(root, 1, *(saved := job()))
    for model, _ in (saved, fresh := job()):
        mark_padded(model.weight, 7)
    assert trains_on(root, saved, fresh)


def test_entries_that_a_hook_makes_of_a_marked_weight_are_marked_too(root):
    def job(marks_entries):
        mark_padded((model := Fused()).weight, 10)
        if marks_entries:
            model.register_state_dict_post_hook(
                lambda _, entries, *__: [mark_padded(entries[k], 5) for k in "qk"] and None
            )
        return with_adam(model)

    with pytest.raises(CheckpointError, match="Mark the entries too"):
        save(root, 1, *job(marks_entries=False))
    assert trains_on(root, job(marks_entries=True), job(marks_entries=True))


def test_an_object_in_an_optimizers_state_is_stored_as_builtins(root):
    def job(note):
        model, optimizer = with_adam(nn.Linear(4, 4))
        optimizer.register_step_post_hook(lambda *_: optimizer.state[model.bias].update(note=note))
        return model, optimizer

    train(*(refused := job(range(2))))
    with pytest.raises(CheckpointError, match="Use builtins, arrays and tensors"):
        save(root, 1, *refused)
    assert trains_on(root, job([0, 1]), job([0, 1]))
