"""`average` against NumPy, and all that a step may hold besides plain float weights."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16, finfo, float8_e4m3fn

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    DivergedError,
    InvalidArgumentError,
    MismatchError,
    load_checkpoint,
    locate,
    mark_fused,
    mark_padded,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.cli.main import run
from mindformers_ckpt.offline import mean, streaming
from tests.convert import folders
from tests.offline.jobs import DATA, assert_holds, everything, file_in, flip, foreign_root, save_on_four_ranks
from tests.support.buckets import in_memory
from tests.support.disks import FailingDisk
from tests.support.oracle import unique
from tests.support.ranks import run_ranks
from tests.support.servers import fresh_url, storage_options
from tests.support.steps import folder, save, write_steps
from tests.support.tensors import parameter, sharded


def write(root, *states, **options):
    """Steps 1, 2 and so on. Each state is the weights, or those and the optimizer's state."""
    with Checkpointer(root, allow_non_finite="*") as ckpt:
        for step, state in enumerate(states, 1):
            ckpt.save(step, *(state if isinstance(state, tuple) else (state,)), **options)
    return root


def f4(*values):
    return np.array(values, "f4")


def cut(rows, columns):
    return offline.TargetLayout(fsdp=rows, tp=columns, rules=(offline.LayoutRule("w", {"fsdp": 0, "tp": -1}),))


LAYOUTS = st.builds(cut, st.integers(1, 3), st.integers(1, 2))
FLOATS = st.sampled_from([np.float32, np.float32, bfloat16, np.float16, np.float64])


@settings(max_examples=25)
@given(
    steps=st.lists(st.tuples(LAYOUTS, FLOATS, st.floats(0.01, 100)), min_size=1, max_size=4),
    shape=st.lists(st.integers(1, 13), min_size=1, max_size=3),
    layout=LAYOUTS,
    dtype=st.sampled_from([None, "fp32", "bf16"]),
    batch=st.sampled_from([256, 1 << 20]),
)
def test_any_weighted_mean_on_any_layouts_is_numpy_s(steps, shape, layout, dtype, batch):
    random = np.random.default_rng(len(steps))
    values = [random.standard_normal(shape).astype(kind) for _, kind, _ in steps]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "BATCH_BYTES", batch)
        patch.setattr(mean, "_CHUNK_ELEMENTS", 7)
        top = in_memory()
        root = write(top / "root", *({"w": value, "scalar": value.flat[0][...], "none": f4()} for value in values))
        cuts = [offline.reshard(folder(root, n), top / str(n), layout=s[0]).out for n, s in enumerate(steps, 1)]
        weights = [weight for *_, weight in steps]
        offline.average(root, top / "out", steps=cuts, weights=weights, layout=layout, dtype=dtype)
        found = everything(top / "out")
    expected = np.average([value.astype("f8") for value in values], axis=0, weights=weights)
    assert found["w"].dtype == {None: values[-1].dtype, "fp32": "f4", "bf16": bfloat16}[dtype]
    rounding = float(finfo(found["w"].dtype).eps) * 0.51
    np.testing.assert_allclose(found["w"].astype("f8"), expected, rtol=rounding, atol=1e-6)
    assert found["scalar"] == found["w"].flat[0] and found["none"].shape == (0,)


def test_the_result_is_a_step_of_its_own_with_no_optimizer(root, out):
    with Checkpointer(root) as ckpt:
        for step, loss in enumerate([1, 1, 1, np.nan], 1):
            save(ckpt, step, metrics={"loss": loss}, pin=True, consumed_samples=8 * step)
    done = offline.average(root, out, last=2)
    assert (done.step, done.sources, done.weights) == (3, [folder(root, 2), folder(root, 3)], [0.5, 0.5])
    assert_holds(out, {"layers.0.w": np.full(64, 2.5, "f4"), "shared": np.full(8, 2.5, "f4")})
    reader = open_checkpoint(out)
    assert reader.extra == {"value": 3, "averaged_from": {"steps": [2, 3], "weights": [0.5, 0.5]}}
    progress = reader.manifest.summary.progress
    assert (progress.metrics, progress.pinned, progress.consumed_samples) == ({}, False, 24)
    assert offline.verify(out).ok
    with pytest.raises(DivergedError, match="loss is not finite"):
        offline.average(root, out.parent / "other", steps=[3, 4])


