"""Optimizers, and what goes round them: schedulers, scalers, loaders and generators."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from mindformers_ckpt import Checkpointer, MismatchError
from mindformers_ckpt.offline.resharding import reshard
from mindformers_ckpt.offline.target import LayoutRule, TargetLayout
from tests.runtimes.pytorch.models import assert_same, network, resume, save, train


class Counting(optim.Optimizer):
    """Keeps plain numbers for each weight and in each group, as several published optimizers do."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1, "distance": 1.0})

    def step(self):
        for group in self.param_groups:
            group["distance"] *= 0.9
            group["k"] = group.get("k", 0) + 1
            for weight in group["params"]:
                count = self.state[weight]["step"] = self.state[weight].get("step", 0) + 1
                weight.data -= weight.grad * group["lr"] * group["distance"] / (count + group["k"])


OPTIMIZERS = {
    **{name: getattr(optim, name) for name in ("AdamW", "NAdam", "RAdam", "ASGD", "Adagrad", "Adafactor", "Rprop")},
    "amsgrad": partial(optim.Adam, amsgrad=True),
    "fused": partial(optim.AdamW, fused=True),
    "tensor rate": partial(optim.AdamW, lr=torch.tensor(0.01), foreach=False),
    "momentum": partial(optim.SGD, momentum=0.9),
    "stateless": optim.SGD,
    "numbers": Counting,
}


def job(make, device="cpu"):
    model = network(device)
    return model, make(model.parameters())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_one_that_never_stepped_carries_on_bit_for_bit(root, device, kind):
    first, second = job(OPTIMIZERS[kind], device), job(OPTIMIZERS[kind], device)
    train(*first, steps=3)
    save(root, 3, *first)
    losses = train(*first, steps=3)
    second[1].register_step_pre_hook(lambda *_: steps.append(1))
    steps = []
    report = resume(root, *second)
    assert report.rng_restored and not (steps or report.missing or report.unexpected)
    assert train(*second, steps=3) == losses
    assert_same(second[0].state_dict(), first[0].state_dict())


def test_going_back_to_step_0_takes_the_state_away(root):
    model, optimizer = job(optim.AdamW)
    save(root, 0, model, optimizer)
    losses = train(model, optimizer, steps=3)
    resume(root, model, optimizer)
    assert not optimizer.state and train(model, optimizer, steps=3) == losses


def test_a_damaged_step_falls_back_to_one_that_had_no_state_yet(root):
    model, optimizer = job(optim.AdamW)
    save(root, 0, model, optimizer)
    losses = train(model, optimizer, steps=2)
    with Checkpointer(root) as ckpt:
        ckpt.resume(*job(optim.AdamW))
        file = next(ckpt.save(2, model, optimizer).wait().glob("*-opt-*"))
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    fresh = job(optim.AdamW)
    assert resume(root, *fresh).step == 0
    assert not fresh[1].state and train(*fresh, steps=2) == losses


def test_state_and_moved_rates_follow_the_weights_into_other_optimizers(root):
    model, fresh = network(), network()
    by_stage = [optim.AdamW(part.parameters(), lr=0.1) for part in (model[:2], model[2:])]
    save(root / "start", 0, model, by_stage)
    by_stage[0].param_groups[0]["lr"], by_stage[1].param_groups[0]["lr"] = 0.01, 0.02
    train(model, by_stage, steps=2)
    save(root / "run", 2, [model[:2], model[2:]], by_stage)
    losses = train(model, by_stage, steps=2)
    with pytest.raises(MismatchError, match="in one group here"):
        resume(root / "run", fresh, optim.AdamW(fresh.parameters(), lr=0.1))
    joined = optim.AdamW([{"params": part.parameters()} for part in (fresh[3], fresh[1], fresh[0])], lr=0.1)
    assert resume(root / "run", fresh, joined).learning_rates["learning_rate.3.weight"] == (0.1, 0.02)
    assert train(fresh, joined, steps=2) == losses


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_setting_that_the_job_changes_stands(root, is_moved):
    model, optimizer = job(partial(optim.AdamW, lr=0.1))
    train(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.05 if is_moved else 0.1
    save(root, 1, model, optimizer)
    changed, same = job(partial(optim.AdamW, lr=0.3, weight_decay=0.5)), job(partial(optim.AdamW, lr=0.1))
    assert resume(root, *changed).kept_learning_rates["weight_decay.0.bias"] == (0.5, 0.01)
    assert [changed[1].param_groups[0][key] for key in ("lr", "weight_decay")] == [0.3, 0.5]
    resume(root, *same)
    assert same[1].param_groups[0]["lr"] == (0.05 if is_moved else 0.1)


SCHEDULERS = {
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=9),
    "one cycle, which moves the betas": partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 9),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 2])], [4]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_schedulers_carry_on_with_other_numbers_of_optimizers_and_groups(root, kind):
    model, fresh = network(), network()
    by_stage = [optim.AdamW(part.parameters(), lr=0.1) for part in (model[:2], model[2:])]
    schedulers = list(map(SCHEDULERS[kind], by_stage))
    train(model, by_stage, 3, schedulers)
    save(root, 3, model, by_stage, extra={"schedulers": schedulers})
    losses = train(model, by_stage, 5, schedulers)
    joined = optim.AdamW([{"params": [weight]} for weight in fresh.parameters()], lr=0.1)
    resume(root, fresh, joined, extra={"schedulers": (own := [SCHEDULERS[kind](joined)])})
    assert len(own) == 1 and train(fresh, joined, 5, own) == losses


