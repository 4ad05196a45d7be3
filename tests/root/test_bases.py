"""A trainable-only step gives back the weights that were saved, whatever happens to them or to their base."""

import errno
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindformers_ckpt import (
    Checkpointer,
    CheckpointError,
    Conversion,
    LayoutError,
    export_hf,
    load_checkpoint,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.callbacks import CallbackHandler, CheckpointCallback, TrainerState
from mindformers_ckpt.engine.save import frozen
from tests.convert.folders import arrays, assert_same, write_folder
from tests.support.disks import FailingDisk, WatchedDisk
from tests.support.oracle import unique
from tests.support.paths import DATA
from tests.support.ranks import run_ranks
from tests.support.tensors import parameter, sharded, tensor

WEIGHTS = {name: unique(name, (4, 6)) + 100 * number for number, name in enumerate("abc")}
MINDFORMERS = DATA / "mindformers/pp2_dp2_tp2_dedup"


def model(scale=1):
    weights = {name: parameter(value * scale, name, trainable=False) for name, value in WEIGHTS.items()}
    return weights | {"lora": parameter(np.full(2, scale, "f4"), "lora")}


def values(weights):
    return {name: weight.asnumpy().copy() for name, weight in weights.items()}


def loaded(path, **options):
    load_checkpoint(path, target := model(0), **options)
    return values(target)


def nudge(weight, position=-1):
    changed = weight.asnumpy().copy()
    changed.flat[position] += 1
    weight.set_data(tensor(changed))


def write_base(folder, step=1, scale=1):
    with Checkpointer(folder, keep_last=1, overwrite=True) as ckpt:
        ckpt.save(step, {name: value * scale for name, value in WEIGHTS.items()}, {"adam_m.a": np.ones(3)})
    return folder


@pytest.fixture
def base(tmp_path):
    return write_base(tmp_path / "base")


def read_only(base):
    disk = FailingDisk(lambda call, path: call in ("create", "make_folder") and base in path.parents, errno.EACCES)
    disk.arm()
    return disk


_ACTIONS = st.tuples(
    st.sampled_from(["nudge", "toggle", "restore", "restart"]), st.sampled_from("abc"), st.integers(0, 23)
)


@settings(max_examples=15)
@given(st.lists(_ACTIONS, max_size=8))
def test_every_step_has_the_weights_of_its_moment(actions):
    with tempfile.TemporaryDirectory() as top:
        root, base, weights, expected = Path(top, "run"), write_base(Path(top, "base")), model(), {}
        ckpt = Checkpointer(root, base=base)
        for step, (action, name, position) in enumerate([("none", "a", 0), *actions]):
            if action == "nudge":
                nudge(weights[name], position)
            elif action == "toggle":
                weights[name].requires_grad = not weights[name].requires_grad
            elif action == "restore":
                weights[name].set_data(tensor(WEIGHTS[name]))
            elif action == "restart":
                ckpt.close()
                (ckpt := Checkpointer(root, base=base)).resume(weights := model(0))
                assert_same(values(weights), expected[step - 1])
            ckpt.save(step, weights, trainable_only=True)
            expected[step] = values(weights)
        ckpt.close()
        for step, saved in expected.items():
            assert_same(loaded(root / f"iteration_{step:08d}"), saved)


@pytest.mark.usefixtures("transfer_path")
@pytest.mark.parametrize("position", [0, 11, 23])
def test_only_the_weight_that_changed_is_stored(root, base, monkeypatch, position):
    monkeypatch.setattr(frozen, "_PART_BYTES", 20)
    with Checkpointer(root, base=base) as ckpt:
        weights = model()
        assert open_checkpoint(ckpt.save(1, weights, trainable_only=True).wait()).names() == ["lora"]
        nudge(weights["b"], position)
        assert open_checkpoint(ckpt.save(2, weights, trainable_only=True).wait()).names() == ["b", "lora"]
    assert_same(loaded(root), values(weights))


def test_a_change_on_one_rank_is_stored_by_all_that_hold_the_weight(root, base):
    def train(group):
        weights = model() | {"a": sharded("a", WEIGHTS["a"], (3,), (-1, 0), range(3), group.rank)}
        weights["a"].requires_grad = False
        with Checkpointer(root, base=base, group=group, store=read_only(base)) as ckpt:
            ckpt.save(1, weights, trainable_only=True)
            if group.rank:
                nudge(weights["ab"[group.rank - 1]])
            ckpt.save(2, weights, trainable_only=True)
            expected = values(weights)
            for weight in weights.values():
                nudge(weight, 0)
            ckpt.resume(weights)
        assert_same(values(weights), expected)

    run_ranks(3, train)
    assert open_checkpoint(root).names() == ["a", "b", "lora"]


def test_two_stages_whose_frozen_weight_has_come_apart_are_refused(root, base):
    stages = [model(), {"a": model()["a"]}]
    with Checkpointer(root, base=base) as ckpt:
        ckpt.save(1, stages, trainable_only=True)
        nudge(stages[1]["a"])
        with pytest.raises(LayoutError, match="different tensors named 'a'"):
            ckpt.save(2, stages, trainable_only=True)


@pytest.mark.parametrize("is_root", [True, False])
def test_a_base_that_takes_no_note_is_copied_once_and_found_everywhere(root, base, tmp_path, is_root):
    given_base = base if is_root else base / "iteration_00000001"
    with Checkpointer(root, base=given_base, keep_last=1, store=read_only(base)) as ckpt:
        for step in (1, 2):
            ckpt.save(step, model(), trainable_only=True)
    (copy,) = root.glob("base_*")
    files = {file.name: file.stat().st_ino for file in copy.iterdir()}
    assert not any("-opt-" in name for name in files)
    write_base(base, step=2, scale=5)
    shutil.rmtree(base / "iteration_00000001", ignore_errors=True)

    with Checkpointer(root, base=given_base, keep_last=1) as ckpt:
        ckpt.resume(weights := model(0))
        ckpt.save(3, weights, trainable_only=True)
    assert list(root.glob("base_*")) == [copy] and files == {file.name: file.stat().st_ino for file in copy.iterdir()}
    moved = root.rename(tmp_path / "moved")
    assert [step.step for step in offline.list_steps(moved).steps] == [3] and offline.verify(moved).ok
    assert open_checkpoint(moved).names() == ["lora"]
    np.testing.assert_array_equal(open_checkpoint(moved, with_base=True).read("a"), WEIGHTS["a"])
    assert_same(loaded(moved), values(model()))
    origin = write_folder(tmp_path / "origin", values(model()), {})
    assert_same(
        arrays(export_hf(moved, tmp_path / "out", config_from=origin, rules=Conversion(keep="*"))), arrays(origin)
    )

    (file,) = moved.glob("base_*/*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\x01")
    assert not offline.verify(moved).ok


def test_the_callback_resumes_after_mindformers_has_pruned_the_base(root, tmp_path):
    base = Path(shutil.copytree(MINDFORMERS, tmp_path / "theirs"))
    reader = open_checkpoint(base)
    expected = {name: reader.read(name) for name, info in reader.tensors.items() if info.role == "model"}
    for last_step in (1, 2):
        weights = {name: np.zeros_like(value) for name, value in expected.items()}
        callback = CheckpointCallback(root, base_load_path=base, save_trainable_only=True, auto_resume=True)
        handler = CallbackHandler([callback], model=[weights | {"l.lora_a": parameter(np.ones(2, "f4"), "l.lora_a")}])
        handler.on_train_begin(None, state := TrainerState(max_steps=last_step))
        assert state.global_step == last_step - 1
        assert_same(weights, expected)
        state.global_step += 1
        handler.on_train_end(None, state)
        shutil.rmtree(base, ignore_errors=True)
    assert open_checkpoint(root).names() == ["l.lora_a"] and offline.verify(root).ok


def test_bases_that_nothing_prunes_are_not_copied(root, base, tmp_path):
    folder = write_folder(tmp_path / "hf", WEIGHTS, {})
    for name, options in {"hf": {"base": folder, "rules": Conversion(keep="*")}, "noted": {"base": base}}.items():
        with Checkpointer(root / name, **options) as ckpt:
            ckpt.save(1, model(), trainable_only=True)
        assert open_checkpoint(root / name).names() == ["lora"] and not list(root.glob("*/base_*"))


def test_a_copy_is_whole_or_absent_whichever_call_fails(base, tmp_path):
    class Disk(FailingDisk):
        def around(self, call, path, carry_out, *arguments):
            if call == "make_folder" and base in path.parents:
                raise PermissionError(errno.EACCES, "not ours")
            return super().around(call, path, carry_out, *arguments)

    for at in range(1000):
        disk, root = Disk(lambda call, path: base not in path.parents, errno.ENOSPC), tmp_path / str(at)
        with Checkpointer(root, base=base, store=disk) as ckpt:
            disk.arm(at, persistent=False)
            with suppress(CheckpointError):
                ckpt.prepare(model(), trainable_only=True)
            disk.heal()
            for copy in root.glob("base_*"):
                np.testing.assert_array_equal(open_checkpoint(copy).read("c"), WEIGHTS["c"])
            ckpt.save(1, model(), trainable_only=True)
        assert_same(loaded(root), values(model()))
        assert len(list(root.glob("base_*"))) == 1 and open_checkpoint(root).names() == ["lora"]
        if not disk.failures:
            break
    assert 10 < at < 999


@pytest.mark.parametrize("step", [1, 2], ids=["replaced", "pruned"])
def test_a_base_that_goes_just_before_its_note_arrives_is_not_relied_on(root, base, step):
    class Late(WatchedDisk):
        def around(self, call, path, carry_out, *arguments):
            if call == "make_folder" and path.name == "used_by":
                shutil.rmtree(base)
                write_base(base, step, scale=5)
            return carry_out()

    with Checkpointer(root, base=base, store=Late()) as ckpt:
        ckpt.save(1, model(), trainable_only=True)
    assert_same(loaded(root), values(model()))


@pytest.mark.parametrize("is_replaced", [False, True])
def test_steps_are_saved_in_full_once_the_base_is_gone(root, base, is_replaced):
    def train(group):
        with Checkpointer(root, base=base, group=group) as ckpt:
            ckpt.save(1, model(), trainable_only=True).wait()
            if group.rank == 0:
                shutil.rmtree(base)
                if is_replaced:
                    shutil.copytree(root.with_name("other"), base)
            ckpt.save(2, model(), trainable_only=True)

    write_base(root.with_name("other"), scale=5)
    run_ranks(2, train)
    assert_same(loaded(root), values(model()))


def test_a_base_that_was_set_aside_is_found(root, base):
    with Checkpointer(root, base=base) as ckpt:
        ckpt.save(1, model(), trainable_only=True)
    write_base(base, scale=5)
    assert_same(loaded(root), values(model()))
    with Checkpointer(root, base=base) as ckpt:
        ckpt.resume(weights := model(0))
        ckpt.save(2, weights, trainable_only=True)
    assert_same(loaded(root), values(model()))
    assert open_checkpoint(root).names() == ["lora"]