def test_what_all_steps_agree_on_keeps_every_bit(root, out):
    same = np.concatenate([np.random.default_rng(0).standard_normal(999).astype("f4"), f4(-0.0, -np.inf, 3e38, 1e-45)])
    states = [{"same": same, "huge": f4(3e38 * sign, -np.inf), "z": np.complex64([sign * 1j])} for sign in (1, -1, 1)]
    offline.average(write(root, *states), out, last=3, weights=np.array([1, 3, 3]))
    found = everything(out)
    assert found["same"].tobytes() == same.tobytes()
    np.testing.assert_allclose(found["huge"], [3e38 / 7, -np.inf], rtol=1e-6)
    np.testing.assert_allclose(found["z"], [1j / 7], rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_value_that_is_not_finite_is_traced_to_its_step_though_that_has_no_mark(root, out, step, bad):
    write(root, *({"w": f4(1, bad if n == step else 2), "v": f4(n)} for n in (1, 2, 3)))
    with pytest.raises(DivergedError, match="`exclude`") as raised:
        offline.average(root, out, last=3)
    assert (raised.value.step, raised.value.tensor) == (step, "w") and not out.exists()
    offline.average(root, out, last=3, exclude="w")
    assert_holds(out, {"v": f4(2)})


def test_integers_and_bools_are_the_newest_step_s_and_quantised_weights_are_refused(root, out):
    def state(n):
        return {"count": np.array([2**62 + n]), "mask": np.array([[n == 2]]), "table": np.ones((2, 2), "i1")}

    done = offline.average(write(root, state(1), state(2)), out, steps=[2, 1])
    assert_holds(out, state(2))
    assert done.notes == ["'count', 'mask' cannot be averaged, so the result has step 2's"]
    for kind in (np.int8, float8_e4m3fn):
        quantised = write(root.parent / kind.__name__, *({"w": np.full((2, 2), n).astype(kind)} for n in (1, 2)))
        with pytest.raises(MismatchError, match="Quantised"):
            offline.average(quantised, out.parent / "other", last=2)


def with_master(value, prefix="fp32_params"):
    return {"w": f4(value).astype(bfloat16)}, {f"{prefix}.w": f4(value), "adam_m.w": f4(-value)}


def test_masters_give_the_bits_that_their_weights_have_lost(root, out):
    write(root, with_master(1.001, "main_param"), with_master(1.003))
    offline.average(root, out, last=2, dtype="fp32")
    np.testing.assert_allclose(everything(out)["w"], [1.002], rtol=1e-7)


def test_with_the_optimizer_training_resumes_from_the_mean_and_not_from_the_newest_master(root, out):
    offline.average(write(root, with_master(1), with_master(2)), out, last=2, with_optimizer=True)
    with Checkpointer(out) as ckpt:
        assert ckpt.resume(*(state := with_master(0))).step == 2
    assert [float(array[0]) for part in state for array in part.values()] == [1.5, 1.5, -2]
    flat = write(root.parent / "flat", *(({"w": np.ones((1, 1), bfloat16)}, {"master.w": f4(1)}),) * 2)
    with pytest.raises(MismatchError, match="not laid out as its weight"):
        offline.average(flat, out.parent / "other", last=2, with_optimizer=True)


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_moving_average_in_extra_goes_with_the_optimizer_and_leaves_no_empty_key(root, out, with_optimizer):
    with Checkpointer(root) as ckpt:
        for step in (1, 2):
            weights, ema = ({"w": parameter(f4(value), "w")} for value in (step, -step))
            ckpt.save(step, weights, {"adam_m.w": f4(0)}, extra={"ema": ema})
    offline.average(root, out, last=2, with_optimizer=with_optimizer)
    offline.reshard(root, merged := out.parent / "merged", weights_only=not with_optimizer)
    for extra in (open_checkpoint(out).extra, open_checkpoint(merged).extra):
        assert dict(extra["ema"]) == {"w": -2} if with_optimizer else "ema" not in extra


def test_weights_that_were_fused_and_padded_for_other_tp_sizes(root, out, any_batch_size):
    gate_up, vocabulary = unique("gate_up", (24, 6)), unique("vocabulary", (21, 6))

    def state(tp, scale, rank):
        fused = np.concatenate([gate_up.reshape(2, tp, -1, 6)[:, r].reshape(-1, 6) for r in range(tp)]) * scale
        padded = np.pad(vocabulary * scale, ((0, -21 % (2 * tp)), (0, 0)), constant_values=9)
        local = [sharded(n, whole, (tp,), (0, -1), range(tp), rank) for n, whole in (("f", fused), ("p", padded))]
        return {"f": mark_fused(local[0], (12, 12), tp), "p": mark_padded(local[1], 21)}

    def job(group, step):
        with Checkpointer(root, group=group, overwrite=True) as ckpt:
            ckpt.save(step, state(group.size, step, group.rank))

    for step, tp in ((1, 1), (3, 2)):
        run_ranks(tp, lambda group, step=step: job(group, step))
    offline.average(root, out, steps=[1, 3])
    assert_holds(out, {"f": gate_up * 2, "p": vocabulary * 2})
    load_checkpoint(out, loaded := state(1, 0, 0))
    np.testing.assert_array_equal(loaded["f"].asnumpy(), gate_up * 2)
    np.testing.assert_array_equal(loaded["p"].asnumpy(), np.pad(vocabulary * 2, ((0, 1), (0, 0))))


def test_copies_that_differ_between_ranks_are_refused_in_any_step(root, out):
    save_on_four_ranks(root, own=lambda rank: {"own": f4(rank), "bn.running_mean": f4(rank + 2)})
    same = save_on_four_ranks(root.parent / "same", own=lambda rank: {"own": f4(1), "bn.running_mean": f4(4)})
    for steps in ([7, same], [same, 7]):
        with pytest.raises(MismatchError, match=r"'own'.* differ between ranks.*`exclude`"):
            offline.average(root, out, steps=steps)
    offline.average(root, out, steps=[7, same], exclude="own")
    assert everything(out)["bn.running_mean"] == 3


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({}, "has 'w', which .*00001 lacks"),
        ({"w": f4(1), "x": f4(1)}, "has 'x', which .*00002 lacks"),
        ({"w": f4(1, 2)}, r"'w' is float32 \(2,\)"),
        ({"w": np.ones(1, "i4")}, "'w' is int32"),
    ],
)
def test_steps_of_different_models_are_refused(root, out, other, words):
    write(root, other | {"v": f4(1)}, {"w": f4(1), "v": f4(3)})
    with pytest.raises(MismatchError, match=words):
        offline.average(root, out, last=2)
    offline.average(root, out, last=2, exclude="[wx]")
    assert_holds(out, {"v": f4(2)})


