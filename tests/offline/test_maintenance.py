import shutil

import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    InvalidArgumentError,
    KeepBest,
    KeepEvery,
    RootInUseError,
    offline,
)
from tests.offline.jobs import TRACKER, file_in, flip, foreign_root
from tests.support.steps import contents, folder, resume, resumed, save, state, steps_in, write_steps


def leave_behind(root):
    (leftover := root / ".mindformers_ckpt" / "0123" / "data").mkdir(parents=True)
    (leftover / "part").write_bytes(b"12345")


def test_a_plan_deletes_nothing_and_is_what_happens(root):
    write_steps(root, 1, 2, 3, 4, 5)
    leave_behind(root)
    before = contents(root)
    plan = offline.prune(root, keep_last=2, keep=KeepEvery(2))
    assert contents(root) == before
    assert [(r.step, r.nbytes > 5) for r in plan.removals] == [(1, True), (3, True), (None, False)]
    done = offline.prune(root, keep_last=2, keep=KeepEvery(2), delete=True)
    assert done.removals == plan.removals and steps_in(root) == done.kept == [2, 4, 5]
    assert not (root / ".mindformers_ckpt").exists()
    assert resumed(root).step == 5


def test_with_no_policy_only_leftovers_go(root):
    write_steps(root, 1, 2)
    leave_behind(root)
    assert [removal.step for removal in offline.prune(root, delete=True).removals] == [None]
    assert steps_in(root) == [1, 2]


def test_a_running_job_is_left_alone(root):
    with Checkpointer(root) as ckpt:
        for step in (1, 2):
            save(ckpt, step, blocking=True)
        leave_behind(root)
        before = contents(root)
        assert offline.prune(root, delete=True).removals == []  # its leftovers may be its save under way
        with pytest.raises(RootInUseError):
            offline.rollback(root, 1)
        assert contents(root) == before
        save(ckpt, 3, blocking=True)
    assert steps_in(root) == [1, 2, 3]


def test_the_newest_intact_step_is_never_removed(root):
    write_steps(root, 1, 2, 3)
    flip(file_in(root, "*opt*", 3))
    assert list(offline.prune(root, keep_last=1, delete=True).damaged) == [3]
    assert steps_in(root) == [2, 3]
    flip(file_in(root, "*opt*", 2))
    with pytest.raises(DamagedCheckpointError, match="none is intact"):
        offline.prune(root, keep_last=1, delete=True)
    assert steps_in(root) == [2, 3]


def test_nor_is_the_newest_intact_optimizer_state(root):
    with Checkpointer(root) as ckpt:
        for step in (1, 2, 3):
            save(ckpt, step)
        for step in (4, 5):
            ckpt.save(step, state(step)[0])
    flip(file_in(root, "*opt*", 3))
    assert offline.prune(root, keep_last=1, delete=True).kept == [2, 3, 5]


def test_best_and_pinned_steps_stay_and_a_mistyped_metric_is_refused(root):
    with Checkpointer(root) as ckpt:
        for step, loss in enumerate([5, 1, 4, 3], 1):
            save(ckpt, step, metrics={"loss": loss}, pin=step == 1)
    with pytest.raises(InvalidArgumentError, match="nearest valid one is 'loss'"):
        offline.prune(root, keep=KeepBest("los"), delete=True)
    assert offline.prune(root, keep=KeepBest("loss"), delete=True).kept == steps_in(root) == [1, 2, 4]


def test_mindformers_steps_are_pruned_but_not_one_that_it_may_be_writing(root):
    foreign_root(root, 100, 200, 300, 400, tracked=300)
    offline.prune(root, keep_last=2, delete=True)
    assert sorted(path.name for path in root.iterdir()) == [folder(root, n).name for n in (200, 300, 400)] + [TRACKER]


def test_a_mindformers_step_that_is_a_base_stays(root):
    foreign_root(root, 100, 200, 300)
    with Checkpointer(root, base=folder(root, 100), overwrite=True) as ckpt:
        ckpt.save(400, {}, {"m": np.ones(1)}, trainable_only=True)
    offline.rollback(root, 300)
    assert offline.prune(root, keep_last=1, delete=True).kept == [100, 300, 400]


def test_no_step_goes_while_it_is_unknown_which_is_the_latest(root):
    write_steps(root, 1, 2)
    (root / TRACKER).unlink()
    with pytest.raises(DamagedCheckpointError, match="mfckpt rollback"):
        offline.prune(root, keep_last=1, delete=True)


def test_only_a_root_is_changed(root, tmp_path):
    write_steps(root, 1)
    with pytest.raises(InvalidArgumentError, match="give its root"):
        offline.prune(folder(root, 1), delete=True)
    for path in (tmp_path, tmp_path / "typo"):
        with pytest.raises(CheckpointNotFoundError):
            offline.rollback(path)
    assert list(tmp_path.iterdir()) == [root]


def test_a_job_carries_on_from_a_rollback_and_it_can_be_undone(root):
    write_steps(root, 1, 2, 3)
    done = offline.rollback(folder(root, 1))
    assert (done.step, done.previous_step, done.later_steps) == (1, 3, [2, 3])
    with Checkpointer(root) as ckpt:
        assert resume(ckpt).step == 1
        save(ckpt, 4)
    assert [info.step for info in offline.list_steps(root).steps if info.on_resume_path] == [1, 4]
    offline.rollback(root, 3)
    assert resumed(root).step == 3


def test_a_rollback_to_a_damaged_or_absent_step_changes_nothing(root):
    write_steps(root, 1, 2)
    flip(file_in(root, "*model*", 1))
    before = contents(root)
    for path, step, error in (
        (root, 1, DamagedCheckpointError),
        (root, 5, CheckpointNotFoundError),
        (folder(root, 2), 1, InvalidArgumentError),
    ):
        with pytest.raises(error):
            offline.rollback(path, step)
    assert contents(root) == before


@pytest.mark.parametrize("tracker", [None, "", "garbage", "9", "3"])
def test_a_tracker_is_mended_to_the_newest_intact_step(root, tracker):
    write_steps(root, 1, 2, 3)
    flip(file_in(root, "*model*", 3))
    (root / TRACKER).unlink() if tracker is None else (root / TRACKER).write_text(tracker)
    assert list(offline.rollback(root).skipped) == [3]
    assert (root / TRACKER).read_text() == "2"


def test_the_tracker_that_an_asynchronous_mindformers_job_left_dangling(root):
    foreign_root(root, 100, 200, 300, tracked=100)
    shutil.rmtree(folder(root, 100))
    file_in(root, "*opt*", 300).unlink()
    assert offline.rollback(root).step == 200
    assert (root / TRACKER).read_text() == "200"


def test_an_edited_common_json_costs_no_step(root):
    write_steps(root, 1, 2)
    (folder(root, 2) / "common.json").write_text("{}")
    done = offline.rollback(root)
    assert done.step == 2 and "common.json has changed" in done.notes[0]


def test_the_old_copy_of_a_step_that_was_saved_again_is_a_leftover(root):
    write_steps(root, 1, 2, 3)
    shutil.copytree(folder(root, 1), root / ".replaced-iteration_00000001")
    folder(root, 3).rename(root / ".replaced-iteration_00000003")
    done = offline.prune(root, keep_last=1, delete=True)
    assert [removal.step for removal in done.removals] == [1, 2, None]
    assert [info.step for info in offline.list_steps(root).steps] == [resumed(root).step] == [3]
