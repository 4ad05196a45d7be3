"""`overlap=True`: large tensors are copied while the next step runs."""

import threading

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

from mindformers_ckpt import Checkpointer, InvalidArgumentError, SaveFailedError, open_checkpoint
from mindformers_ckpt.engine.snapshot import Snapshot
from tests.support.steps import steps_in
from tests.support.tensors import cell_of, parameter, unique

SHAPE = (256, 256)


@pytest.fixture
def gate(monkeypatch):
    """The background copy does not begin until this is set."""
    event, complete = threading.Event(), Snapshot.complete
    monkeypatch.setattr(Snapshot, "complete", lambda self: event.wait(60) and complete(self))
    return event


@pytest.fixture
def job():
    weight, frozen = parameter(unique("w", SHAPE), "w"), parameter(unique("f", SHAPE), "frozen", trainable=False)
    return (
        cell_of([weight, frozen]),
        nn.AdamWeightDecay([weight], learning_rate=1.0),
        (ms.Tensor(np.ones(SHAPE, "f4")),),
    )


def check_saved_before_the_step(root):
    reader = open_checkpoint(root)
    np.testing.assert_array_equal(reader.read("w"), unique("w", SHAPE))
    np.testing.assert_array_equal(reader.read("frozen"), unique("f", SHAPE))
    assert not reader.read("adam_m.w").any() and reader.read("global_step") == 0


@pytest.mark.usefixtures("transfer_path")
def test_the_optimizer_waits_for_the_copy_by_itself(root, job, gate):
    stage, optimizer, grads = job
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, stage, optimizer)
        ms.ops.assign(stage.p1, grads[0])  # as a forward pass may
        threading.Timer(0.3, gate.set).start()
        optimizer(grads)
    check_saved_before_the_step(root)
    assert optimizer.moments1[0].asnumpy().all()
    assert not optimizer._forward_pre_hook


def test_a_step_that_passes_the_fence_fails_the_save(root, job, gate):
    stage, optimizer, grads = job
    with Checkpointer(root, overlap=True) as ckpt:
        handle = ckpt.save(1, stage, optimizer)
        optimizer.construct(grads)  # as a compiled step does, which runs no hooks
        optimizer.global_step.asnumpy()
        gate.set()
        with pytest.raises(SaveFailedError, match=r"call fence\(\)"):
            handle.wait()
        assert steps_in(root) == []
        ckpt.save(2, stage, optimizer)
    assert steps_in(root) == [2]


def test_an_explicit_fence_serves_a_compiled_step(root, job, gate):
    stage, optimizer, grads = job

    @ms.jit
    def step(gradients):
        return optimizer(gradients)

    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, stage, optimizer)
        threading.Timer(0.3, gate.set).start()
        ckpt.fence()
        step(grads)
    check_saved_before_the_step(root)
    assert optimizer.global_step.asnumpy() == 1


def test_storage_that_is_swapped_meanwhile_stays_readable(root, job, gate):
    stage, optimizer, grads = job
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, stage, optimizer)
        stage.p0.set_data(grads[0] * 3)
        _ = [(grads[0] * 5).asnumpy() for _ in range(8)]  # would reuse freed memory
        gate.set()
    check_saved_before_the_step(root)


def test_an_optimizer_with_no_counter_is_refused(root, job):
    with Checkpointer(root, overlap=True) as ckpt:
        for optimizer in (None, {"adam_m.w": np.zeros(SHAPE)}):
            with pytest.raises(InvalidArgumentError, match="global_step"):
                ckpt.save(1, job[0], optimizer)
