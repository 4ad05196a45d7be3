"""`overlap=True`: large tensors are copied while the next step runs."""

import errno
import os
import threading
import time

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.experimental import optim

from mindformers_ckpt import Checkpointer, InvalidArgumentError, SaveFailedError, open_checkpoint
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.runtimes.host import memory as host_memory
from mindformers_ckpt.runtimes.host import overlap as host_overlap
from mindformers_ckpt.runtimes.host.write_watch import WriteWatch
from tests.support.oracle import unique
from tests.support.snapshots import interrupted_at_each_line, snapshot_of
from tests.support.steps import steps_in
from tests.support.tensors import cell_of, parameter

SHAPE = (256, 256)


def kernel_can_watch():
    try:
        WriteWatch().close()
    except OSError:
        return False
    return True


needs_the_watch = pytest.mark.skipif(not kernel_can_watch(), reason="this kernel makes overlap=True copy at once")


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


@needs_the_watch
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


def test_overlap_needs_an_optimizer_but_no_counter(root, job):
    with Checkpointer(root, overlap=True) as ckpt:
        with pytest.raises(InvalidArgumentError, match="needs the optimizer"):
            ckpt.save(1, job[0])
        ckpt.save(1, job[0], {"adam_m.w": unique("m", SHAPE)})
    np.testing.assert_array_equal(open_checkpoint(root).read("adam_m.w"), unique("m", SHAPE))


def test_an_optimizer_with_no_global_step_waits_for_the_copy_too(root, job, gate):
    stage, _, grads = job
    optimizer = optim.AdamW([stage.p0], lr=1.0)
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, stage, optimizer)
        threading.Timer(0.3, gate.set).start()
        optimizer(grads)
    reader = open_checkpoint(root)
    assert "global_step" not in reader.tensors and optimizer.exp_avg[0].asnumpy().all()
    assert np.array_equal(reader.read("w"), unique("w", SHAPE)) and not reader.read("exp_avg.w").any()


def read_into(weight):
    with open("/dev/zero", "rb", buffering=0) as zeros:
        zeros.readinto(weight.asnumpy()[100, :1])


def write_one_element(weight):
    weight.asnumpy()[100, 100] = -1


CHANGES = {
    "copy_": lambda weight: weight.copy_(weight * 2),
    "assign": lambda weight: ms.ops.assign(weight, weight * 2),
    "one row": lambda weight: ms.ops.scatter_update(weight, ms.Tensor([100]), ms.ops.zeros((1, SHAPE[1]))),
    "one element, through NumPy": write_one_element,
    "a system call": read_into,
}


@needs_the_watch
@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_outside_the_optimizer_fails_that_save_and_no_later_one(root, job, gate, kind):
    stage, optimizer, _ = job
    with Checkpointer(root, overlap=True) as ckpt:
        handle = ckpt.save(1, stage, optimizer)
        CHANGES[kind](stage.p0)
        expected = stage.p0.asnumpy().copy()
        gate.set()
        with pytest.raises(SaveFailedError, match="'w' changed while"):
            handle.wait()
        assert steps_in(root) == []
        gate.clear()
        ckpt.save(2, stage, optimizer)
        stage.p0.asnumpy()[:] = 0
        gate.set()
    np.testing.assert_array_equal(open_checkpoint(root).read("w"), expected)


@needs_the_watch
def test_a_change_to_an_array_is_noticed_even_if_it_is_undone(root, gate):
    moment = unique("m", SHAPE)
    with Checkpointer(root, overlap=True) as ckpt:
        handle = ckpt.save(1, {"w": np.ones(4)}, {"adam_m.w": moment})
        moment[128, 0] += 1
        moment[128, 0] -= 1
        gate.set()
        with pytest.raises(SaveFailedError, match=r"'adam_m\.w' changed while"):
            handle.wait()


