"""How many threads there are, and that none outlives its call."""

import os
import threading
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, SaveFailedError
from mindformers_ckpt.threads import Pool, cores_per_rank, run_ahead, run_all, thread_count
from tests.support.disks import FailingDisk, WatchedDisk
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(
    ("cores", "allowed", "launcher", "world_size", "expected"),
    [(96, 96, None, 1, 16), (96, 96, None, 64, 12), (96, 96, "16", 64, 6), (96, 4, "8", 8, 4), (2, 2, None, 4, 1)],
)
def test_a_rank_takes_its_share_of_the_cores(monkeypatch, cores, allowed, launcher, world_size, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", launcher or "")
    assert cores_per_rank(world_size) == expected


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
