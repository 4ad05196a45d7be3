"""Ctrl-C or a signal at any point of a call leaves the object usable, and each step right or absent."""

import logging
import multiprocessing
import os
import signal
import threading
from contextlib import contextmanager, suppress
from itertools import count

import numpy as np
import psutil
import pytest

from mindformers_ckpt import (
    Checkpointer,
    InvalidArgumentError,
    SaveFailedError,
    load_checkpoint,
    open_checkpoint,
    save_checkpoint,
)
from tests.support.disks import HeldDisk, WatchedDisk
from tests.support.interrupting import interrupted_at, raise_interrupt, send
from tests.support.ranks import outcomes
from tests.support.steps import resume, resumed, save, state, steps_in, write_steps

# An interrupt that is raised while Python closes a generator is dropped.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
STRIKES = pytest.mark.parametrize("strike", [raise_interrupt, send()], ids=["raised", "signalled"])


class Unsynced(WatchedDisk):
    """Thousands of saves are made here, and no power is lost."""

    def around(self, call, path, carry_out, *arguments):
        return None if call in ("sync", "sync_folder") else carry_out()


class Job:
    """Its tensors are changed in place, and always hold the number of the step that is being saved."""

    def __init__(self):
        self.tensors = state(0, size=20_000)

    def fill(self, value):
        for part in self.tensors:
            for array in part.values():
                array[:] = value
        return self.tensors

    def values(self):
        return {float(value) for part in self.tensors for array in part.values() for value in np.unique(array)}


def check_steps(root):
    for path in root.glob("*iteration_0*"):
        reader = open_checkpoint(path)
        assert {float(value) for name in reader.names() for value in np.unique(reader.read(name))} == {reader.step}


@STRIKES
@pytest.mark.parametrize("manner", ["background", "overlap", "blocking"])
def test_a_save_and_then_one_on_the_way_out(root, manner, strike):
    job, blocking = Job(), manner == "blocking"
    with Checkpointer(root, keep_last=2, overlap=manner == "overlap", store=Unsynced()) as ckpt:
        ckpt.save(0, *job.fill(0)).wait()
        # A blocking save has ten times the points, since it also commits and prunes on this thread.
        for at in count(0, 1 if strike is raise_interrupt or not blocking else 7):
            with interrupted_at(at, strike) as points:
                ckpt.save(2 * at + 1, *job.fill(2 * at + 1), blocking=blocking).wait()
            ckpt.fence()
            ckpt.save(2 * at + 2, *job.fill(2 * at + 2)).wait()
            assert open_checkpoint(root).step == 2 * at + 2
            check_steps(root)
            if not points.has_struck:
                break
    assert at > 100


@STRIKES
def test_a_resume_never_leads_to_a_save_of_mixed_weights(root, strike):
    job, refused = Job(), 0
    with Checkpointer(root, store=Unsynced()) as ckpt:
        ckpt.save(1, *job.fill(1)).wait()
        for at in count():
            with interrupted_at(at, strike) as points:
                ckpt.resume(*job.fill(-1))
            if len(job.values()) > 1:
                refused += 1
                with pytest.raises(InvalidArgumentError, match="did not finish"):
                    ckpt.save(2, *job.tensors)
            if not points.has_struck:
                break
        assert job.values() == {1}
        ckpt.save(2, *job.tensors)
    assert at > 100 and (refused or strike is not raise_interrupt)


@STRIKES
@pytest.mark.parametrize("call", ["construct", "prepare", "close"])
def test_the_other_calls_leave_the_root_usable(root, call, strike):
    job = Job()
    for at in count():
        ckpt = None
        if call != "construct":
            ckpt = Checkpointer(root, keep_last=1, store=Unsynced())
            ckpt.resume(*job.tensors)
            ckpt.save(2 * at, *job.fill(2 * at))
        with interrupted_at(at, strike) as points:
            if call == "construct":
                ckpt = Checkpointer(root, store=Unsynced())
            else:
                ckpt.close() if call == "close" else ckpt.prepare(*job.tensors)
        if call == "prepare":
            ckpt.save(2 * at + 1, *job.fill(2 * at + 1))
        if ckpt:
            ckpt.close()
        if call != "construct":
            assert steps_in(root) == [2 * at + (call == "prepare")]
            check_steps(root)
        if not points.has_struck:
            break
    assert at > 30


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        assert signal.signal(number, previous) is handler


