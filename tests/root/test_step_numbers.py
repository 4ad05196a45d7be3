"""A step number that comes round again destroys nothing that retention wants, or that another run saved."""

import shutil

import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    KeepBest,
    RootInUseError,
    load_checkpoint,
    offline,
    open_checkpoint,
    save_checkpoint,
)
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from tests.support.disks import PowerLossDisk, restore
from tests.support.paths import DATA
from tests.support.steps import folder, resume, resumed, save, state, write_steps
from tests.support.tensors import parameter


def values_in(root):
    return sorted(float(open_checkpoint(path).read("shared")[0]) for path in root.glob("*iteration_0*"))


def test_the_best_step_outlives_a_rollback_until_a_better_one_comes(root):
    with Checkpointer(root, keep=KeepBest("loss"), keep_last=1) as ckpt:
        save(ckpt, 10, 5, metrics={"loss": 5}, pin=True)
        save(ckpt, 20, 1, metrics={"loss": 1}).wait()
        resume(ckpt, path=folder(root, 10))
        save(ckpt, 20, 7, metrics={"loss": 7})
        save(ckpt, 30, 8, metrics={"loss": 8}).wait()
        assert values_in(root) == [1, 5, 8]
        save(ckpt, 30, 0.5, metrics={"loss": 0.5})
        save(ckpt, 30, 9, metrics={"loss": 9})
    assert values_in(root) == [0.5, 5, 9]


@pytest.mark.parametrize(("keep_last", "expected"), [(None, [1, 2, 3, 4, 5, 6]), (4, [3, 4, 5, 6]), (1, [6])])
def test_a_counter_that_restarts(root, keep_last, expected):
    with Checkpointer(root, keep_last=keep_last) as ckpt:
        for value, step in enumerate([1, 2, 3] * 2, 1):
            save(ckpt, step, value)
    assert values_in(root) == expected
    assert resumed(root).extra["value"] == 6
    assert len(offline.list_steps(root).steps) == len(offline.verify(root, all_steps=True).steps) == len(expected)


def test_a_resume_falls_back_to_a_step_that_was_kept_aside(root):
    with Checkpointer(root) as ckpt:
        for value, step in enumerate([1, 2, 1], 1):
            save(ckpt, step, value)
    for step in (1, 2):
        (folder(root, step) / "rank-0000000.state").unlink()
    assert resumed(root).extra["value"] == 1


def test_one_number_for_every_save_keeps_all_but_what_is_saved_again_unchanged(root):
    with Checkpointer(root) as ckpt:
        for value in (1, 2, 2, 3):
            save(ckpt, 7, value)
    with Checkpointer(root) as ckpt:
        resume(ckpt)
        save(ckpt, 7, 3)
    assert values_in(root) == [1, 2, 3]


def kept_best(root):
    """A run whose step 20 has been kept aside by a rollback. Returns that step's folder."""
    write_steps(root, 10, 20)
    with Checkpointer(root) as ckpt:
        resume(ckpt, path=folder(root, 10))
        save(ckpt, 20, 21)
    return next(root.glob("kept_*"))


@pytest.mark.parametrize("given", ["kept", "link"])
def test_a_base_is_protected_whatever_it_is_called(root, tmp_path, given):
    base = kept_best(root)
    if given == "link":
        (base := tmp_path / "best").symlink_to(folder(root, 10))
    value = open_checkpoint(base).read("shared")[0]
    with Checkpointer(tmp_path / "lora", base=base) as ckpt:
        ckpt.save(1, state(value)[0] | {"lora_a": parameter(np.ones(2, "f4"), "lora_a")}, trainable_only=True)
    write_steps(root, 30, 40, keep_last=1)
    assert open_checkpoint(tmp_path / "lora", with_base=True).read("shared")[0] == value


@pytest.mark.parametrize("name", ["", "iteration_00000020"])
def test_an_adapter_finds_its_base_after_that_was_kept_aside_and_its_number_pruned(root, tmp_path, name):
    write_steps(root, 10, 20)
    model = state(20)[0] | {"lora_a": parameter(np.ones(2, "f4"), "lora_a")}
    with Checkpointer(tmp_path / "lora", base=root / name) as ckpt:
        ckpt.save(1, model, trainable_only=True)
    with Checkpointer(root, keep_last=1) as ckpt:
        resume(ckpt, path=folder(root, 10))
        for step in (20, 30):
            save(ckpt, step, step + 1)
    model["shared"][:] = 0
    with Checkpointer(tmp_path / "lora", base=root / name) as ckpt:
        assert ckpt.resume(model).step == 1 and model["shared"][0] == 20
        ckpt.save(2, model, trainable_only=True)
    assert open_checkpoint(tmp_path / "lora").names() == ["lora_a"]


