"""The preflight, the lock, and what a Checkpointer holds on to."""

import errno
import gc
import os
import shutil
import threading
import time

import numpy as np
import psutil
import pytest

from mindformers_ckpt import Checkpointer, RootInUseError, SaveFailedError, StorageError
from mindformers_ckpt.store import lock
from tests.support.disks import FailingDisk, HeldDisk, LaggingDisk
from tests.support.ranks import raises_everywhere, run_ranks
from tests.support.steps import resume, resumed, save, steps_in


def test_ranks_that_see_different_folders_are_told_at_once(tmp_path):
    for rank in (0, 1):
        (tmp_path / str(rank)).mkdir()

    def body(group):
        Checkpointer(tmp_path / str(group.rank // 2), timeout=0.3, group=group)

    raises_everywhere(3, body, StorageError, "on rank 2", "shared file system")
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_root_that_one_rank_cannot_write_to(root, rank):
    disk = FailingDisk(lambda call, path: call == "create", errno.EROFS)
    disk.arm()

    def body(group):
        Checkpointer(root, group=group, store=disk if group.rank == rank else FailingDisk())

    raises_everywhere(2, body, StorageError, f"on rank {rank}", "Read-only")


def test_a_root_that_is_a_file(root):
    root.write_text("mine")
    with pytest.raises(StorageError, match="cannot write to"):
        Checkpointer(root)
    assert root.read_text() == "mine"


def test_folders_that_show_late_are_waited_for(root):
    def body(group):
        with Checkpointer(root, keep_last=1, group=group, store=LaggingDisk(root, 0.15)) as ckpt:
            save(ckpt, 1)
            save(ckpt, 2)
            return resume(ckpt).step

    assert run_ranks(3, body) == [2, 2, 2]


def test_folders_that_never_show_end_in_a_clear_error(root):
    def body(group):
        Checkpointer(root, timeout=0.3, group=group, store=LaggingDisk(root, 999))

    raises_everywhere(2, body, StorageError, "did not show within 0.3 s")


def without_flock():
    disk = FailingDisk(lambda call, path: call == "lock", errno.ENOLCK)
    disk.arm()
    return disk


@pytest.mark.parametrize("store", [FailingDisk, without_flock])
def test_a_second_job_is_refused_until_the_first_closes(root, store, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 3)
    with Checkpointer(root, store=store()) as ckpt:
        handle = save(ckpt, 1)
        raises_everywhere(
            2, lambda g: Checkpointer(root, group=g, store=store()), RootInUseError, f"process {os.getpid()}"
        )
        handle.wait()
    with Checkpointer(root, store=store()) as ckpt:
        assert resume(ckpt).step == 1


def test_a_lease_that_is_no_longer_renewed_passes_on_and_its_old_holder_cannot_commit(root, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.5)

    class FrozenDisk(HeldDisk):
        def around(self, call, path, carry_out, *arguments):
            if call == "lock":
                raise OSError(errno.ENOLCK, "No locks available")
            return super().around(call, path, carry_out)

    # Stands for a job that was suspended: it has claimed the verdict, but neither renews nor commits.
    frozen = FrozenDisk(
        lambda call, path: path.name == "common.json" or threading.current_thread().name == "mfckpt-lease"
    )
    with Checkpointer(root, store=frozen) as old:
        handle = save(old, 1)
        with Checkpointer(root, store=without_flock()) as new:
            save(new, 2).wait()
            frozen.gate.set()
            with pytest.raises(SaveFailedError):
                handle.wait()
    assert steps_in(root) == [2]


def test_saving_carries_on_after_the_root_was_deleted(root):
    with Checkpointer(root) as ckpt:
        save(ckpt, 1).wait()
        shutil.rmtree(root)
        save(ckpt, 2)
    assert resumed(root).step == 2


def test_a_relative_root_stays_put(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Checkpointer("out") as ckpt:
        monkeypatch.chdir("/")
        save(ckpt, 1)
    assert steps_in(tmp_path / "out") == [1]


def test_a_dropped_checkpointer_finishes_its_save_and_unlocks(root):
    save(Checkpointer(root), 1)
    gc.collect()
    assert resumed(root).step == 1


def test_an_error_on_one_rank_closes_without_a_collective(root):
    def body(group):
        with pytest.raises(ZeroDivisionError), Checkpointer(root, group=group) as ckpt:
            save(ckpt, 1)
            before = group.collectives
            raise ZeroDivisionError
        assert group.collectives == before

    run_ranks(2, body)
    assert steps_in(root) == [1]


@pytest.mark.usefixtures("transfer_path")
def test_memory_threads_and_descriptors_stay_flat(root):
    from tests.support.tensors import parameter

    process, megabyte = psutil.Process(), 1 << 20
    state = {f"w{n}": parameter(np.ones(megabyte // 4, np.float32), f"w{n}") for n in range(8)}

    def usage():
        time.sleep(0.05)
        return process.memory_info().rss, threading.active_count(), process.num_fds()

    idle = usage()
    with Checkpointer(root, keep_last=2) as ckpt:
        for step in range(220):
            ckpt.save(step, state, extra={"step": step}, blocking=step % 5 == 0)
            if step == 19:
                ckpt.wait()
                early = usage()
        ckpt.wait()
        late = usage()
    assert late[0] - early[0] < 4 * megabyte  # half a snapshot, or 20 KB a save
    assert late[1:] == early[1:]
    assert usage()[1:] == idle[1:]
