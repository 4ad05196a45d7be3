"""A run moves from MindSpore to PyTorch and back."""

import json
import subprocess

import mindspore as ms
import numpy as np
import pytest
from mindspore.experimental import optim

from mindformers_ckpt import Checkpointer, open_checkpoint
from tests.support.environments import PEERS_PYTHON
from tests.support.processes import environment
from tests.support.tensors import cell_of, parameter

SHAPES = {"dense.weight": (3, 4), "dense.bias": (3,)}
GENERATORS = "the framework's random generators"


def values(seed):
    chance = np.random.default_rng(seed)
    return {name: chance.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def job(make, seed=0):
    stage = cell_of([parameter(array, name) for name, array in values(seed).items()])
    return stage, make(stage.trainable_params())


def take_steps(optimizer, *steps):
    for step in steps:
        optimizer(tuple(map(ms.Tensor, values(step).values())))


def one_step_under_pytorch(root, step):
    np.savez(gradients := root.parent / "gradients.npz", **values(step))
    command = [PEERS_PYTHON, "-m", "tests.runtimes.mindspore.pytorch_leg", root, gradients]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def assert_close(actual, stage):
    for weight in stage.get_parameters():
        np.testing.assert_allclose(actual(weight.name), weight.asnumpy(), rtol=0, atol=5e-6)


@pytest.mark.slow
def test_the_next_steps_agree_within_rounding(root):
    def adamw(weights):
        return optim.AdamW(weights, lr=0.1, weight_decay=0.01)

    def extra_of(optimizer):
        return {"scheduler": optim.lr_scheduler.StepLR(optimizer, 100), "best": ms.Tensor([1.0, 2.0], ms.float32)}

    (stage, optimizer), (returned, its_optimizer) = job(adamw), job(adamw, seed=9)
    take_steps(optimizer, 1, 2, 3)
    with Checkpointer(root) as ckpt:
        ckpt.save(3, stage, optimizer, consumed_samples=24, extra=extra_of(optimizer))
    there = one_step_under_pytorch(root, 4)
    take_steps(optimizer, 4)
    assert_close(open_checkpoint(root).read, stage)
    assert (there["counts"], there["other_runtime"], there["missing"]) == ([3, 3], "mindspore", [])
    assert {"learning_rate.dense.bias", "extra['scheduler']", GENERATORS} <= set(there["not_carried_over"])
    assert not there["rng_restored"]

    with Checkpointer(root) as ckpt:
        report = ckpt.resume(returned, its_optimizer, extra=(extra := extra_of(its_optimizer)))
    for one in (optimizer, its_optimizer):
        take_steps(one, 5)
    assert_close(lambda name: returned.parameters_dict()[name].asnumpy(), stage)
    assert (report.step, report.consumed_samples, report.other_runtime) == (4, 32, "pytorch")
    assert extra["best"].asnumpy().tolist() == [2, 3]
    assert {"settings_Adam.dense.bias", "extra['scheduler']", GENERATORS} <= set(report.not_carried_over)


@pytest.mark.slow
def test_moments_of_other_names_and_a_counter_that_starts_at_minus_one_carry_over(root):
    def state_as_in_mindformers(seed, count):
        pairs = ((prefix, *pair) for prefix in ("adam_m", "adam_v") for pair in values(seed).items())
        moments = {f"{prefix}.{name}": np.abs(array) for prefix, name, array in pairs}
        return values(seed), {**moments, "global_step": np.array([count], np.int32)}

    saved, fresh = state_as_in_mindformers(0, count=2), state_as_in_mindformers(9, count=-1)
    with Checkpointer(root) as ckpt:
        ckpt.save(3, *saved, consumed_samples=24, extra={"scheduler": {}, "best": np.zeros(2, np.float32)})
    assert one_step_under_pytorch(root, 4)["counts"] == [3, 3]
    with Checkpointer(root) as ckpt:
        report = ckpt.resume(*fresh)
    assert fresh[1]["global_step"] == 3 and report.renamed["exp_avg.dense.bias"] == "adam_m.dense.bias"
    for name, gradient in values(4).items():
        for prefix, beta, term in (("adam_m", 0.9, gradient), ("adam_v", 0.999, gradient**2)):
            expected = beta * saved[1][f"{prefix}.{name}"] + (1 - beta) * term
            np.testing.assert_allclose(fresh[1][f"{prefix}.{name}"], expected, atol=1e-6)