@pytest.mark.parametrize("call", ["save", "load"])
def test_a_handler_may_save_whenever_its_signal_comes(root, call):
    job, saved = Job(), []

    def on_term(*_):
        if job.values() == {1}:  # else it came before the load began
            saved.append(save_checkpoint(1, *job.tensors, save_checkpoint_path=root / "last").path)
        else:
            assert job.values() == {-1}
            saved.append(None)

    save_checkpoint(1, *job.fill(1), save_checkpoint_path=root / "last")

    with handling(signal.SIGTERM, on_term):
        for turn in count():
            with interrupted_at(11 * turn, send(signal.SIGTERM)) as points:
                if call == "save":
                    save_checkpoint(1, *job.tensors, save_checkpoint_path=root / "last")
                else:
                    load_checkpoint(root / "last", *job.fill(-1))
            if not points.has_struck:
                break
    assert len(saved) == turn > 20
    check_steps(root / "last")


def test_a_handler_that_breaks_in_is_refused(root):
    refusals = []

    class ImpatientUser(WatchedDisk):
        def around(self, call, path, carry_out, *arguments):
            if path.name == "manifest.json" and call == "create":
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)
            return carry_out()

    def on_ctrl_c(*_):
        with pytest.raises(InvalidArgumentError, match="signal handler") as raised:
            save(ckpt, 2)
        refusals.append(raised)

    with Checkpointer(root, store=ImpatientUser()) as ckpt, handling(signal.SIGINT, on_ctrl_c):
        save(ckpt, 1, blocking=True)
    assert len(refusals) == 1 and steps_in(root) == [1]


def test_a_handler_may_save_while_the_log_is_locked(root, caplog):
    caplog.set_level(logging.INFO, "mindformers_ckpt")
    with Checkpointer(root) as ckpt, caplog.handler.lock:
        save(ckpt, 1).wait()
    assert steps_in(root) == [1]


def test_ctrl_c_ends_a_long_wait(root):
    disk = HeldDisk()
    with Checkpointer(root, store=disk) as ckpt:
        handle = save(ckpt, 1)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
            handle.wait()
        disk.gate.set()
    assert steps_in(root) == [1]


@pytest.mark.parametrize("call", ["save", "resume"])
def test_one_interrupted_rank_stays_in_step_with_the_others(root, call):
    class Interrupted(WatchedDisk):
        is_armed = False

        def around(self, storage_call, path, carry_out, *arguments):
            if self.is_armed and path.suffix == ".safetensors" and threading.current_thread() is self.thread:
                self.is_armed = False
                raise KeyboardInterrupt
            return carry_out()

    def body(group):
        disk, raised = Interrupted(), None
        with Checkpointer(root, group=group, store=disk) as ckpt:
            save(ckpt, 1).wait()
            disk.is_armed, disk.thread = group.rank == 1, threading.current_thread()
            try:
                save(ckpt, 2, blocking=True) if call == "save" else resume(ckpt)
            except BaseException as error:
                raised = error
            save(ckpt, 3)
        return type(raised).__name__

    others = SaveFailedError.__name__ if call == "save" else "CheckpointError"
    assert outcomes(3, body) == [others, "KeyboardInterrupt", others]
    assert steps_in(root) == [1, 3]


def test_a_forked_worker_holds_none_of_our_files_and_cannot_save(root):
    write_steps(root, 1)
    disk = HeldDisk(lambda call, path: call == "write" and path.suffix == ".safetensors")

    def worker(ckpt, results):
        held = [file.path for file in psutil.Process().open_files() if str(root) in file.path]
        with suppress(InvalidArgumentError):
            save(ckpt, 9)
            held.append("saved")
        ckpt.close()
        results.send(held)

    with Checkpointer(root, store=disk) as ckpt:
        resume(ckpt)
        save(ckpt, 2)
        assert disk.reached.wait(30)
        assert sum(str(root) in file.path for file in psutil.Process().open_files()) >= 2
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=worker, args=(ckpt, theirs))
        child.start()
        assert ours.poll(30) and ours.recv() == []
        child.join()
        disk.gate.set()
    assert resumed(root).step == 2
