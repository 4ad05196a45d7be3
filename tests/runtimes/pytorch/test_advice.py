"""Following the advice in the PyTorch runtime's errors works."""

from importlib import import_module

import numpy as np
import pytest
import torch
from torch import nn, optim

from mindformers_ckpt import Checkpointer, CheckpointError, mark_padded
from tests.runtimes.pytorch.models import resume, save, train, trains_on
from tests.runtimes.pytorch.parts import Fused, WithHistory, with_hooks
from tests.runtimes.pytorch.processes import in_fresh_process


def with_adam(model):
    return model, optim.Adam(model.parameters())


def test_an_optimizer_of_two_stages_is_saved_with_both(root):
    def job():
        first, second = nn.Linear(2, 2), nn.Linear(2, 2)
        return [nn.ModuleDict({"a": first}), nn.ModuleDict({"b": second})], *with_adam(nn.Sequential(first, second))

    (stages, model, optimizer), (fresh_stages, *fresh) = job(), job()
    train(model, optimizer, 2)
    with pytest.raises(CheckpointError, match="Pass every stage"):
        save(root, 2, stages[0], optimizer)
    save(root, 2, stages, optimizer)
    losses = train(model, optimizer, 3)
    resume(root, fresh_stages, fresh[1])
    assert train(*fresh, 3) == losses


@pytest.mark.parametrize(("is_grouped", "options"), [(True, {}), (False, {"exclude": "settings_*"})])
def test_rates_that_have_moved_apart_get_their_groups_back_or_are_left_out(root, is_grouped, options):
    def job(is_grouped):
        weights = (model := nn.Linear(2, 2)).parameters()
        return model, optim.Adam([{"params": [one]} for one in weights] if is_grouped else weights, 0.1)

    groups = (saved := job(True))[1].param_groups
    save(root, 0, *saved)
    groups[0]["lr"], groups[1]["lr"] = 0.25, 0.5
    train(*saved, 2)
    save(root, 2, *saved)
    if not is_grouped:
        groups[0]["lr"] = groups[1]["lr"] = 0.1
    losses = train(*saved, 3)
    with pytest.raises(CheckpointError, match=r"Give them groups of their own, or pass exclude='settings_\*'"):
        resume(root, *job(False))
    resume(root, *(fresh := job(is_grouped)), **options)
    assert train(*fresh, 3) == losses


def test_a_model_on_the_meta_device_loads_after_to_empty(root):
    save(root, 0, *(saved := with_adam(nn.Linear(2, 2))))
    with pytest.raises(CheckpointError, match=r"call to_empty\(\) first"):
        resume(root, fresh := nn.Linear(2, 2, device="meta"))
    assert trains_on(root, saved, with_adam(fresh.to_empty(device="cpu")))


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


def conjugated(mask):
    return torch.complex(mask, mask).conj()


def nested(mask):
    return torch.nested.nested_tensor([mask[:1], mask[1:]])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("advice", "refused", "accepted"),
    [
        ("Give it __tensor_flatten__", Opaque, Flattenable),
        ("call to_dense", torch.Tensor.to_sparse, lambda mask: mask.to_sparse().to_dense()),
        ("call clone", conjugated, lambda mask: conjugated(mask).clone()),
        ("call clone", lambda mask: conjugated(mask).imag, lambda mask: conjugated(mask).imag.clone()),
        ("call to_padded_tensor", nested, lambda mask: nested(mask).to_padded_tensor(0.0)),
        ("as view_as_real gives", lambda mask: mask.cdouble(), lambda mask: torch.view_as_real(mask.cdouble())),
    ],
)
def test_a_buffer_that_is_refused_is_saved_in_the_advised_form(root, advice, refused, accepted):
    def job(form):
        model = nn.Linear(4, 4)
        model.register_buffer("mask", form(torch.rand(4)))
        model.register_forward_hook(lambda module, _, output: output * module.mask.sum().abs())
        return with_adam(model)

    with pytest.raises(CheckpointError, match=advice):
        save(root, 1, *job(refused))
    assert trains_on(root, job(accepted), job(accepted))


def test_a_jagged_buffer_is_saved_as_its_inner_tensors(root):
    def job(cut):
        model = nn.Linear(4, 4)
        model.register_buffer("rows", torch.nested.nested_tensor_from_jagged(torch.rand(4), torch.tensor([0, cut, 4])))
        model.register_forward_hook(lambda module, _, output: output * module.rows.unbind()[0].sum())
        return with_adam(model)

    assert trains_on(root, job(1), job(3))


def test_a_lazy_module_is_saved_after_its_first_call_and_loads_before_it(root):
    saved, fresh = (with_adam(nn.Sequential(nn.LazyLinear(2))) for _ in range(2))
    with pytest.raises(CheckpointError, match="call its module once"):
        save(root, 1, *saved)
    saved[0](torch.ones(3))
    assert trains_on(root, saved, fresh)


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


