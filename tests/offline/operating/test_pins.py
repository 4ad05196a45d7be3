"""Pins made after a save, and their race with the job that prunes."""

import shutil
import threading
from contextlib import suppress
from itertools import count

import pytest

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    CheckpointPrunedError,
    DamagedCheckpointError,
    InvalidArgumentError,
    PosixStore,
    follow,
    locate,
    offline,
)
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root import holding
from tests.offline.operating.test_following import commit
from tests.support.buckets import in_memory, steps_in, strays_in, value_in, watched
from tests.support.paths import REPO
from tests.support.steps import resume, write_steps


def test_a_running_job_honours_pins_and_unpins_of_both_kinds(root):
    with Checkpointer(root, keep_last=1) as ckpt:
        commit(ckpt, 1, pin=True)
        commit(ckpt, 2)
        assert offline.pin(root) == offline.Pin((root / paths.step_folder(2)).public, 2, True, True)
        assert not offline.pin(root, 2).changed and not offline.pin(root / paths.step_folder(1)).changed
        commit(ckpt, 3, 4, 5)
        assert steps_in(root) == [1, 2, 5]
        assert offline.unpin(root, 1).changed and not offline.unpin(root, 1).changed
        assert offline.pin(root, 1).changed
        commit(ckpt, 6)
        assert steps_in(root) == [1, 2, 6]
        offline.unpin(root, 1)
        commit(ckpt, 7)
        assert steps_in(root) == [2, 7]
        offline.unpin(root / paths.step_folder(2))
        commit(ckpt, 8)
    assert steps_in(root) == [8] and not strays_in(root)


def test_a_pin_stays_with_its_step_when_the_number_is_saved_again(root):
    write_steps(root, 1, 2)
    offline.pin(root, 2)
    offline.rollback(root, 1)
    write_steps(root, 2, 3, 4, keep_last=1)
    kept, latest = offline.list_steps(root).steps
    assert (kept.step, kept.kept_aside, value_in(kept.path), latest.step) == (2, True, 2, 4)
    assert offline.unpin(root, 2).path == kept.path
    assert offline.prune(root, keep_last=1, delete=True).kept == [4]


def test_what_cannot_be_pinned_is_named(root):
    write_steps(root, 1, 2)
    for change in (offline.pin, offline.unpin):
        for arguments in ((root, 7), (root / paths.step_folder(7),)):
            with pytest.raises(CheckpointNotFoundError, match="has no step 7, only 1, 2"):
                change(*arguments)
        with pytest.raises(CheckpointNotFoundError, match="the root and then the number"):
            change(root / "1")
        with pytest.raises(InvalidArgumentError, match="is step 1, not 2"):
            change(root / paths.step_folder(1), 2)
    with pytest.raises(InvalidArgumentError, match="which of its steps"):
        offline.unpin(root)
    (root / paths.step_folder(1) / paths.MANIFEST).put(b"{")
    with pytest.raises(DamagedCheckpointError):
        offline.pin(root, 1)
    assert not (root / paths.HOLDS).exists()


def test_following_the_advice_clears_the_removal_that_a_dead_job_had_begun(root, monkeypatch):
    monkeypatch.setattr(holding, "PATIENCE", 0)
    write_steps(root, 1, 2)
    (root / paths.WORK).make_folder()
    (root / paths.WORK / f"removing~dead~{paths.step_folder(1)}").put(b"")
    with pytest.raises(CheckpointPrunedError, match="mfckpt prune ROOT --yes"):
        offline.pin(root, 1)
    offline.prune(root, delete=True)
    assert offline.pin(root, 1).pinned


def with_interloper(root, at, interlope):
    """The same root, with `interlope` called before the change of that number. Also a list that says if it was."""
    numbers, came = count(), []

    def before():
        if threading.current_thread() is threading.main_thread() and next(numbers) == at:
            came.append(True)
            interlope()

    if not root.store.renames:
        return watched(
            root, lambda verb, key, carry_out: (verb in ("write to", "remove") and before()) or carry_out()
        ), came

    class Interloped(PosixStore):
        def __getattribute__(self, name):
            if name in ("put", "rename", "sync", "delete_files"):
                before()
            return super().__getattribute__(name)

    return locate(str(root), store=Interloped()), came


@pytest.mark.parametrize("interloper", ["pin", "job"])
@pytest.mark.parametrize("next_step", [2, 1], ids=["pruned", "replaced"])
@pytest.mark.parametrize("kind", ["posix", "memory"])
def test_an_acknowledged_pin_holds_wherever_it_meets_the_job(tmp_path, monkeypatch, kind, next_step, interloper):
    monkeypatch.setattr(holding, "PATIENCE", 0)
    outcomes = set()
    for at in count():
        write_steps(root := in_memory() if kind == "memory" else locate(tmp_path / str(at)), 1)
        pinned = []

        def pin(where=root, pinned=pinned):
            with suppress(CheckpointNotFoundError):
                pinned.append(offline.pin(where, 1))

        def job(where=root):
            with Checkpointer(where, keep_last=1) as ckpt:
                resume(ckpt)
                commit(ckpt, next_step)

        watched_root, came = with_interloper(root, at, pin if interloper == "pin" else job)
        (job if interloper == "pin" else pin)(watched_root)
        if not came:
            break
        write_steps(root, 3, keep_last=1)
        old = [value_in(info.path) for info in offline.list_steps(root).steps if info.step == 1]
        assert old == [1] or not pinned, at
        outcomes.add(bool(pinned))
    assert outcomes == {True, False}


def test_mindformers_own_steps_are_followed_and_pinned_too(tmp_path):
    shutil.copytree(REPO / "tests/data/mindformers/single_card", root := tmp_path / "ckpt")
    first = next(readers := follow(root, timeout=0))
    for step in (200, 300, 400):
        shutil.copytree(first.path, root / paths.step_folder(step))
    (root / paths.TRACKER).write_text("300")  # step 400 is still being written
    offline.pin(root, 200)
    assert offline.prune(root, keep_last=1, delete=True).kept == [100, 200, 300, 400]
    assert [reader.path.name for reader in readers] == [paths.step_folder(200), paths.step_folder(300)]
    assert offline.prune(root, keep_last=1, delete=True).kept == [200, 300, 400]