def test_adapters_of_different_scales_are_refused(root, out):
    with Checkpointer(root) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"w": f4(1)}, extra={"lora_config": {"lora_alpha": step}})
    with pytest.raises(MismatchError, match="lora_config"):
        offline.average(root, out, last=2)


def adapter(value, frozen=5):
    return {"w": parameter(f4(frozen), "w", trainable=False), "w.lora_a": parameter(f4(value), "w.lora_a")}


def tune(root, *states):
    with Checkpointer(root, base=write(root.parent / "base", {"w": f4(5)})) as ckpt:
        for step, state in enumerate(states, 1):
            ckpt.save(step, state, trainable_only=True)


def loaded_adapter(path):
    load_checkpoint(path, state := adapter(0, 0))
    return [float(weight.asnumpy()[0]) for weight in state.values()]


def test_the_mean_of_trainable_only_steps_rests_on_their_base_and_keeps_it(root, out):
    tune(root, adapter(1), adapter(3))
    assert any("LoRA" in note for note in offline.average(root, out, last=2).notes)
    offline.average(root, whole := out.parent / "whole", last=2, with_base=True)
    offline.copy(root, copy := root.parent / "copy")
    shutil.rmtree(root)
    assert open_checkpoint(out).names() == ["w.lora_a"] and loaded_adapter(out) == [5, 2]
    assert len(list(root.parent.glob("base/*/used_by/*"))) == 2
    shutil.rmtree(root.parent / "base")
    offline.average(copy, of_copy := out.parent / "of the copy", last=2)
    shutil.rmtree(copy)
    assert loaded_adapter(whole) == loaded_adapter(of_copy) == [5, 2]


def test_a_frozen_weight_that_only_one_step_stores_is_averaged_with_the_base_s(root, out):
    tune(root, adapter(1), adapter(3, frozen=7))
    offline.average(root, out, last=2)
    assert_holds(out, {"w": f4(6), "w.lora_a": f4(2)})


def test_the_result_exports_and_hugging_face_folders_can_be_terms(tmp_path, root, out):
    hf = folders.write_folder(tmp_path / "hf", folders.llama_weights())
    weights = folders.imported(hf)
    write(root, {name: (value * 3).astype(value.dtype) for name, value in weights.items()})
    offline.average(root, out, steps=[hf, 1], layout=offline.TargetLayout(tp=2))
    found = folders.arrays(offline.export_hf(out, tmp_path / "exported", config_from=hf))
    assert found.keys() == folders.arrays(hf).keys()
    for name, value in folders.arrays(hf).items():
        np.testing.assert_allclose(found[name].astype("f4"), 2 * value.astype("f4"), rtol=0.01)


