"""A constant rate that the user changed stands, and one that training moves carries on."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.experimental import optim

from mindformers_ckpt import Checkpointer, load_checkpoint, offline, open_checkpoint, save_checkpoint
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from tests.support.ranks import run_ranks
from tests.support.tensors import cell_of, parameter

OPTIMIZERS = {
    "nn": lambda weights, rate: nn.AdamWeightDecay(weights, rate),
    "nn groups": lambda weights, rate: nn.AdamWeightDecay([{"params": [w], "lr": rate} for w in weights]),
    "nn groups with one rate": lambda weights, rate: nn.AdamWeightDecay([{"params": [w]} for w in weights], rate),
    "several": lambda weights, rate: [nn.AdamWeightDecay([w], rate) for w in weights],
    "torch-style": lambda weights, rate: optim.SGD(weights, lr=rate),
    "torch-style groups": lambda weights, rate: optim.SGD([{"params": [w]} for w in weights], lr=rate),
}


def job(make, rate):
    weights = [parameter(np.zeros(2, "f4"), name) for name in ("emb", "fc")]
    return cell_of(weights), make(weights, rate)


def rate_tensors(optimizer):
    if isinstance(optimizer, list):
        return [one.learning_rate for one in optimizer]
    if isinstance(optimizer, optim.Optimizer):
        return optimizer.lrs
    return optimizer.learning_rate if optimizer.is_group_lr else [optimizer.learning_rate]


def rates(optimizer):
    return {float(rate) for rate in rate_tensors(optimizer)}


def set_rates(optimizer, value):
    for rate in rate_tensors(optimizer):
        rate.set_data(ms.Tensor(value, ms.float32))


def through_checkpointer(root, step, stage, optimizer, train):
    with Checkpointer(root) as ckpt:
        ckpt.resume(stage, optimizer)
        train()
        ckpt.save(step, stage, optimizer)


def through_functions(root, step, stage, optimizer, train):
    if step > 1:
        load_checkpoint(root, stage, optimizer)
    else:
        save_checkpoint(0, stage, optimizer, save_checkpoint_path=root)
    train()
    save_checkpoint(step, stage, optimizer, save_checkpoint_path=root)


def through_callback(root, step, stage, optimizer, train):
    callback, state = CheckpointCallback(root, auto_resume=True), TrainerState()
    callback.on_train_begin(None, state, model=stage, optimizer=optimizer)
    train()
    state.global_step = step
    callback.on_train_end(None, state, model=stage, optimizer=optimizer)


@pytest.mark.parametrize("run", [through_checkpointer, through_functions, through_callback])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
@pytest.mark.parametrize(
    "starts",  # each: the configured rate, the rate that the run must start with, and the one that its loop sets
    [
        [(0.5, 0.5, None), (0.25, 0.25, None), (0.5, 0.5, None)],
        [(0.5, 0.5, 0.125), (0.5, 0.125, None), (0.5, 0.125, None), (0.25, 0.25, None), (0.25, 0.25, None)],
    ],
    ids=["constant", "set by hand"],
)
def test_the_rate_that_each_restart_begins_with(root, run, make, starts):
    for step, (configured, expected, by_hand) in enumerate(starts, 1):
        stage, optimizer = job(make, configured)

        def train(optimizer=optimizer, expected=expected, by_hand=by_hand):
            assert rates(optimizer) == {expected}
            if by_hand:
                set_rates(optimizer, by_hand)

        run(root, step, stage, optimizer, train)


@pytest.mark.parametrize(
    "make",
    [
        nn.Adam,
        lambda weights, rate: nn.Adam([{"params": [w], "lr": rate} for w in weights]),
        OPTIMIZERS["torch-style"],
    ],
)
@pytest.mark.parametrize(("configured", "expected"), [(0.5, 0.125), (0.25, 0.25)])
def test_a_rate_set_by_hand_before_the_library_first_saw_it(root, make, configured, expected):
    stage, optimizer = job(make, 0.5)
    set_rates(optimizer, 0.125)
    save_checkpoint(1, stage, optimizer, save_checkpoint_path=root)
    stage, optimizer = job(make, configured)
    load_checkpoint(root, stage, optimizer)
    assert rates(optimizer) == {expected}


def test_a_rate_that_moves_between_saves_carries_on_though_its_start_was_never_seen(root):
    stage, optimizer = job(OPTIMIZERS["nn"], 0.5)
    for step, rate in enumerate([0.25, 0.125]):
        set_rates(optimizer, rate)
        save_checkpoint(step, stage, optimizer, save_checkpoint_path=root)
    stage, optimizer = job(OPTIMIZERS["nn"], 0.5)
    load_checkpoint(root, stage, optimizer)
    assert rates(optimizer) == {0.125}


def test_a_rate_lowered_before_a_rollback_in_the_same_process_stands(root):
    stage, optimizer = job(OPTIMIZERS["nn"], 0.5)
    with Checkpointer(root) as ckpt:
        ckpt.save(1, stage, optimizer)
        set_rates(optimizer, 0.25)
        report = ckpt.resume(stage, optimizer)
    assert (rates(optimizer), report.kept_learning_rates) == ({0.25}, {"learning_rate": (0.25, 0.5)})


@pytest.mark.parametrize("is_in_extra", [False, True])
@pytest.mark.parametrize("kind", ["step", "plateau"])
def test_a_scheduled_rate_carries_on(root, kind, is_in_extra):
    def scheduled():
        stage, optimizer = job(OPTIMIZERS["torch-style groups"], 1.0)
        if kind == "step":
            return stage, optimizer, optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return stage, optimizer, optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.25, patience=0)

    *first, scheduler = scheduled()
    for _ in range(2):
        scheduler.step(*[1.0] * (kind == "plateau"))
    *second, fresh = scheduled()
    with Checkpointer(root) as ckpt:
        ckpt.save(2, *first, extra={"schedule": scheduler})
        ckpt.resume(*second, extra={"schedule": fresh} if is_in_extra else None)
    assert rates(second[1]) == {0.25}


def test_a_constant_takes_the_place_of_a_scheduler(root):
    stage, optimizer = job(OPTIMIZERS["torch-style"], 1.0)
    optim.lr_scheduler.StepLR(optimizer, 1, 0.5).step()
    save_checkpoint(1, stage, optimizer, save_checkpoint_path=root)
    stage, optimizer = job(OPTIMIZERS["torch-style"], 0.125)
    load_checkpoint(root, stage, optimizer)
    assert rates(optimizer) == {0.125}


def test_only_a_rate_that_has_moved_adds_to_the_checkpoint_and_that_survives_resharding(root, tmp_path):
    stage, optimizer = job(OPTIMIZERS["nn groups"], 0.5)
    with Checkpointer(root) as ckpt:
        ckpt.resume(stage, optimizer)
        optimizer.learning_rate[1].set_data(ms.Tensor(0.125, ms.float32))
        ckpt.save(1, stage, optimizer)
    assert [name for name in open_checkpoint(root).names() if "configured" in name] == ["configured_learning_rate.fc"]
    offline.reshard(root, tmp_path / "copy")

    def body(group):
        stage, optimizer = job(OPTIMIZERS["nn groups"], 0.5)
        report = load_checkpoint(tmp_path / "copy", stage, optimizer, balanced_load=True, group=group)
        return [float(rate) for rate in optimizer.learning_rate], report.unexpected

    assert run_ranks(2, body) == [([0.5, 0.125], [])] * 2
