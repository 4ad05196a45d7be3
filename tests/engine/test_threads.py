"""How many threads there are, and that none outlives its call."""

import os
import threading
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, SaveFailedError, cores
from mindformers_ckpt.threads import Pool, run_ahead, run_all, thread_count
from tests.support.disks import FailingDisk, WatchedDisk
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(
    ("launcher", "own", "variables", "world_size", "expected"),
    [
        (96, 96, {}, 1, 16),
        (96, 96, {}, 64, 12),
        (96, 96, {"LOCAL_WORLD_SIZE": "16"}, 64, 6),
        (96, 4, {"LOCAL_WORLD_SIZE": "8"}, 8, 4),  # bound to cores of its own
        (2, 2, {}, 4, 1),
        (16, 16, {"LOCAL_WORLD_SIZE": "8"}, 8, 2),  # all ranks in one cpuset
        (32, 32, {"SLURM_NTASKS_PER_NODE": "1", "MS_WORKER_NUM": "8"}, 8, 4),  # Slurm's one task is msrun
        (32, 32, {"SLURM_NTASKS_PER_NODE": "4"}, 64, 8),
    ],
)
def test_a_rank_takes_its_share_of_the_cores(monkeypatch, tmp_path, launcher, own, variables, world_size, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(launcher if process else own)))
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    assert cores.cores_per_rank(world_size) == expected


@pytest.mark.parametrize(
    ("own_cgroups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "1600000 100000"}, 2),
        ("0::/pod/job", {"pod/cpu.max": "2400000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 12),
        ("4:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 12),
    ],
)
def test_the_ranks_of_a_container_share_its_cpu_quota(monkeypatch, tmp_path, own_cgroups, files, expected):
    for name, text in (files | {"own": own_cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))
    monkeypatch.setattr(os, "environ", {"LOCAL_WORLD_SIZE": "8"})
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "OWN_CGROUPS", tmp_path / "own")
    assert cores.cores_per_rank(8) == expected


def test_a_store_may_ask_for_more_threads_and_the_setting_overrides_both():
    assert Pool("test").lend(partial(thread_count, 40)) == 40
    assert Pool("test", threads=3).lend(partial(thread_count, 40)) == 3


@pytest.mark.parametrize("blocking", [False, True])
def test_with_one_thread_no_two_transfers_run_together(root, blocking):
    class Counting(WatchedDisk):
        def around(self, call, path, carry_out, *arguments):
            if call in ("write", "read_into") and path.suffix == ".safetensors":
                assert only_one.acquire(blocking=False)
                time.sleep(0.005)
                only_one.release()
            return carry_out()

    only_one, saved, loaded = threading.Lock(), np.arange(5 << 20, dtype="f4"), np.zeros(5 << 20, "f4")
    with Checkpointer(root, threads=1, store=Counting()) as ckpt:
        ckpt.save(1, {"w": saved}, {"adam_m.w": saved}, blocking=blocking)
        ckpt.resume({"w": loaded})
    assert np.array_equal(loaded, saved)


def test_tasks_run_side_by_side_and_their_results_come_in_order():
    all_in = threading.Barrier(4)
    assert run_all((lambda n=n: (all_in.wait(30), n)[1] for n in range(8)), lambda: 4) == list(range(8))


def test_tasks_within_tasks_need_no_free_thread():
    with closing(Pool("test", threads=2)) as pool:
        inner = partial(run_all, [partial(int, 1)] * 5)
        assert pool.lend(partial(run_all, [inner] * 5)) == [[1] * 5] * 5


def test_work_goes_on_where_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    tasks = [partial(int, number) for number in range(5)]
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert run_all(tasks, lambda: 4) == list(run_ahead(tasks, threads=2, ahead=2)) == list(range(5))


@pytest.mark.parametrize("blocking", [False, True])
def test_a_failed_save_names_its_step_and_the_rank_at_fault(root, blocking):
    def body(group):
        disk = FailingDisk(lambda call, path: call == "write" and path.suffix == ".state")
        with Checkpointer(root, group=group, store=disk) as ckpt:
            if group.rank == 2:
                disk.arm(0, persistent=True)
            with pytest.raises(SaveFailedError) as raised:
                ckpt.save(7, {"w": np.ones(3)}, blocking=blocking).wait()
        return raised.value.step, raised.value.rank

    assert run_ranks(3, body) == [(7, 2)] * 3
