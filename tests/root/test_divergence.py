"""A step whose weights or loss are not finite is kept and marked, and never costs a healthy one."""

import shutil

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindformers_ckpt import (
    Checkpointer,
    DivergedError,
    KeepBest,
    KeepEvery,
    PosixStore,
    get_checkpoint_path,
    load_checkpoint,
    offline,
    open_checkpoint,
    save_checkpoint,
)
from mindformers_ckpt.cli.main import run
from mindformers_ckpt.layout.finiteness import is_finite
from tests.support.paths import DATA
from tests.support.ranks import run_ranks
from tests.support.steps import folder, resume, resumed, save, state, steps_in, write_steps
from tests.support.tensors import parameter, sharded, tensor

NAN, INF = float("nan"), float("inf")
FLOATS = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.bfloat16, np.float16, np.float32, np.float64]


@pytest.mark.parametrize("dtype", FLOATS[:4])
def test_every_bit_pattern_is_judged_as_numpy_judges_it(dtype):
    width = np.dtype(dtype).itemsize
    patterns = np.arange(1 << 8 * width).astype(f"u{width}")
    values = patterns.view(dtype).astype(np.float64)
    for may_be_mask in (False, True):
        expected = np.isfinite(values) | (may_be_mask & (values == -INF))
        assert is_finite(patterns[expected].view(np.uint8), np.dtype(dtype).name, may_be_mask)
        assert not any(
            is_finite(np.array([p]).view("u1"), np.dtype(dtype).name, may_be_mask) for p in patterns[~expected]
        )


@given(st.lists(st.floats(width=32), max_size=40))
def test_wide_floats_are_judged_exactly_even_where_their_sum_overflows(values):
    for array in (np.array(values, np.float32), np.array(values) * 1e269, np.array(values).astype(np.complex64)):
        assert is_finite(array.view(np.uint8), array.dtype.name) == np.isfinite(array).all()


@pytest.mark.parametrize("manner", [{}, {"blocking": True}])
@pytest.mark.parametrize("dtype", FLOATS[2:5])
@pytest.mark.mindspore
def test_one_bad_element_anywhere_marks_the_step_and_is_named(root, dtype, manner, monkeypatch):
    monkeypatch.setattr(PosixStore, "limits", PosixStore.limits._replace(part_bytes=1 << 20))
    sizes = {"a": 3, "b": 5_000_001, "c": 7}
    with Checkpointer(root, keep_last=1) as ckpt:
        for step, (name, at, value) in enumerate(
            [("a", 0, NAN), ("b", 2_500_000, -INF), ("b", -1, NAN), ("c", 6, INF)]
        ):
            arrays = {key: np.ones(size, dtype) for key, size in sizes.items()}
            arrays[name][at] = value
            handle = ckpt.save(step, {key: parameter(array, key) for key, array in arrays.items()}, **manner)
            handle.wait()
            assert handle.divergence == f"the tensor {name!r} is not finite"


@pytest.mark.mindspore
def test_masks_frozen_weights_and_exempt_ones_may_be_infinite(root):
    weights = {
        "mask": np.array([0, -INF]),
        "frozen": parameter(np.array([NAN], "f4"), "frozen", trainable=False),
        "crf.transitions": parameter(np.array([-INF], "f4"), "crf.transitions"),
    }
    moments = {"master.mask": np.array([0, -INF]), "adam_v.crf.transitions": np.array([INF]), "best": np.array(INF)}
    with Checkpointer(root, allow_non_finite="crf.*") as ckpt:
        handle = ckpt.save(1, weights, moments, blocking=True)
    assert handle.divergence is None


@pytest.mark.parametrize("name", ["adam_v.w", "main_param.w", "flat_moments"])
def test_optimizer_state_that_has_overflowed_costs_no_healthy_step(root, name):
    with Checkpointer(root, keep_last=1) as ckpt:
        for step, value in enumerate([1, INF, INF]):
            handle = ckpt.save(step, {"w": np.ones(2)}, {name: np.array([1.0, value])}, blocking=True)
    assert name in handle.divergence and steps_in(root) == [0, 2] and open_checkpoint(root).step == 0


