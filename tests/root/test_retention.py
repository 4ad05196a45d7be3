import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    DamagedCheckpointError,
    KeepBest,
    KeepEvery,
    KeepSteps,
    MismatchError,
    RootInUseError,
    SaveFailedError,
    load_checkpoint,
    open_checkpoint,
    save_checkpoint,
)
from mindformers_ckpt.offline import prune, verify
from tests.support.disks import FailingDisk
from tests.support.oracle import unique
from tests.support.paths import DATA
from tests.support.ranks import run_ranks
from tests.support.steps import folder, resume, resumed, save, state, steps_in, write_steps
from tests.support.tensors import parameter, raw_bytes, sharded


def test_everything_is_kept_by_default_and_a_restart_prunes_its_own_run(root):
    write_steps(root, 1, 2, 3)
    assert steps_in(root) == [1, 2, 3]
    write_steps(root, 4, keep_last=2)
    assert steps_in(root) == [3, 4]


def test_a_step_stays_if_any_policy_wants_it(root):
    losses = {3: 0.1, 4: float("nan"), 6: 0.2, 8: float("-inf")}

    def body(group):
        keep = [KeepEvery(5), KeepBest("loss", 2), KeepBest("loss", mode="max"), KeepSteps([1])]
        with Checkpointer(root, keep_last=2, keep=keep, group=group) as ckpt:
            for step in range(1, 14):
                # Only the last stage knows the loss.
                save(
                    ckpt, step, metrics={"loss": losses.get(step, 1 / step + 1) if group.rank else None}, pin=step == 7
                )

    run_ranks(2, body)
    assert steps_in(root) == [1, 3, 5, 6, 7, 10, 12, 13]


def test_after_a_rollback_latest_is_the_last_commit(root):
    write_steps(root, 10, 20, 30)
    with Checkpointer(root, keep_last=2) as ckpt:
        resume(ckpt, path=folder(root, 10))
        save(ckpt, 15).wait()
        assert open_checkpoint(root).step == 15
        assert steps_in(root) == [10, 15, 30]
        save(ckpt, 20, 21)
    assert steps_in(root) == [15, 20]
    assert resumed(root).extra["value"] == 21


@pytest.mark.parametrize("lost", ["manifest.json", "rank-0000000.state"])
def test_fallback_never_lands_on_a_branch_that_was_rolled_back(root, lost):
    write_steps(root, 10, 20, 30)
    (root / "latest_checkpointed_iteration.txt").write_text("10")
    write_steps(root, 11, 12)
    shutil.rmtree(folder(root, 11))
    (folder(root, 12) / lost).unlink()
    assert resumed(root).step == 10


def test_the_newest_step_with_optimizer_state_stays(root):
    with Checkpointer(root, keep_last=1) as ckpt:
        save(ckpt, 1)
        save(ckpt, 2)
        for step in (3, 4):
            ckpt.save(step, state(step)[0])
    assert steps_in(root) == [2, 4]


def test_another_runs_steps_and_the_users_files_are_never_pruned(root):
    write_steps(root, 1, 2)
    (root / "notes.txt").write_text("mine")
    (root / "iteration_00000001.bak").mkdir()
    with Checkpointer(root, keep_last=1, overwrite=True) as ckpt:
        save(ckpt, 3)
        save(ckpt, 4)
    assert sorted(path.name[-6:] for path in root.glob("[!.]*")) == [
        "000001",
        "000002",
        "000004",
        "01.bak",
        "es.txt",
        "on.txt",
    ]


def test_pruning_a_linked_step_leaves_its_target(root, tmp_path):
    write_steps(root, 1)
    folder(root, 1).symlink_to(shutil.move(folder(root, 1), tmp_path / "archive"))
    write_steps(root, 2, keep_last=1)
    assert steps_in(root) == [2]
    assert open_checkpoint(tmp_path / "archive").read("shared")[0] == 1


def lora(value, base_value=1.0):
    frozen = {"w": parameter(unique("w", (4, 2)) * base_value, "w", trainable=False)}
    adapter = {"w_lora_a": parameter(np.full(2, value, "f4"), "w_lora_a")}
    return frozen | adapter | {"mlp.expert_bias": parameter(np.full(2, value, "f4"), "mlp.expert_bias", False)}


@pytest.fixture
def base(tmp_path):
    with Checkpointer(tmp_path / "base") as ckpt:
        ckpt.save(0, {"w": lora(0)["w"]})
    return tmp_path / "base"


