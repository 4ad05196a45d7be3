"""I/O errors that pass, steps that are pruned under a reader, and locks of dead hosts are not damage."""

import errno
import fcntl
import os
import shutil
import threading
import time
from itertools import count

import pytest

from mindformers_ckpt import (
    Checkpointer,
    CheckpointPrunedError,
    RootInUseError,
    SaveFailedError,
    StorageError,
    load_checkpoint,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.store import lock
from tests.support.disks import FailingDisk, WatchedDisk
from tests.support.ranks import run_ranks
from tests.support.steps import folder, resume, resumed, save, state, write_steps


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize("persistent", [False, True], ids=["once", "persistently"])
def test_no_failing_read_sends_a_job_back(root, persistent, code):
    write_steps(root, 1, 2)
    disk, refused = FailingDisk(code=code), 0
    with Checkpointer(root, store=disk) as ckpt:
        for at in count():
            disk.failures.clear()
            disk.arm(at, persistent)
            try:
                assert resume(ckpt).step == 2
            except StorageError:
                refused += 1
            disk.heal()
            if not disk.failures:
                break
    assert at > 15 and (refused > 10 if persistent else not refused)


@pytest.mark.parametrize("call", ["lstat", "stat"])
def test_an_error_is_not_taken_for_an_absent_file(root, monkeypatch, call):
    write_steps(root, 1, 2)
    real, turn = getattr(os, call), count()

    def every_other(path, **options):
        if str(root) in str(path) and next(turn) % 2 == 0:
            raise OSError(errno.EIO, "Input/output error")
        return real(path, **options)

    with Checkpointer(root) as ckpt, monkeypatch.context() as patch:
        patch.setattr(os, call, every_other)
        assert open_checkpoint(root).step == 2
        assert ckpt.resume(*state(0), weights_only=True).skipped == {}


@pytest.mark.parametrize("next_step", [1, 2])
def test_an_open_reader_hears_that_its_step_is_gone(root, next_step):
    with Checkpointer(root, keep_last=1) as ckpt:
        reader = open_checkpoint(save(ckpt, 1).wait())
        reader.read("shared")
        save(ckpt, next_step, 5)
    for name in ("shared", "adam_m.shared"):
        with pytest.raises(CheckpointPrunedError, match="pruned or replaced"):
            reader.read(name)


class OvertakenDisk(WatchedDisk):
    """Before the reader's call number `at`, the trainer commits its next step and prunes the last."""

    def __init__(self, at, commit):
        self.left, self.commit = at, commit

    def around(self, call, path, carry_out, *arguments):
        self.left -= 1
        if self.left == -1:
            self.commit()
        return carry_out()


def loaded_value(root):
    weights, moments = state(-1)
    load_checkpoint(root, weights, moments)
    (value,) = {float(value) for array in (weights | moments).values() for value in array}
    return value > 0


READERS = {
    "load": loaded_value,
    "verify": lambda root: offline.verify(root).ok,
    "verify all": lambda root: offline.verify(root, all_steps=True).ok,
    "list": lambda root: offline.list_steps(root).resume.state == "complete",
    "open": lambda root: open_checkpoint(root).step,
}


@pytest.mark.parametrize("stride", [0, 1], ids=["replaced", "pruned"])
@pytest.mark.parametrize("reader", READERS)
def test_a_reader_of_the_root_moves_on_wherever_it_is_overtaken(root, monkeypatch, reader, stride):
    with Checkpointer(root, keep_last=1, store=WatchedDisk()) as trainer:
        save(trainer, 1).wait()
        for at in count():
            disk = OvertakenDisk(at, lambda at=at: save(trainer, 1 + stride * (at + 1), at + 2).wait())
            with monkeypatch.context() as patch:
                disk.use_everywhere(patch)
                assert READERS[reader](root)
            if disk.left >= 0:
                break
    assert at > 5


def test_ranks_do_not_wait_for_a_step_that_was_pruned(root, tmp_path):
    with Checkpointer(root, keep_last=1) as trainer:
        save(trainer, 1).wait()
        disk = OvertakenDisk(-5, lambda: save(trainer, 2, blocking=True))

        def body(group):
            with Checkpointer(tmp_path / "other", group=group, **({"store": disk} if group.rank else {})) as ckpt:
                disk.left = 0 if group.rank else disk.left
                return ckpt.resume(*state(0), path=root).step

        started = time.monotonic()
        assert run_ranks(2, body) == [2, 2]
        assert time.monotonic() - started < 60  # a rank that lags is waited for for 90 s


def test_files_that_are_gone_from_a_step_that_is_there_are_still_damage(root):
    write_steps(root, 1, 2)
    shutil.rmtree(folder(root, 2))
    folder(root, 2).mkdir()
    assert resumed(root).step == 1


def on_another_host(monkeypatch, root):
    with monkeypatch.context() as patch:
        patch.setattr(lock, "this_kernel", lambda: b"another\n")
        return Checkpointer(root)


def test_the_lock_of_a_host_that_has_crashed_is_waited_out(root, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.6)
    write_steps(root, 1)
    crashed = on_another_host(monkeypatch, root)
    resume(crashed)
    crashed._saver._committer._writer._lock._stop_renewing()  # the file server still holds its lock
    with Checkpointer(root) as ckpt:
        assert resume(ckpt).step == 1
        with pytest.raises(SaveFailedError, match="is being written by"):
            save(crashed, 5).wait()
        save(ckpt, 2)
    crashed.close()
    assert resumed(root).step == 2


def test_a_job_that_is_alive_on_another_host_keeps_its_lock(root, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3)
    with on_another_host(monkeypatch, root) as alive:
        with pytest.raises(RootInUseError, match=f"process {os.getpid()}"):
            Checkpointer(root)
        save(alive, 1).wait()


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_mount_whose_locks_stay_within_each_host_still_keeps_a_second_job_out(root, monkeypatch, is_alive):
    class LocalLocks(WatchedDisk):
        def around(self, call, path, carry_out, *arguments):
            return True if call == "lock" else carry_out()

    monkeypatch.setattr(lock, "LEASE_SECONDS", 3)
    with on_another_host(monkeypatch, root) as first:
        if is_alive:
            with pytest.raises(RootInUseError):
                Checkpointer(root, store=LocalLocks())
        else:
            first._saver._committer._writer._lock._stop_renewing()
            write_steps(root, 1, store=LocalLocks())
            assert open_checkpoint(root).step == 1


@pytest.mark.parametrize("expires", [True, False])
def test_a_holder_that_never_renews_is_waited_for_but_not_displaced(root, monkeypatch, expires):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 30 if expires else 0.3)
    (root / ".mindformers_ckpt").mkdir(parents=True)
    with open(root / ".mindformers_ckpt" / "lock", "w") as held:
        print("process 1 on far\n0123", file=held, flush=True)
        fcntl.flock(held, fcntl.LOCK_EX)
        if expires:
            threading.Timer(0.2, fcntl.flock, (held, fcntl.LOCK_UN)).start()
            write_steps(root, 1)
            assert resumed(root).step == 1
        else:
            with pytest.raises(RootInUseError, match="process 1 on far"):
                Checkpointer(root)
