"""MindSpore's optimizers as they are really used: wrapped, grouped, several at once, with scalers and schedulers."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.experimental import optim

from mindformers_ckpt import Checkpointer, InvalidArgumentError, MismatchError, load_checkpoint, open_checkpoint
from tests.support.ranks import raises_everywhere, run_ranks
from tests.support.tensors import cell_of, parameter
from tests.support.training import build, train_step


def weight(name, value=0.0):
    return parameter(np.full(2, value, "f4"), name)


@pytest.mark.parametrize("also_passed", [False, True])
def test_an_optimizer_inside_a_wrapper_is_still_the_optimizer(root, also_passed):
    (stage,), optimizer = build([2])
    train_step([stage], optimizer)
    job = nn.TrainOneStepCell(stage, optimizer), optimizer if also_passed else None
    with Checkpointer(root) as ckpt:
        ckpt.save(10, *job, consumed_samples=80, global_batch_size=8)
        assert ckpt.resume(*job, global_batch_size=16).step == 5
    assert optimizer.global_step.asnumpy() == 1 - 5
    weights = [name for name, info in open_checkpoint(root).tensors.items() if info.role == "model"]
    assert sorted(weights) == sorted(param.name for param in stage.trainable_params())


def rate_tensors(optimizer):
    if isinstance(optimizer, list):
        return [one.learning_rate for one in optimizer]
    return getattr(optimizer, "lrs", None) or optimizer.learning_rate


@pytest.mark.parametrize(
    "make",
    [
        lambda groups: nn.AdamWeightDecay(groups),
        lambda groups: optim.SGD(groups, lr=1.0),
        lambda groups: [nn.AdamWeightDecay(group["params"], group["lr"]) for group in groups],
    ],
)
def test_moved_group_rates_follow_their_weights_to_another_layout(root, make):
    def job(rates):
        weights = [weight(name) for name in rates]
        return cell_of(weights), make([{"params": [w], "lr": rates[w.name]} for w in weights])

    stage, optimizer = job({"emb": 1.0, "fc": 1.0})
    with Checkpointer(root) as ckpt:
        ckpt.resume(stage, optimizer)
        for rate, value in zip(rate_tensors(optimizer), (0.5, 0.125), strict=True):
            rate.set_data(ms.Tensor(value, ms.float32))
        ckpt.save(1, stage, optimizer)

    def body(group):
        stage, optimizer = job({["emb", "fc"][group.rank]: 1.0})
        with Checkpointer(root, group=group) as ckpt:
            report = ckpt.resume(stage, optimizer)
        return list(map(float, rate_tensors(optimizer))), report.learning_rates

    assert run_ranks(2, body) == [([0.5], {"learning_rate.emb": (1, 0.5)}), ([0.125], {"learning_rate.fc": (1, 0.125)})]
    both = [weight("emb"), weight("fc")]
    with pytest.raises(MismatchError, match="are one tensor here"):
        load_checkpoint(root, cell_of(both), make([{"params": both, "lr": 1.0}]))


def test_a_table_of_rates_that_was_changed_stands_and_is_reported(root):
    with Checkpointer(root) as ckpt:
        ckpt.save(1, *build([1], learning_rate=[0.5, 0.25]))
        stages, optimizer = build([1], learning_rate=[1.0, 2.0])
        assert ckpt.resume(stages, optimizer).kept_learning_rates == {"learning_rate": ([1, 2], [0.5, 0.25])}
        assert optimizer.learning_rate.learning_rate.asnumpy().tolist() == [1, 2]
        assert ckpt.resume(*build([1], learning_rate=[1.0, 2.0, 3.0])).missing == ["learning_rate"]


def test_state_and_masters_follow_the_key_of_a_mapping(root):
    def job(value):
        param = weight("w", value)
        optimizer = nn.AdamWeightDecay([param])
        optimizer.masters = ms.ParameterTuple([weight("main_param.w", value)])
        return {"model.w": param}, optimizer

    with Checkpointer(root) as ckpt:
        ckpt.save(1, *job(5.0))
    assert {"adam_m.model.w", "main_param.model.w"} < set(open_checkpoint(root).names())
    stages, optimizer = job(0.0)
    load_checkpoint(root, stages, optimizer, weights_only=True)
    assert optimizer.masters[0].asnumpy().tolist() == [5, 5]


def test_mindspores_own_scaler_and_scheduler_go_in_extra(root):
    def job():
        optimizer = optim.SGD([param := weight("w")], lr=1.0)
        schedulers = [optim.lr_scheduler.StepLR(optimizer, 3, 0.5), optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
        extra = {
            "scaler": ms.amp.DynamicLossScaler(1024, 2, 3),
            "lr": optim.lr_scheduler.SequentialLR(optimizer, schedulers, [8]),
        }
        return cell_of([param]), optimizer, extra

    def steps(count, optimizer, extra):
        for _ in range(count):
            extra["lr"].step()
            extra["scaler"].adjust(ms.Tensor(True))
            yield float(optimizer.lrs[0]), float(extra["scaler"].scale_value)

    first, second = job(), job()
    list(steps(4, *first[1:]))
    with Checkpointer(root) as ckpt:
        ckpt.save(4, *first[:2], extra=first[2])
        assert ckpt.resume(*second[:2], extra=second[2]).extra == second[2]
    assert list(steps(6, *second[1:])) == list(steps(6, *first[1:]))


@pytest.mark.parametrize("position", [{"consumed_samples": 80}, {"global_batch_size": 8}])
def test_either_half_of_the_data_position_is_enough(root, position):
    with Checkpointer(root) as ckpt:
        ckpt.save(10, {"w": np.ones(1)}, **position)
        report = ckpt.resume({"w": np.ones(1)}, global_batch_size=16)
    assert (report.step, report.consumed_samples) == (5, 80)


def test_ranks_cannot_resume_at_different_steps(root):
    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(10, {"w": np.ones(1)}, global_batch_size=8)
            ckpt.resume({"w": np.ones(1)}, global_batch_size=16 if group.rank else None)

    raises_everywhere(2, body, InvalidArgumentError, "another batch size")
