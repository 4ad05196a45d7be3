"""What a call costs does not depend on how many came before it."""

import gc
import shutil
import threading
import time
from collections import Counter

import numpy as np
import psutil
import pytest

from mindformers_ckpt import AsyncSaveManager, Checkpointer, KeepBest, KeepEvery, open_checkpoint, save_checkpoint
from tests.support.disks import HeldDisk, WatchedDisk
from tests.support.steps import folder, resume, save, state, steps_in, write_steps


class CountingDisk(WatchedDisk):
    def __init__(self):
        self.counts = Counter()

    def around(self, call, path, carry_out, *arguments):
        self.counts[call] += 1
        return carry_out()

    def count(self, action):
        self.counts.clear()
        action()
        return self.counts["open"]


@pytest.mark.parametrize("policy", [{}, {"keep": KeepEvery(1), "keep_last": 2}], ids=["keep all", "policies"])
def test_files_opened_by_a_resume_a_save_and_an_open(root, policy, monkeypatch):
    costs = []
    for first, last in ((0, 35), (37, 135)):
        write_steps(root, *range(first, last), **policy)
        disk = CountingDisk()
        disk.use_everywhere(monkeypatch)
        with Checkpointer(root, store=disk, **policy) as ckpt:
            actions = [lambda: resume(ckpt), *[lambda n=n: save(ckpt, n).wait() for n in (last, last + 1)]]
            costs.append([*map(disk.count, actions), disk.count(lambda: open_checkpoint(root))])
    (resumed, first_save, saved, opened), later = costs
    assert (later[0], later[2], later[3]) == (resumed, saved, opened)
    assert later[1] <= first_save + 50  # at most 25 steps are not in the cache yet, and each is opened twice


def test_a_steady_save_lists_no_root_and_prunes_as_if_it_had(root):
    listed, losses = [], np.random.default_rng(0).random(60)
    disk = HeldDisk(lambda call, path: listed.append((call, path)))
    with Checkpointer(root, keep_last=2, keep=[KeepEvery(4), KeepBest("loss", 3)], store=disk) as ckpt:
        for step, loss in enumerate(losses):
            save(ckpt, step, metrics={"loss": loss}, pin=step == 9).wait()
            assert steps_in(root) == sorted(
                {*range(0, step + 1, 4), *np.argsort(losses[: step + 1])[:3], max(0, step - 1), step, min(step, 9)}
            )
            assert step == 0 or ("list_folder", root) not in listed
            listed.clear()


def test_nothing_is_pruned_on_the_word_of_the_cache(root, tmp_path):
    write_steps(root, *range(30))
    write_steps(tmp_path / "other", 3)
    shutil.rmtree(folder(root, 3))
    shutil.move(folder(tmp_path / "other", 3), root)
    write_steps(root, 30, 31, keep_last=1)
    assert steps_in(root) == [3, 31]


@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: data.replace(b"sequence", b"sequencf")])
def test_a_damaged_cache_is_ignored(root, spoil):
    write_steps(root, *range(30))
    (root / ".summaries").write_bytes(spoil((root / ".summaries").read_bytes()))
    write_steps(root, 30, keep_last=2)
    assert steps_in(root) == [29, 30]


@pytest.mark.parametrize("manager", [None, AsyncSaveManager()], ids=["blocking", "background"])
def test_a_new_folder_for_each_save_keeps_memory_threads_and_descriptors_flat(tmp_path, manager):
    weights, process = {"w": np.ones(8 << 20, np.uint8)}, psutil.Process()

    def usage_after(steps):
        for step in steps:
            shutil.rmtree(
                save_checkpoint(step, weights, None, manager, save_checkpoint_path=tmp_path / str(step)).wait()
            )
        gc.collect()
        time.sleep(0.05)
        return process.memory_info().rss, threading.active_count(), process.num_fds()

    early, late = usage_after(range(2)), usage_after(range(2, 22))
    assert late[0] - early[0] < 16 << 20 and late[1:] == early[1:]


def test_roots_that_take_turns_are_each_still_one_run(tmp_path):
    for step in range(15):
        save_checkpoint(step, *state(step), keep_max_num=1, save_checkpoint_path=tmp_path / str(step % 5))
    assert [steps_in(tmp_path / str(number)) for number in range(5)] == [[10], [11], [12], [13], [14]]
