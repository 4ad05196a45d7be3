"""The scheduler that the handler holds carries on after a resume."""

import numpy as np
import pytest
from mindspore.experimental import optim
from mindspore.experimental.optim import lr_scheduler

from mindformers_ckpt import InvalidArgumentError, open_checkpoint
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, TrainerState
from tests.support.tensors import cell_of, parameter


class Halving:
    def __init__(self, optimizer):
        self.rate, self.steps = optimizer.lrs[0], 0

    def step(self):
        self.steps += 1
        self.rate.set_data(self.rate * 0 + 0.5**self.steps)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


MINDSPORES = {
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step),
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.StepLR(optimizer, 2, 0.5), lr_scheduler.ExponentialLR(optimizer, 0.5)], [4]
    ),
}


def train(root, steps, make, *, passed_as=lambda scheduler: scheduler, in_extra=False, every=1):
    weight = parameter(np.zeros(2, "f4"), "w")
    optimizer = optim.SGD([weight], lr=1.0)
    scheduler = make(optimizer)
    callback = CheckpointCallback(root, auto_resume=True, extra={"own": scheduler} if in_extra else None)
    handler = CallbackHandler([callback], cell_of([weight]), optimizer=optimizer, lr_scheduler=passed_as(scheduler))
    state, rates = TrainerState(), []
    handler.on_train_begin(None, state)
    while state.global_step < steps:
        rates.append(float(optimizer.lrs[0]))
        state.advance()
        if state.global_step % every == 0:
            scheduler.step()
        handler.on_step_end(None, state)
    handler.on_train_end(None, state)
    return rates


@pytest.mark.parametrize("options", [{}, {"passed_as": lambda one: [one]}, {"in_extra": True}, {"every": 2}])
@pytest.mark.parametrize("make", [*MINDSPORES.values(), Halving], ids=[*MINDSPORES, "own"])
def test_the_schedule_carries_on(tmp_path, make, options):
    parts = [train(tmp_path / "broken", steps, make, **options) for steps in (3, 7)]
    assert parts[0] + parts[1] == train(tmp_path / "unbroken", 7, make, **options)


@pytest.mark.parametrize("make", MINDSPORES.values(), ids=MINDSPORES)
def test_a_checkpoint_without_the_schedulers_state_resumes_on_schedule(tmp_path, make):
    first = train(tmp_path / "broken", 3, make, passed_as=lambda scheduler: None)
    assert list(open_checkpoint(tmp_path / "broken").extra) == ["trainer_state"]
    assert first + train(tmp_path / "broken", 7, make) == train(tmp_path / "unbroken", 7, make)


def test_such_a_scheduler_is_not_moved_at_a_pace_that_it_never_had(root, caplog):
    train(root, 4, MINDSPORES["lambda"], passed_as=lambda scheduler: None, every=2)
    assert train(root, 7, MINDSPORES["lambda"], every=2) == [0.25, 0.25, 0.5]
    assert "no state for the LambdaLR" in caplog.text


def test_a_scheduler_whose_state_cannot_be_saved_is_refused_before_the_first_step(root):
    with pytest.raises(InvalidArgumentError, match="state_dict"):
        train(root, 1, lambda optimizer: type("Opaque", (), {"step": lambda self: pytest.fail("it trained")})())
