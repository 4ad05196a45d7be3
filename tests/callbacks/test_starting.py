"""What a run loads at its first start, and at each restart."""

import mindspore as ms
import numpy as np
import pytest

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    Conversion,
    InvalidArgumentError,
    MismatchError,
    RootInUseError,
    export_hf,
    offline,
    open_checkpoint,
)
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from tests.callbacks.toys import Job, steps_in
from tests.convert.folders import imported, llama_weights, save, stored, write_folder
from tests.support.tensors import parameter

ADJUSTMENTS = [
    {"load_exclude": ["layers.1.*"]},
    {"load_rename": {"layers.0": "layers.1", "layers.1": "layers.0"}},
    {"load_strict": False},
    {"load_cast": True},
]


def run_to(step, model, *arguments, **options):
    callback, state = CheckpointCallback(*arguments, **options), TrainerState()
    callback.on_train_begin(None, state, model=model)
    state.global_step = step
    callback.on_train_end(None, state, model=model)


@pytest.mark.parametrize("adjustment", ADJUSTMENTS[:2], ids=str)
def test_load_options_do_not_undo_training_at_a_restart(tmp_path, adjustment):
    Job([CheckpointCallback(tmp_path / "source")], 1).run()
    options = {"load_path": tmp_path / "source", "no_load_optim": True, "auto_resume": True, **adjustment}

    def losses(name, steps):
        return Job([CheckpointCallback(tmp_path / name, **options)], steps, seed=1).run().losses

    assert losses("broken", 2) | losses("broken", 4) == losses("unbroken", 4)


@pytest.mark.parametrize(
    ("adjustment", "changed"),
    [({"load_strict": False}, {"w": np.ones(2), "new": np.ones(2)}), ({"load_cast": True}, {"w": np.ones(2, "f2")})],
)
def test_a_runs_own_step_has_to_fit(root, adjustment, changed):
    run_to(1, {"w": np.ones(2)}, root)
    with pytest.raises(MismatchError, match="do not apply when a run resumes from its own checkpoint"):
        run_to(2, changed, root, auto_resume=True, **adjustment)


@pytest.mark.parametrize("adjustment", [*ADJUSTMENTS, {"no_save_optim": True}], ids=str)
def test_what_would_spoil_a_restart_is_refused_at_once(root, adjustment):
    with pytest.raises(InvalidArgumentError, match=next(iter(adjustment))):
        CheckpointCallback(root, load_path=root, **adjustment)


def test_a_base_that_needs_a_cast_gets_it_at_a_restart_too(tmp_path):
    save(tmp_path / "base", {"l.weight": np.full(2, 3, "f2")})
    options = {"base_load_path": tmp_path / "base", "save_trainable_only": True, "auto_resume": True, "load_cast": True}
    for step in (1, 2):
        frozen = parameter(np.zeros(2, "f4"), "l.weight", trainable=False)
        model = {"l.weight": frozen, "l.lora_a": parameter(np.full(2, step, "f4"), "l.lora_a")}
        run_to(step, model, tmp_path / "run", **options)
        assert [weight.asnumpy().tolist() for weight in model.values()] == [[3, 3], [1, 1]]
    model["l.lora_a"] = ms.Parameter(np.zeros(2, "f2"), "l.lora_a")
    with pytest.raises(MismatchError, match="another dtype"):
        run_to(3, model, tmp_path / "run", **options)


def test_only_a_job_that_saves_may_start_fresh(root, caplog):
    for options in ({"load_path": root}, {"auto_resume": True}):
        with pytest.raises(CheckpointNotFoundError):
            Job([CheckpointCallback(root, enable_save=False, **options)], 1).run()
    Job([CheckpointCallback(root, load_path=root)], 1).run()
    assert "starting fresh" in caplog.text


def test_it_says_when_auto_resume_passes_over_load_path(root, tmp_path, caplog):
    Job([CheckpointCallback(root)], 1).run()
    Job([CheckpointCallback(root, auto_resume=True, load_path=tmp_path / "other")], 1).run()
    assert "other was not loaded" in caplog.text


@pytest.mark.parametrize(("layers", "message"), [(4, "lacks the weights 'l2', 'l3'"), (1, "no rank has a place")])
def test_a_base_of_another_depth_is_refused(root, layers, message):
    save(root, {f"l{n}": np.ones(2, "f4") for n in range(2)})
    model = {f"l{n}": parameter(np.zeros(2, "f4"), f"l{n}") for n in range(layers)}
    with pytest.raises(MismatchError, match=message):
        run_to(0, model, enable_save=False, base_load_path=root)
    for excuse in ({"load_strict": False}, {"load_exclude": ["l[123]"]}):
        run_to(0, model, enable_save=False, base_load_path=root, **excuse)