@pytest.mark.usefixtures("transfer_path")
def test_a_trainable_only_step_resumes_with_its_base_on_another_layout(root, base):
    with Checkpointer(root, base=base) as ckpt:
        ckpt.save(5, lora(3), {"adam_m.w_lora_a": np.ones(2)}, trainable_only=True)
    assert open_checkpoint(root).names() == ["adam_m.w_lora_a", "mlp.expert_bias", "w_lora_a"]
    assert "w" in open_checkpoint(root, with_base=True).names()

    def body(group):
        target = lora(0) | {"w": sharded("w", np.zeros((4, 2), "f4"), (2,), (0, -1), (0, 1), group.rank)}
        with Checkpointer(root, group=group) as ckpt:
            assert ckpt.resume(target, {"adam_m.w_lora_a": np.zeros(2)}).step == 5
        assert raw_bytes(target["w"]) == np.split(unique("w", (4, 2)), 2)[group.rank].tobytes()
        assert target["w_lora_a"].asnumpy().tolist() == target["mlp.expert_bias"].asnumpy().tolist() == [3, 3]

    run_ranks(2, body)


@pytest.mark.parametrize("kind", ["ours", "mindformers"])
def test_a_copied_base_is_accepted_and_a_different_one_refused(root, base, tmp_path, kind):
    if kind == "mindformers":
        base = Path(shutil.copytree(DATA / "mindformers/single_card", tmp_path / "theirs"))
    adapter = {"w_lora_a": lora(3)["w_lora_a"]}
    with Checkpointer(root, base=base) as ckpt:
        ckpt.save(5, adapter, trainable_only=True)
    copy = shutil.copytree(base, tmp_path / "copy", copy_function=shutil.copyfile)
    for removed in (base, *root.glob("base_*"), *copy.glob("*/used_by")):  # nothing else may hold the weights
        shutil.rmtree(removed)
    with pytest.raises(MismatchError, match="If the base has moved"):
        load_checkpoint(root, adapter)
    assert load_checkpoint(root, adapter, base=copy).step == 5
    if kind == "ours":
        save_checkpoint(0, {"w": lora(0, 2.0)["w"]}, save_checkpoint_path=copy)
        assert load_checkpoint(root, adapter, base=copy).step == 5  # from the step that was kept aside
        shutil.rmtree(next(copy.glob("kept_*")))
    else:
        file = next(copy.glob("*/*model*"))
        file.write_bytes(file.read_bytes()[:-1] + b"\x77")
    with pytest.raises(MismatchError, match="other base weights"):
        load_checkpoint(root, adapter, base=copy)


def test_frozen_weights_that_the_base_lacks_are_not_dropped(root, base):
    with Checkpointer(root, base=base) as ckpt:
        ckpt.save(1, lora(1) | {"new": np.ones(1)}, trainable_only=True)
    load_checkpoint(root, target := lora(0) | {"new": np.zeros(1)})
    assert target["new"].tolist() == [1] and "w" not in open_checkpoint(root).names()


@pytest.mark.usefixtures("transfer_path")
def test_frozen_weights_that_came_from_elsewhere_are_not_dropped(root, base):
    with Checkpointer(root, base=base) as ckpt:
        ckpt.save(1, lora(1, base_value=2.0), trainable_only=True)
    load_checkpoint(root, target := lora(0))
    assert raw_bytes(target["w"]) == raw_bytes(lora(0, base_value=2.0)["w"])


def test_a_mistyped_metric_prunes_nothing(root, caplog):
    with Checkpointer(root, keep=KeepBest("val_los")) as ckpt:
        for step in (1, 2, 3):
            save(ckpt, step, metrics={"val_loss": step})
    assert steps_in(root) == [1, 2, 3]
    assert "'val_los'" in caplog.text


def test_a_milestone_survives_its_step_number_coming_round_again(root):
    for batch_size, steps in [(8, (4, 5, 6)), (16, (4, 5, 6))]:
        with Checkpointer(root, keep_last=3, keep=KeepSteps([5])) as ckpt:
            resume(ckpt, global_batch_size=batch_size)
            for step in steps:
                save(ckpt, step, step * batch_size, consumed_samples=step * batch_size, global_batch_size=batch_size)
    (kept,) = root.glob("kept_*")
    assert (open_checkpoint(kept).step, open_checkpoint(kept).read("shared")[0]) == (5, 40)
    assert resumed(root).consumed_samples == 96