def test_mindformers_steps_of_different_layouts(root, out):
    offline.average(foreign_root(root, 1), out, steps=[1, DATA / "single_card", DATA / "pp2_dp2_tp2_dedup"])
    stored, kinds = everything(root), open_checkpoint(root).tensors
    weights = [name for name, info in kinds.items() if info.role == "model"]
    assert_holds(out, {n: stored.get(f"main_param.{n}", stored[n]).astype(stored[n].dtype) for n in weights})


@pytest.mark.parametrize("can_hold", [True, False])
def test_steps_are_held_against_pruning_or_else_chosen_again(root, out, can_hold):
    write_steps(root, 1, 2)
    (read_only := FailingDisk(lambda call, _: not can_hold and call in ("create", "make_folder"))).arm()
    jobs = [lambda: write_steps(root, 3, 4, keep_last=2)]
    offline.average(locate(root, store=read_only), out, last=2, progress=lambda *_: jobs and jobs.pop()())
    assert everything(out)["shared"][0] == (1.5 if can_hold else 3.5)


@pytest.mark.parametrize("pattern", ["*model*", "manifest.json"])
def test_damage_is_never_averaged_in_or_passed_over(root, out, pattern):
    write_steps(root, 1, 2, 3)
    flip(file_in(root, pattern, 2), -9)
    with pytest.raises(DamagedCheckpointError, match="iteration_00000002"):
        offline.average(root, out, last=2)
    assert not out.exists()


def test_memory_stays_at_a_few_slabs(root, out, monkeypatch):
    write(root, *({"w": np.full((2048, 1024), n, bfloat16)} for n in range(6)))
    monkeypatch.setattr(streaming, "BATCH_BYTES", 1 << 18)
    tracemalloc.start()
    offline.average(root, out, last=6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 << 20 and (everything(out)["w"] == 2.5).all()


def test_bad_arguments_are_refused_before_anything_is_made(root, out):
    write(root, {"w": f4(1)}, {"w": f4(2)})
    for options, kind, words in [
        ({}, InvalidArgumentError, "either `last` or `steps`"),
        ({"last": 1, "steps": [1]}, InvalidArgumentError, "either"),
        ({"steps": "12"}, InvalidArgumentError, "takes a list"),
        ({"steps": [1, 1.5]}, InvalidArgumentError, "whole number"),
        ({"steps": [2, root]}, InvalidArgumentError, "named twice"),
        ({"steps": [1, 5]}, CheckpointNotFoundError, "no step 5, only 1, 2"),
        ({"last": 3}, CheckpointNotFoundError, "fewer than 3 healthy steps: 1, 2"),
        ({"last": 2, "exclude": "typo"}, InvalidArgumentError, "matches nothing"),
        ({"last": 2, "with_base": root}, InvalidArgumentError, "no effect"),
        ({"last": 2, "with_optimizer": True}, MismatchError, "no optimizer state"),
        *(
            ({"last": 2, "weights": weights}, InvalidArgumentError, "one positive number for each")
            for weights in ([1], [1, 0], [1, -1], [1, np.nan], [1, np.inf], "12", 3, {1, 2}, [True, 1])
        ),
    ]:
        with pytest.raises(kind, match=words):
            offline.average(root, out, **options)
    with pytest.raises(InvalidArgumentError, match="within its source"):
        offline.average(root, root / "mean", last=2)
    assert not out.exists()


def test_the_command_in_a_bucket(servers, monkeypatch, capsys):
    monkeypatch.setenv("AWS_ENDPOINT_URL", servers("minio").endpoint)
    write_steps(url := fresh_url(), 1, 2, 3, storage_options=storage_options(servers("minio").endpoint))
    assert run(["average", url, f"{url}-mean", "--last", "3", "--fsdp", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 3 and everything(f"{url}-mean")["shared"][0] == 2
    assert run(["average", url, f"{url}-2", "--step", "1", "--step", f"{url}-mean", "--weights", "3, 1"]) == 0
    assert "0.7500 x" in capsys.readouterr().out and everything(f"{url}-2")["shared"][0] == 1.25
    assert run(["average", url, f"{url}-3"]) == 2 and "either --last or --step" in capsys.readouterr().err


def test_a_step_that_a_rollback_has_left_behind_gets_a_note(root, tmp_path):
    with Checkpointer(root) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, {"w": np.full(2, step, "f4")})
    offline.rollback(root, 2)
    assert offline.average(root, tmp_path / "kept", steps=[1, 2]).notes == []
    (note,) = offline.average(root, tmp_path / "mixed", steps=[2, 3]).notes
    assert "iteration_00000003 does not lead to its root's latest step" in note