def test_a_requeued_job_does_not_go_back_to_its_named_step(root):
    def job(steps, **options):
        return Job([CheckpointCallback(root, None, 2, load_path=root / "iteration_00000002", **options)], steps).run()

    Job([CheckpointCallback(root)], 2).run()
    job(6)
    with pytest.raises(RootInUseError, match="mfckpt rollback"):
        job(8)
    assert steps_in(root) == [2, 4, 6]
    assert list(job(3, overwrite=True).losses) == [3]
    offline.rollback(root, 2)
    assert list(job(4).losses) == [3, 4]


def test_advice_names_the_callbacks_options(root, tmp_path):
    run_to(1, {"w": np.ones(2, "f4")}, root)
    with pytest.raises(MismatchError, match=r"load_cast=True.*`load_rename`, `load_exclude` and load_strict=False"):
        run_to(1, {"w": np.ones(2, "f2"), "v": np.ones(2)}, enable_save=False, load_path=root)
    with pytest.raises(RootInUseError, match=r"Set auto_resume=True.*With no_load_optim"):
        run_to(1, {"w": np.ones(2, "f4")}, root, load_path=root, no_load_optim=True)


@pytest.mark.parametrize("saves", [True, False])
def test_adapters_get_another_scale_only_on_purpose(tmp_path, saves):
    model = {"l.weight": np.ones((2, 2), "f4"), "l.lora_a": np.ones((1, 2), "f4"), "l.lora_b": np.ones((2, 1), "f4")}
    run_to(1, model, tmp_path / "first", lora_config={"lora_alpha": 4})
    options = {"load_path": tmp_path / "first", "lora_config": {"lora_alpha": 8}, "enable_save": saves}
    with pytest.raises(MismatchError, match=r"lora_alpha=4.*load_exclude"):
        run_to(2, model, tmp_path / "second", **options)
    run_to(2, model, tmp_path / "second", load_exclude=["extra.lora_config"], **options)
    assert not saves or open_checkpoint(tmp_path / "second").extra["lora_config"] == {"lora_alpha": 8}


@pytest.mark.parametrize("start", ["import", "folder", "base"])
def test_the_import_rules_reach_the_export(tmp_path, start):
    hf, rules = write_folder(tmp_path / "hf", llama_weights()), Conversion(qkv="blocks", gate_up="halves")
    offline.import_hf(hf, tmp_path / "imported", rules=rules)
    first = {
        "import": {"load_path": tmp_path / "imported", "no_load_optim": True},
        "folder": {"load_path": hf, "no_load_optim": True, "rules": rules},
        "base": {"base_load_path": tmp_path / "imported"},
    }[start]
    model = {name: np.zeros_like(value) for name, value in imported(hf).items()}
    run_to(1, model, tmp_path / "run", lora_config={"lora_alpha": 4}, **first)
    run_to(2, model, tmp_path / "run", auto_resume=True)
    offline.reshard(tmp_path / "run", tmp_path / "cut", include="*.weight", weights_only=True)
    assert open_checkpoint(tmp_path / "cut").extra["lora_config"] == {"lora_alpha": 4}
    for name, given in [("plain", None), ("more", Conversion(skip="unrelated"))]:
        assert stored(export_hf(tmp_path / "cut", tmp_path / name, config_from=hf, rules=given)) == stored(hf)


def test_a_base_root_that_has_gained_a_step(tmp_path):
    base = tmp_path / "base"
    frozen = parameter(np.zeros(2, "f4"), "l.weight", trainable=False)
    model = {"l.weight": frozen, "l.lora_a": parameter(np.ones(2, "f4"), "l.lora_a")}
    with Checkpointer(base) as ckpt:
        ckpt.save(1, {"l.weight": np.full(2, 3, "f4")}, blocking=True)
        run_to(1, model, tmp_path / "run", base_load_path=base, save_trainable_only=True)
        ckpt.save(2, {"l.weight": np.full(2, 4, "f4")})
    frozen.set_data(ms.Tensor(np.zeros(2, "f4")))
    run_to(1, model, enable_save=False, load_path=tmp_path / "run", base_load_path=base)
    assert frozen.asnumpy().tolist() == [3, 3]
    run_to(2, model, tmp_path / "run", base_load_path=base, save_trainable_only=True, auto_resume=True)
    assert steps_in(tmp_path / "run") == [1, 2]