def test_a_base_in_the_root_is_neither_pruned_nor_replaced(root, tmp_path):
    with Checkpointer(root) as ckpt:
        ckpt.save(0, lora(0))
    with Checkpointer(root, keep_last=1, base=folder(root, 0)) as ckpt:
        ckpt.resume(lora(0))
        for step in (1, 2):
            ckpt.save(step, lora(step), trainable_only=True)
        with pytest.raises(SaveFailedError, match="is the base of step 2"):
            ckpt.save(0, lora(9, 5.0)).wait()
    assert steps_in(root) == [0, 2]
    target = lora(0, 0.0)
    load_checkpoint(shutil.move(root, tmp_path / "moved"), target)
    assert raw_bytes(target["w"]) == raw_bytes(lora(0)["w"])


def test_a_base_of_another_root_is_kept_until_its_note_is_deleted(root, tmp_path):
    with (
        Checkpointer(root, keep_last=1) as pretraining,
        Checkpointer(tmp_path / "lora", base=pretraining.save(0, lora(0)).wait()) as tuning,
    ):
        tuning.save(1, lora(1), trainable_only=True)
        for step in (1, 2):
            pretraining.save(step, lora(0, 1.0 + step))
    assert prune(root, keep_last=1, delete=True).kept == steps_in(root) == [0, 2]
    target = lora(0, 0.0)
    load_checkpoint(tmp_path / "lora", target)
    assert raw_bytes(target["w"]) == raw_bytes(lora(0)["w"])
    assert verify(folder(root, 0)).ok

    [note] = (folder(root, 0) / "used_by").iterdir()
    assert note.read_text() == f"{tmp_path / 'lora'}\n"
    note.unlink()
    assert prune(root, keep_last=1, delete=True).kept == [2]


def test_a_base_of_another_root_outlives_being_replaced(root, base):
    with Checkpointer(root, base=base) as ckpt:
        ckpt.save(1, lora(1), trainable_only=True)
    with Checkpointer(base, overwrite=True) as ckpt:
        ckpt.save(0, {"w": lora(0, 5.0)["w"]})
    target = lora(0, 0.0)
    load_checkpoint(root, target, base=base / "kept_1_iteration_00000000")
    assert raw_bytes(target["w"]) == raw_bytes(lora(0)["w"])


def test_a_read_only_base_still_serves(root, base):
    disk = FailingDisk(lambda call, path: call in ("create", "make_folder") and base in path.parents, errno.EROFS)
    disk.arm()
    with Checkpointer(root, base=base, store=disk) as ckpt:
        ckpt.save(1, lora(1), trainable_only=True)
    shutil.rmtree(base)
    assert load_checkpoint(root, lora(0)).step == 1


def test_a_job_that_did_not_resume_leaves_another_run_alone(root, tmp_path):
    write_steps(root, 10)
    write_steps(tmp_path / "other", 3)
    for before_saving in (
        lambda ckpt: None,
        lambda c: resume(c, path=tmp_path / "other"),
        lambda c: c.resume(*state(0), weights_only=True),
    ):
        with Checkpointer(root) as ckpt:
            before_saving(ckpt)
            for refused in (lambda: save(ckpt, 10, 99), lambda: ckpt.prepare(*state(0))):
                with pytest.raises(RootInUseError, match=r"step 10.*overwrite=True"):
                    refused()
    assert resumed(root).extra["value"] == 10


def test_a_pinned_step_survives_being_saved_again(root):
    with Checkpointer(root) as ckpt:
        for value in (1, 1, 2):
            save(ckpt, 5, value, pin=True)
    assert [open_checkpoint(path).extra["value"] for path in (*root.glob("kept_*"), root)] == [1, 2]


def test_weights_alone_cannot_replace_the_newest_optimizer_state(root):
    with Checkpointer(root, keep_last=1) as ckpt:
        save(ckpt, 2)
        with pytest.raises(SaveFailedError, match="newest optimizer state"):
            ckpt.save(2, state(3)[0]).wait()
    assert resumed(root).extra["value"] == 2


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda step: (step / "manifest.json").unlink()])
def test_the_branch_is_known_even_when_the_latest_manifest_is_lost(root, lose):
    write_steps(root, 10, 20, 30)
    (root / "latest_checkpointed_iteration.txt").write_text("10")
    write_steps(root, 35)
    lose(folder(root, 35))
    assert resumed(root).step == 10
    with Checkpointer(root, overwrite=True) as ckpt:
        save(ckpt, 40)
    lose(folder(root, 40))
    with pytest.raises(DamagedCheckpointError, match="no intact checkpoint"):
        resumed(root)


def test_the_functions_carry_a_loaded_run_on_in_every_root(root, tmp_path):
    write_steps(root, 1, 2)
    load_checkpoint(root, *state(0))
    for path in (tmp_path / "elsewhere", root):
        save_checkpoint(3, *state(3), keep_max_num=1, save_checkpoint_path=path)
    assert steps_in(root) == [3]