def test_a_rate_that_a_plateau_lowered_carries_on(root):
    first, second = job(partial(optim.SGD, lr=0.1)), job(partial(optim.SGD, lr=0.7))
    schedulers = [lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0) for _, optimizer in (first, second)]
    for loss in (1, 2):
        schedulers[0].step(loss)
    save(root, 2, *first, extra={"scheduler": schedulers[0]})
    resume(root, *second, extra={"scheduler": schedulers[1]})
    schedulers[1].step(3)
    assert second[1].param_groups[0]["lr"] == 0.025


def test_a_scaler_a_generator_and_an_average_come_back(root, device):
    def objects():
        scaler, generator = torch.amp.GradScaler(device, growth_interval=2), torch.Generator(device)
        return {"scaler": scaler, "generator": generator, "average": network(device)}

    (model, optimizer), first, second = job(optim.AdamW, device), objects(), objects()
    for _ in range(3):
        batch = torch.randn(4, 8, device=device, generator=first["generator"])
        first["scaler"].scale(model(batch).mean()).backward()
        first["scaler"].step(optimizer)
        first["scaler"].update()
    save(root, 3, model, optimizer, extra=first)
    resume(root, *job(optim.AdamW, device), extra=second)
    assert second["scaler"].state_dict() == first["scaler"].state_dict() != objects()["scaler"].state_dict()
    assert_same(*(torch.rand(3, device=device, generator=one["generator"]) for one in (first, second)))
    assert_same(second["average"].state_dict(), first["average"].state_dict())


def test_a_stateful_loader_carries_on_within_its_shuffle(root):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    first, second = (loaders.StatefulDataLoader(range(40), batch_size=4, shuffle=True) for _ in range(2))
    batches = iter(first)
    next(batches)
    save(root, 1, network(), extra={"loader": first})
    resume(root, network(), extra={"loader": second})
    assert_same(list(second), list(batches))


def test_tied_weights_and_their_state_load_into_separate_stages_and_back(root):
    def tied():
        model = network()
        model[3].weight = model[0].weight
        return model, optim.AdamW(model.parameters())

    first, apart, last = tied(), job(optim.AdamW), tied()
    train(*first, steps=2)
    save(root / "tied", 2, *first)
    resume(root / "tied", *apart)
    assert_same(apart[1].state[apart[0][3].weight], first[1].state[first[0][0].weight])
    save(root / "apart", 2, *apart)
    losses = train(*first, steps=2)
    resume(root / "apart", *last)
    assert train(*last, steps=2) == losses


def test_load_options_reach_the_state(root):
    model, optimizer = job(optim.AdamW)
    train(model, optimizer)
    save(root, 1, model, optimizer)
    renamed = nn.ModuleDict({"body": network()[0].bfloat16(), "3": nn.Linear(8, 2)})
    fresh = optim.AdamW(renamed.parameters())
    resume(root, renamed, fresh, rename={"0": "body"}, exclude=["1.*", "3.*"], cast=True)
    assert len(fresh.state) == 2
    assert_same(fresh.state[renamed.body.weight]["exp_avg"], optimizer.state[model[0].weight]["exp_avg"].bfloat16())
    resume(root, *(other := job(optim.AdamW)), weights_only=True)
    assert not other[1].state


def test_an_offline_reshard_still_resumes(root):
    first, second = job(Counting), job(Counting)
    train(*first, steps=2)
    save(root / "run", 2, *first)
    reshard(root / "run", root / "out", layout=TargetLayout(tp=2, rules=(LayoutRule("*.weight", {"tp": 0}),)))
    assert resume(root / "out", *second).other_runtime is None
    assert second[1].state_dict() == first[1].state_dict()


@pytest.mark.parametrize(
    ("saved", "wanted", "message"),
    [
        (OPTIMIZERS["momentum"], optim.AdamW, "lacks 'settings_Adam.0.weight'"),
        (optim.Adam, OPTIMIZERS["amsgrad"], "lacks 'max_exp_avg_sq.0.weight'"),
        (lambda _: None, optim.AdamW, "holds no optimizer state"),
    ],
)
def test_state_that_does_not_fit_is_refused_before_anything_changes(root, saved, wanted, message):
    (model, optimizer), fresh = job(saved), job(wanted)
    train(model, optimizer or [])
    save(root, 1, model, optimizer)
    before = fresh[0][0].weight.clone()
    with pytest.raises(MismatchError, match=message):
        resume(root, *fresh)
    assert not fresh[1].state and torch.equal(fresh[0][0].weight, before)