def test_a_job_that_starts_from_a_kept_step_does_not_go_back_at_each_restart(root):
    kept = kept_best(root)

    def job():
        callback, trainer, (weights, moments) = CheckpointCallback(root, load_path=kept), TrainerState(), state(0)
        callback.on_train_begin(None, trainer, model=weights, optimizer=moments)
        trainer.advance()
        callback.on_train_end(None, trainer, model=weights, optimizer=moments)

    job()
    with pytest.raises(RootInUseError, match="has gone on from there to step 21"):
        job()


def test_prune_keeps_the_kept_step_that_a_resume_would_take(root):
    kept = kept_best(root)
    with Checkpointer(root) as ckpt:
        resume(ckpt, path=kept)
        save(ckpt, 40, float("nan"))
    offline.prune(root, keep_last=1, delete=True)
    assert resumed(root).path == kept


def test_a_root_that_was_emptied_forgets_its_old_branch(root):
    kept_best(root)
    for path in root.glob("[!.]*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    write_steps(root, 1, 2)
    (folder(root, 2) / "manifest.json").unlink()
    assert resumed(root).step == 1


def test_another_runs_steps_are_kept_aside_for_good(root):
    write_steps(root, 1, 2)
    for step in (1, 2, 3):
        save_checkpoint(step, *state(10 * step), keep_max_num=1, save_checkpoint_path=root)
    assert values_in(root) == [1, 2, 30]


@pytest.mark.parametrize("lost", ["manifest.json", None])
def test_so_are_steps_that_we_did_not_write_or_cannot_read(root, lost):
    if lost:
        write_steps(root, 100)
        (folder(root, 100) / lost).unlink()
    else:
        shutil.copytree(DATA / "mindformers/single_card", root)
    (old,) = root.glob("iteration_*")
    before = {file.name: file.read_bytes() for file in old.iterdir()}
    save_checkpoint(int(old.name[-8:]), *state(1), keep_max_num=1, save_checkpoint_path=root)
    (kept,) = root.glob("kept_*")
    assert {file.name: file.read_bytes() for file in kept.iterdir()} == before


@pytest.mark.parametrize("later", [[], [50]], ids=["the same start", "a later one"])
def test_a_second_experiment_leaves_the_first_alone(root, tmp_path, later):
    for experiment in (100, 200):
        write_steps(tmp_path / "start", *([5] if experiment == 100 else later))
        with Checkpointer(root, keep_last=1, overwrite=True) as ckpt:
            resume(ckpt, path=tmp_path / "start")
            for step in (6, 7):
                save(ckpt, step, experiment + step)
    assert values_in(root) == [107, 207]


def test_a_run_that_is_mirrored_in_a_second_root_carries_on_there_too(root, tmp_path):
    write_steps(root, 0)
    for first in (1, 3):
        Checkpointer(tmp_path / "mirror").close()  # as a restart would, it makes the functions forget the root
        load_checkpoint(root, *state(0))
        for step in (first, first + 1):
            for path in (root, tmp_path / "mirror"):
                save_checkpoint(step, *state(step), keep_max_num=1, save_checkpoint_path=path)
    assert values_in(root) == values_in(tmp_path / "mirror") == [4]


def test_a_power_loss_never_takes_the_step_that_is_being_kept_aside(tmp_path):
    (top := tmp_path / "live").mkdir()
    disk = PowerLossDisk(top)
    with Checkpointer(top / "ckpt", keep_last=1, store=disk) as ckpt:
        save(ckpt, 5, 1, pin=True).wait()
        disk.states.clear()
        save(ckpt, 5, 2)
    for number, tree in enumerate(disk.states):
        restore(tree, tmp_path / str(number))
        write_steps(tmp_path / str(number) / "ckpt", 6, keep_last=1)
        assert values_in(tmp_path / str(number) / "ckpt") == [1, 6]
    assert len(disk.states) > 3