def test_what_shares_a_page_with_other_data_or_is_strided_is_copied_at_once(root, gate):
    memory, strided = unique("m", (100_000,)), unique("s", SHAPE).T
    first = -memory.ctypes.data % os.sysconf("SC_PAGESIZE") // 4 + 2
    moment = memory[first : first + (1 << 16)]
    expected = {"adam_m.w": moment.copy(), "adam_v.w": strided.copy()}
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, {"w": np.ones(4)}, {"adam_m.w": moment, "adam_v.w": strided})
        memory[: first + 1] = memory[first + len(moment) - 1 :] = strided[:] = 0
        gate.set()
    for name, values in expected.items():
        np.testing.assert_array_equal(open_checkpoint(root).read(name), values)


def test_a_kernel_that_will_not_watch_means_a_copy_at_once_and_one_warning(root, job, gate, monkeypatch, caplog):
    def refuse():
        raise OSError(errno.EPERM, "Operation not permitted")

    stage, optimizer, grads = job
    host_overlap._warn_once.cache_clear()
    monkeypatch.setattr(host_overlap, "WriteWatch", refuse)
    with Checkpointer(root, overlap=True) as ckpt:
        gate.set()
        ckpt.save(1, stage, optimizer).wait()
        gate.clear()
        ckpt.save(2, stage, optimizer)
        optimizer.construct(grads)
        optimizer.global_step.asnumpy()
        gate.set()
    check_saved_before_the_step(root)
    assert caplog.text.count("will not watch") == 1


@needs_the_watch
def test_two_checkpointers_of_the_same_tensors_commit_nothing_torn(tmp_path, job, gate):
    stage, optimizer, _ = job
    with Checkpointer(tmp_path / "a", overlap=True) as first, Checkpointer(tmp_path / "b", overlap=True) as second:
        watched = first.save(1, stage, optimizer)
        second.save(1, stage, optimizer)
        write_one_element(stage.p0)
        gate.set()
        with pytest.raises(SaveFailedError, match="'w' changed while"):
            watched.wait()
    check_saved_before_the_step(tmp_path / "b")


@pytest.mark.parametrize("method", ["take", "start"])
def test_a_snapshot_stays_usable_wherever_an_interrupt_falls(method):
    arrays = {"large": unique("large", (600, 512)), "small": unique("small", (3,))}
    with snapshot_of({name: parameter(array, name) for name, array in arrays.items()}) as (snapshot, state):
        fill = getattr(snapshot, method)
        fill(state)
        for _ in interrupted_at_each_line(lambda: fill(state)):
            snapshot.wait_until_copied()
            for name in arrays:
                snapshot.bytes_of(name)[:] = 0
            fill(state)
            snapshot.complete()
            assert all(snapshot.bytes_of(name).tobytes() == array.tobytes() for name, array in arrays.items())
        snapshot.complete()


def test_a_fence_ends_a_copy_that_no_writer_took_over():
    with snapshot_of({"w": parameter(unique("w", SHAPE), "w")}) as (snapshot, state):
        snapshot.start(state)
        assert snapshot.wait_until_copied()
        assert snapshot.bytes_of("w").tobytes() == unique("w", SHAPE).tobytes()


def test_an_abandoned_copy_cannot_be_completed():
    with snapshot_of({"w": parameter(unique("w", SHAPE), "w")}) as (snapshot, state):
        snapshot.start(state)
        snapshot.abandon()
        assert not snapshot.wait_until_copied()
        with pytest.raises(SaveFailedError, match="interrupted"):
            snapshot.complete()


def test_no_thread_goes_on_copying_after_an_interrupt(monkeypatch):
    copyto, copying = np.copyto, []

    def slowly(*arrays):
        copying.append(True)
        time.sleep(0.002 if threading.current_thread() is threading.main_thread() else 0.01)
        copyto(*arrays)
        copying.pop()

    monkeypatch.setattr(np, "copyto", slowly)
    monkeypatch.setattr("mindformers_ckpt.threads.cores_per_rank", lambda _=1: 3)
    monkeypatch.setattr(host_memory, "_PART_BYTES", 64)
    source, buffer = np.ones(64, np.uint8), np.zeros(64, np.uint8)
    for _ in interrupted_at_each_line(lambda: host_memory.copy_large([(source.ctypes.data, buffer)] * 4)):
        assert not copying
        buffer[:] = 0
        time.sleep(0.015)
        assert not buffer.any()