def pair_of(first, second):
    """Imported late, so that a new process does not have the class until its first step."""
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(first, second)


def test_a_subclass_of_several_tensors_moves_from_extra_into_a_stage(root):
    def job():
        model = nn.Linear(4, 4)
        model.register_buffer("pair", pair_of(torch.rand(4), torch.rand(4)))
        model.register_forward_hook(lambda module, _, output: output * module.pair.a + module.pair.b)
        return with_adam(model)

    with pytest.raises(CheckpointError, match="keep it in a stage"):
        save(root, 1, nn.Linear(4, 4), extra={"pair": job()[0].pair})
    assert trains_on(root, job(), job())


class PairedMoments(optim.Optimizer):
    @torch.no_grad()
    def step(self, closure=None):
        for weight in self.param_groups[0]["params"]:
            if not (state := self.state[weight]):
                state["moments"] = pair_of(torch.zeros_like(weight), torch.ones_like(weight))
            weight -= 0.1 * state["moments"].a.lerp_(weight.grad, 0.5) / state["moments"].b.add_(weight.grad**2)


def with_paired_moments():
    return (model := nn.Linear(4, 4)), PairedMoments(model.parameters(), {})


def resume_after_the_import(root):
    with pytest.raises(CheckpointError, match="TwoTensor; import that class first"):
        resume(root, *(job := with_paired_moments()))
    import_module("torch.testing._internal.two_tensor")
    resume(root, *job)
    return train(*job, 3)


@pytest.mark.slow
def test_state_of_a_class_that_is_not_imported_loads_once_it_is(root):
    train(*(saved := with_paired_moments()), 2)
    save(root, 2, *saved)
    assert in_fresh_process(resume_after_the_import, root) == train(*saved, 3)


@pytest.mark.parametrize("given", [np.random.Generator(np.random.Philox(9)), None])
def test_a_generator_of_another_kind_gives_way_to_one_of_the_stored_kind(root, given):
    def train_with_noise(model, optimizer, noise):
        with model.register_forward_hook(lambda *call: call[2] + noise.random()):
            return train(model, optimizer, 3)

    saved, fresh = (with_adam(nn.Linear(4, 4)) for _ in range(2))
    train_with_noise(*saved, noise := np.random.Generator(np.random.Philox(1)))
    save(root, 3, *saved, extra={"noise": noise})
    losses = train_with_noise(*saved, noise)
    with pytest.raises(CheckpointError, match="with Philox there; build it with that one, or give None"):
        resume(root, *fresh, extra={"noise": np.random.default_rng()})
    report = resume(root, *fresh, extra={"noise": given})
    assert train_with_noise(*fresh, given or report.extra["noise"]) == losses


@pytest.mark.parametrize("options", [{"strict": False}, {"exclude": "_extra_state"}])
def test_extra_state_that_a_step_lacks_keeps_its_value(root, options):
    saved, fresh = with_adam(nn.Linear(3, 10, bias=False)), with_adam(WithHistory())
    train(*saved, 2)
    save(root, 2, *saved)
    scales = iter([3, 6, 10])  # as the history below goes on
    saved[0].register_forward_hook(lambda *call: call[2] * next(scales))
    losses = train(*saved, 3)
    fresh[0].history = [1]
    with pytest.raises(CheckpointError, match=r"lacks '_extra_state' \(see `rename`, `exclude` and strict=False"):
        resume(root, *fresh)
    resume(root, *fresh, **options)
    fresh[0].register_forward_hook(lambda module, _, output: output * module.advance())
    assert train(*fresh, 3) == losses


@pytest.mark.parametrize(("options", "count"), [({"differing_copies": "first"}, 5), ({"exclude": "SGD*"}, 9)])
def test_optimizers_that_differ_in_their_own_state_become_one(root, options, count):
    def job(counts):
        weights = list((model := nn.Linear(4, 4)).parameters())
        groups = [weights] if len(counts) == 1 else [[one] for one in weights]
        optimizers = [with_hooks(optim.SGD(group, 0.1, momentum=0.9)) for group in groups]
        for optimizer, own in zip(optimizers, counts, strict=True):
            optimizer.count = own
        return model, optimizers

    train(*(saved := job([3, 4])), 2)
    save(root, 2, *saved)
    saved[1][0].count = saved[1][1].count = count
    losses = train(*saved, 3)
    with pytest.raises(CheckpointError, match=r"exclude='SGD\*', or differing_copies"):
        resume(root, *job([9]))
    resume(root, *(fresh := job([9])), **options)
    assert train(*fresh, 3) == losses
