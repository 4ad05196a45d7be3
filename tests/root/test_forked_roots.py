"""Two roots that were trained on from one copy give their steps the same lineage. A root may come to hold both."""

import errno
import shutil
from contextlib import suppress

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, SaveFailedError, StorageError, offline
from tests.support.disks import FailingDisk
from tests.support.steps import folder, resume, resumed, save, write_steps


@pytest.fixture
def merged(tmp_path):
    """A root with steps 30 and 35, each of which is its run's second commit. The tracker names step 35."""
    root, fork = tmp_path / "root", tmp_path / "fork"
    write_steps(root, 10)
    offline.copy(root, fork)
    write_steps(root, 35)
    write_steps(fork, 30)
    offline.copy(fork, root, overwrite=True)
    return root


def test_a_rollback_goes_to_the_step_that_it_was_given(merged):
    for step in (10, 35, 30, 35):
        assert offline.rollback(merged, step).step == step
        assert resumed(merged).step == step


@pytest.mark.parametrize("step", [30, 35])
def test_a_diverged_save_leaves_the_run_on_the_step_that_it_resumed(merged, step):
    with Checkpointer(merged) as ckpt:
        resume(ckpt, path=folder(merged, step))
        save(ckpt, 40, np.nan)
    assert resumed(merged).step == step


@pytest.mark.parametrize("step", [30, 35])
def test_so_do_local_steps_that_are_lost(merged, tmp_path, step):
    with Checkpointer(merged, local=tmp_path / "local") as ckpt:
        resume(ckpt, path=folder(merged, step))
        save(ckpt, 40, local_only=True)
    shutil.rmtree(tmp_path / "local")
    assert resumed(merged).step == step


@pytest.fixture
def twins(tmp_path):
    """A root with two steps 30 of one lineage. Returns it, and the one that is kept aside, whose values are 30."""
    root, fork = tmp_path / "root", tmp_path / "fork"
    write_steps(root, 10)
    offline.copy(root, fork)
    write_steps(root, 30)
    with Checkpointer(fork) as ckpt:
        resume(ckpt)
        save(ckpt, 30, 130)
    offline.copy(fork, root, overwrite=True)
    (kept,) = root.glob("kept_*")
    assert resumed(root).extra["value"] == 130
    return root, kept


@pytest.mark.parametrize("keep_last", [None, 1])
def test_diverged_saves_leave_the_run_on_the_twin_that_is_kept_aside(twins, tmp_path, keep_last):
    root, kept = twins
    with Checkpointer(root, keep_last=keep_last) as ckpt:
        resume(ckpt, path=kept)
        save(ckpt, 40, np.nan)
        save(ckpt, 50, np.nan)
    assert resumed(root).extra["value"] == 30
    offline.copy(root, tmp_path / "backup")
    assert resumed(tmp_path / "backup").extra["value"] == 30


def go_back_to(root, kept, local):
    with Checkpointer(root, local=local) as ckpt:
        resume(ckpt, path=kept)
        save(ckpt, 40, local_only=True)


def test_local_steps_leave_the_run_on_the_twin_that_is_kept_aside(twins, tmp_path):
    root, kept = twins
    go_back_to(root, kept, tmp_path / "local")
    assert resumed(root).extra["value"] == 30


@pytest.fixture
def on_kept(tmp_path):
    """A root whose run has gone back to the step 20 that is kept aside, so that the tracker names step 10."""
    root = tmp_path / "root"
    write_steps(root, 10, 20)
    with Checkpointer(root) as ckpt:
        resume(ckpt, path=folder(root, 10))
        save(ckpt, 20, 120)
    (kept,) = root.glob("kept_*")
    go_back_to(root, kept, tmp_path / "local")
    assert resumed(root).extra["value"] == 20
    return root, kept


@pytest.mark.parametrize("has_local", [False, True])
def test_a_kept_head_that_is_out_of_reach_is_not_passed_over(on_kept, tmp_path, has_local):
    root, kept = on_kept
    disk = FailingDisk(lambda call, path: call == "open" and path == kept / "manifest.json", errno.EACCES)
    with Checkpointer(root, store=disk, local=tmp_path / "local" if has_local else None) as ckpt:
        disk.arm()
        with pytest.raises(StorageError, match="Permission denied"):
            resume(ckpt)
        disk.heal()
        assert resume(ckpt).step == (40 if has_local else 20)


def test_damage_to_a_kept_head_is_reported_and_costs_no_local_step(on_kept, tmp_path):
    root, kept = on_kept
    (kept / "manifest.json").write_bytes(b"{")
    report = resumed(root)
    assert report.step == 10 and kept.name in report.skipped
    with Checkpointer(root, local=tmp_path / "local") as ckpt:
        assert resume(ckpt).step == 40


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_diverged_save_does_not_roll_back_past_a_head_that_is_out_of_reach(on_kept, is_kept):
    root, head = on_kept
    if not is_kept:
        write_steps(root, 25, 30)
        head = folder(root, 30)
    before = resumed(root).step
    disk = FailingDisk(lambda call, path: call == "open" and path == head / "manifest.json", errno.EACCES)
    with Checkpointer(root, store=disk) as ckpt:
        resume(ckpt)
        disk.arm()
        with suppress(SaveFailedError):
            save(ckpt, 50, np.nan).wait()
        disk.heal()
    assert resumed(root).step == before


def test_a_copy_follows_a_rollback_from_a_kept_head_and_the_way_back(on_kept, tmp_path):
    (root, kept), backup = on_kept, tmp_path / "backup"
    for _ in range(2):
        offline.copy(root, backup)
        assert resumed(backup).extra["value"] == 20
        offline.rollback(root, 10)
        offline.copy(root, backup)
        assert resumed(backup).step == 10
        go_back_to(root, kept, tmp_path / "local")