def test_a_diverged_run_keeps_its_healthy_steps_and_one_marked_one(root, caplog, capsys):
    with Checkpointer(root, keep_last=2, keep=KeepEvery(2)) as ckpt:
        for step in range(1, 12):
            save(ckpt, step, step if step < 6 else NAN)
    assert steps_in(root) == [2, 4, 5, 11]
    assert sum("HAS DIVERGED" in record.message and record.levelname == "ERROR" for record in caplog.records) == 6

    report = resumed(root)
    assert (report.step, list(report.skipped)) == (5, ["iteration_00000011"])
    assert load_checkpoint(root, *state(0)).step == open_checkpoint(root).step == 5
    assert get_checkpoint_path(root) == str(folder(root, 5))
    assert (root / "latest_checkpointed_iteration.txt").read_text() == "5"  # which stock MindFormers follows
    weights, moments = state(0)
    assert load_checkpoint(folder(root, 11), weights, moments).step == 11 and np.isnan(weights["shared"]).all()

    assert [info.state for info in offline.list_steps(root).steps] == ["complete"] * 3 + ["diverged"]
    assert list(offline.verify(root).diverged) == [str(folder(root, 11))]
    for command, word in (("list", "diverged"), ("verify", "DIVERGED")):
        assert run([command, str(root)]) == 0 and word in capsys.readouterr().out
    with pytest.raises(DivergedError, match="pass over it"):
        offline.rollback(root, 11)
    assert offline.prune(root, keep_last=1, delete=True).kept == [5, 11]

    write_steps(root, 6, 7, keep_last=2)
    assert steps_in(root) == [6, 7]


def test_the_functions_keep_healthy_steps_too(root):
    for step in range(1, 13):
        save_checkpoint(step, *state(step if step < 4 else INF), save_checkpoint_path=root)
    assert steps_in(root) == [1, 2, 3, 12]


@pytest.mark.parametrize("fault", ["loss", "shard", "copy"])
def test_one_rank_is_enough(root, fault):
    def body(group):
        with Checkpointer(root, keep_last=1, keep=KeepBest("loss"), group=group) as ckpt:
            for step in (1, 2):
                value = {fault: NAN} if (step, group.rank) == (2, 1) else {}
                weights = {
                    "w": sharded("w", np.full(4, value.get("shard", 0), "f4"), (2,), (0,), (0, 1), group.rank),
                    "copy": parameter(np.full(2, value.get("copy", 0), "f4"), "copy"),
                }
                handle = ckpt.save(step, weights, metrics={"loss": value.get("loss", 1 / step)})
            return ckpt.resume(weights).step, bool(handle.divergence)

    assert run_ranks(2, body) == [(1, True)] * 2


def test_a_diverged_step_does_not_take_the_place_of_a_healthy_one_of_its_number(root):
    with Checkpointer(root, keep_last=1) as ckpt:
        save(ckpt, 7, 1)
        paths = [save(ckpt, 7, NAN).wait() for _ in range(3)]
    assert sorted(root.glob("*iteration_0*")) == [folder(root, 7), paths[-1]]
    report = resumed(root)
    assert (report.extra["value"], list(report.skipped)) == (1, [paths[-1].name])
    assert np.isnan(open_checkpoint(paths[-1]).read("shared")).all()


def test_after_a_rollback_the_healthy_step_is_the_one_that_the_run_came_from(root):
    write_steps(root, 10, 20, 30)
    with Checkpointer(root) as ckpt:
        resume(ckpt, path=folder(root, 10))
        save(ckpt, 15, NAN)
    assert resumed(root).step == 10


def test_a_run_with_no_healthy_step_neither_resumes_nor_starts_fresh(root, tmp_path):
    with Checkpointer(root) as ckpt:
        save(ckpt, 1, NAN)
    offline.reshard(folder(root, 1), tmp_path / "copy")
    for path in (root, tmp_path / "copy"):
        for attempt in (resumed, get_checkpoint_path, open_checkpoint, lambda path: load_checkpoint(path, *state(0))):
            with pytest.raises(DivergedError, match="no healthy step"):
                attempt(path)


def test_a_run_that_recovers_carries_on(root):
    with Checkpointer(root, keep_last=2) as ckpt:
        for step, loss in enumerate([1, NAN, 1, 1, 1]):
            save(ckpt, step, metrics={"loss": loss}).wait()
            assert open_checkpoint(root).step == (0 if step == 1 else step)
    assert steps_in(root) == [3, 4]


def test_a_plain_tensor_is_checked_as_an_array_is(root):
    with Checkpointer(root) as ckpt:
        handles = [ckpt.save(1, {"w": tensor(np.array([0, value], "f4"))}, blocking=True) for value in (-INF, NAN)]
    assert [bool(handle.divergence) for handle in handles] == [False, True]


def test_restarts_from_a_step_of_mindformers_leave_one_diverged_step(root):
    shutil.copytree(DATA / "mindformers/single_card", root, copy_function=shutil.copyfile)
    reader = open_checkpoint(root)
    for later in (1, 2, 3):
        weights = {name: reader.read(name) for name, info in reader.tensors.items() if info.role == "model"}
        with Checkpointer(root, keep_last=2) as ckpt:
            assert ckpt.resume(weights).step == reader.step
            ckpt.save(reader.step + later, weights, metrics={"loss": NAN})
    assert steps_in(root) == [reader.step, reader.step + 3]


def test_a_root_with_no_healthy_step_is_no_base(root, tmp_path):
    with Checkpointer(root) as ckpt:
        save(ckpt, 1, NAN)
    with pytest.raises(DivergedError):
        Checkpointer(tmp_path / "lora", base=root)
