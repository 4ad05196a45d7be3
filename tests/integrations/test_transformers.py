"""Transformers' Trainer on one process, DDP and FSDP2. An epoch has five steps."""

import shutil

import peft
import pytest
import transformers

from mindformers_ckpt import InvalidArgumentError, export_adapter, offline, open_checkpoint
from mindformers_ckpt.integrations.transformers import install
from tests.integrations.forking import Jobs
from tests.integrations.trainer_job import SIZES, weights_of

pytestmark = pytest.mark.slow

ONE, DDP = {"ranks": 1}, {"ranks": 2}
FSDP = {"ranks": 2, "arguments": {"fsdp": True, "fsdp_config": {"version": 2}}}
SHARDED = {"ranks": 2, "arguments": {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}}}
DROPOUT = {"model": {"attention_dropout": 0.2, "tie_word_embeddings": True}}
PISSA = {"init_lora_weights": "pissa"}
P_TUNING = {"prompt": {"peft_type": "P_TUNING", "encoder_hidden_size": 8}}


@pytest.fixture(scope="module")
def jobs():
    with Jobs("tests.integrations.trainer_job") as started:
        yield started


def saved(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name[0] != ".")


@pytest.mark.parametrize(
    ("layouts", "lora"),
    [
        ((ONE, FSDP, DDP), False),
        ((FSDP, DDP, ONE), False),
        ((SHARDED, ONE, FSDP), False),
        ((DDP, FSDP, ONE), True),
        ((FSDP, ONE, FSDP), True),
        ((SHARDED, DDP, ONE), True),
    ],
    ids=["one", "FSDP2", "sharded FSDP2", "DDP with LoRA", "FSDP2 with LoRA", "sharded FSDP2 with LoRA"],
)
def test_a_stock_run_moves_here_and_across_layouts(layouts, lora, jobs, tmp_path):
    (whole,) = jobs.run(tmp_path / "unbroken", lora=lora)
    jobs.run(tmp_path / "run", **layouts[0], lora=lora, kill_at=4)
    moved = jobs.run(tmp_path / "run", **layouts[1], lora=lora, ours={"overlap": True}, resume=True, kill_at=7)[0]
    resumed = jobs.run(tmp_path / "run", **layouts[2], lora=lora, ours={}, resume=True)[-1]
    assert (moved["first_step"], resumed["first_step"], resumed["logged"]) == (4, 7, whole["logged"])
    assert resumed["weights"] == pytest.approx(whole["weights"], abs=2e-5)
    if lora:
        transformers.set_seed(0)
        (base := transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))).save_pretrained(tmp_path / "base")
        assert all("lora_" in name for name in open_checkpoint(tmp_path / "run").names())
        export_adapter(tmp_path / "run", tmp_path / "adapter", config_from=tmp_path / "base")
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        assert weights_of(adapted) == resumed["weights"]


@pytest.mark.parametrize("layout", [ONE, DDP, FSDP], ids=["one", "DDP", "FSDP2"])
def test_on_the_same_layout_dropout_is_the_same_and_sigterm_stops(layout, jobs, tmp_path):
    def run(folder="run", **job):
        return jobs.run(tmp_path / folder, **layout, **DROPOUT, **job)[0]

    whole = run("unbroken")
    run(kill_at=4)
    assert run(ours={"check_interval": 1}, resume="last", sigterm_at=5)["step"] == 5  # at the end of an epoch
    assert run(ours={}, resume="last", kill_at=10)["first_step"] == 6
    resumed = run(ours={"auto_resume": True})
    assert (resumed["first_step"], resumed["weights"]) == (10, whole["weights"])


def test_the_frozen_rows_of_added_tokens_are_resumed(jobs, tmp_path):
    def run(folder, seed, **job):
        tokens = {"base": str(tmp_path / "base"), "seed": seed}
        return jobs.run(tmp_path / folder, lora=True, added_tokens=tokens, **job)

    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path / "base")
    (whole,) = run("unbroken", 1)
    run("run", 1, kill_at=4)
    run("run", 2, **FSDP, ours={}, resume=True, kill_at=7)
    (resumed,) = run("run", 3, ours={}, resume=True)
    assert resumed["first_step"] == 7
    assert resumed["weights"] == pytest.approx(whole["weights"], abs=2e-5)


@pytest.mark.parametrize("layout", [ONE, DDP], ids=["one", "DDP"])
def test_statistics_that_peft_forgets_are_resumed(layout, jobs, tmp_path):
    job = {**layout, "lora": True, "batch_norm": True}
    jobs.run(tmp_path, **job, kill_at=4)
    moved = jobs.run(tmp_path, **job, ours={}, resume=True, kill_at=7)[0]
    resumed = jobs.run(tmp_path, **job, ours={}, resume=True)[0]
    # Trainer's own checkpoint of step 3 lacks them, so they count from there.
    assert (moved["first_step"], resumed["first_step"], resumed["normalised_batches"]) == (4, 7, 9)


@pytest.mark.parametrize(
    "adapter",
    [{"lora": PISSA}, {"prompt": {"peft_type": "PROMPT_TUNING"}}, {"prompt": {"peft_type": "PREFIX_TUNING"}}],
    ids=["PiSSA", "prompt tuning", "prefix tuning"],
)
def test_a_stock_run_of_another_adapter_moves_here(adapter, jobs, tmp_path):
    (whole,) = jobs.run(tmp_path / "unbroken", **adapter)
    jobs.run(tmp_path / "run", **adapter, kill_at=4)
    (moved,) = jobs.run(tmp_path / "run", **adapter, ours={}, resume=True, kill_at=7)
    (resumed,) = jobs.run(tmp_path / "run", **adapter, ours={}, resume=True)
    assert (moved["first_step"], resumed["first_step"], resumed["weights"]) == (4, 7, whole["weights"])


@pytest.mark.parametrize(
    ("saved_with", "resumed_with", "cause"),
    [
        ({"lora": PISSA}, {"lora": True}, "build the model with the same init_lora_weights"),
        (P_TUNING, P_TUNING, "only the output of its prompt encoder"),
    ],
    ids=["PiSSA on the published base", "P-tuning"],
)
def test_an_adapter_that_would_carry_on_wrongly_is_refused(saved_with, resumed_with, cause, jobs, tmp_path):
    jobs.run(tmp_path, **saved_with, kill_at=4)
    assert cause in jobs.run(tmp_path, **resumed_with, ours={}, resume=True, may_fail=True)[0]["error"]


def test_the_best_step_is_kept_and_loaded(jobs, tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2, "save_total_limit": 3}
    best |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    job = {"arguments": best, "scores": [0, 1, 0, 5, 0, 2, 0, 3, 0, 4, 0, 1], "ours": {"auto_resume": True}}
    first = jobs.run(tmp_path / "run", 2, **job, kill_at=7)[0]
    for report in jobs.run(tmp_path / "run", 2, **job, save_model=str(tmp_path / "model")):
        assert (report["step"], report["best"]) == (12, str(tmp_path / "run/iteration_00000004"))
        assert sum(report["weights"]) == first["sums"]["4"]
    assert saved(tmp_path / "run") == ["iteration_00000004", "iteration_00000010", "iteration_00000012"]
    logs = open_checkpoint(tmp_path / "run").extra["trainer"]["log_history"]
    metrics = offline.list_steps(tmp_path / "run").resume.metrics
    assert (metrics["loss"], metrics["eval_score"]) == ([log["loss"] for log in logs if "loss" in log][-1], 1)
    weights = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()
    assert [value for _, weight in sorted(weights.items()) for value in weight.flatten().tolist()] == report["weights"]


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ({"save_strategy": "epoch"}, [5, 10, 12]),
        ({"save_steps": 0.5, "save_only_model": True}, [6, 12]),
        ({"save_total_limit": 1}, [12]),
        ({"save_strategy": "no"}, []),
        ({"save_strategy": "best", "eval_strategy": "epoch", "metric_for_best_model": "score"}, [5, 12]),
    ],
)
def test_it_saves_when_the_stock_trainer_does(arguments, steps, jobs, tmp_path):
    job = {"arguments": arguments, "scores": [1] * 11 + [2]}
    jobs.run(tmp_path / "stock", **job)
    jobs.run(tmp_path / "ours", **job, ours={})
    assert [int(name.removeprefix("iteration_")) for name in saved(tmp_path / "ours")] == steps
    assert sorted(int(name.removeprefix("checkpoint-")) for name in saved(tmp_path / "stock")) == steps


def test_a_stock_checkpoint_that_the_run_went_back_from_is_not_resumed(jobs, tmp_path):
    jobs.run(tmp_path, kill_at=10)
    jobs.run(tmp_path, ours={}, resume=str(tmp_path / "checkpoint-3"), kill_at=7)
    assert jobs.run(tmp_path, ours={"auto_resume": True})[0]["first_step"] == 7


def test_a_rollback_to_before_a_stretch_with_the_stock_trainer_stands(jobs, tmp_path):
    job = {"arguments": {"save_total_limit": None}}
    jobs.run(tmp_path / "stock", **job, kill_at=7)
    jobs.run(tmp_path, **job, ours={}, kill_at=4)
    shutil.copytree(tmp_path / "stock" / "checkpoint-6", tmp_path / "checkpoint-6")
    assert jobs.run(tmp_path, **job, ours={}, resume=True)[0]["first_step"] == 7
    offline.rollback(tmp_path, 3)
    assert jobs.run(tmp_path, **job, ours={}, resume=True)[0]["first_step"] == 4


def test_a_limit_of_one_leaves_the_stock_checkpoints(jobs, tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 3, "load_best_model_at_end": True, "metric_for_best_model": "score"}
    job = {"arguments": best | {"save_total_limit": 1}, "scores": list(range(12))}
    jobs.run(tmp_path, **job, kill_at=4)
    jobs.run(tmp_path, **job, ours={}, resume=True)
    assert saved(tmp_path) == ["checkpoint-3", "iteration_00000012"]


def test_a_named_step_a_damaged_one_and_a_fresh_start(jobs, tmp_path):
    (whole,) = jobs.run(tmp_path, ours={}, **DROPOUT)
    (named,) = jobs.run(tmp_path, ours={}, **DROPOUT, resume=str(tmp_path / "iteration_00000003"), kill_at=10)
    next((tmp_path / "iteration_00000009").glob("*opt*.safetensors")).unlink()
    (fallen_back,) = jobs.run(tmp_path, ours={}, **DROPOUT, resume=True)
    assert (named["first_step"], fallen_back["first_step"], fallen_back["weights"]) == (4, 7, whole["weights"])
    assert jobs.run(tmp_path, ours={}, kill_at=4)[0]["first_step"] == 1


@pytest.mark.parametrize("layout", [ONE, DDP, FSDP], ids=["one", "DDP", "FSDP2"])
def test_a_batch_size_that_was_found_carries_on(layout, jobs, tmp_path):
    def run(folder, **job):
        arguments = {"auto_find_batch_size": True, **layout.get("arguments", {})}
        return jobs.run(tmp_path / folder, layout["ranks"], arguments=arguments, **job)[0]

    whole = run("unbroken", largest_batch=3)
    run("run", largest_batch=3, kill_at=4)
    run("run", ours={}, resume=True, kill_at=7)  # with room for a larger batch
    resumed = run("run", ours={}, resume=True)
    assert (resumed["first_step"], resumed["weights"]) == (7, whole["weights"])


def test_a_stored_batch_size_that_no_longer_fits_is_lowered(jobs, tmp_path):
    job = {"arguments": {"auto_find_batch_size": True}, "ours": {"auto_resume": True}}
    jobs.run(tmp_path, **job, largest_batch=5, kill_at=4)
    (resumed,) = jobs.run(tmp_path, **job, largest_batch=3)
    assert (resumed["first_step"], resumed["step"]) == (4, 12)


def test_the_highest_number_never_stands_for_the_step_of_a_rollback(jobs, tmp_path):
    jobs.run(tmp_path, ours={}, kill_at=10)
    offline.rollback(tmp_path, 3)
    named = {"ours": {}, "resume": str(tmp_path / "iteration_00000009")}
    (refused,) = jobs.run(tmp_path, **named, may_fail=True)
    assert "resume_from_checkpoint=True" in refused["error"]
    assert f"mfckpt rollback {tmp_path} 9" in refused["error"]
    assert jobs.run(tmp_path, ours={}, resume=True, kill_at=4)[0]["first_step"] == 4
    offline.rollback(tmp_path, 9)
    assert jobs.run(tmp_path, **named, kill_at=10)[0]["first_step"] == 10
    next((tmp_path / "iteration_00000009").glob("*opt*.safetensors")).unlink()
    assert jobs.run(tmp_path, ours={}, resume="last", kill_at=7)[0]["first_step"] == 7


@pytest.mark.parametrize("from_the_start", [True, False])
def test_save_only_model_resumes_as_the_stock_trainer_does(from_the_start, jobs, tmp_path):
    def run(folder, *choices):
        jobs.run(tmp_path / folder, arguments={"save_only_model": from_the_start}, kill_at=4)
        job = {"arguments": {"save_only_model": True}, "resume": True}
        for ours, kill_at in zip(choices, (7, 10, None), strict=True):
            (report,) = jobs.run(tmp_path / folder, **job, ours=ours, kill_at=kill_at)
        return report["first_step"], report["weights"]

    assert run("ours", {}, {}, {}) == run("stock", None, None, None)
    assert not open_checkpoint(tmp_path / "ours").has_optimizer


def test_the_local_tier_is_nearer(jobs, tmp_path):
    ours = {"auto_resume": True, "local_path": str(tmp_path / "local"), "local_interval_steps": 1}
    (whole,) = jobs.run(tmp_path / "unbroken", **DROPOUT)
    jobs.run(tmp_path / "run", **DROPOUT, kill_at=4)
    jobs.run(tmp_path / "run", **DROPOUT, ours=ours, kill_at=6)
    (resumed,) = jobs.run(tmp_path / "run", **DROPOUT, ours=ours)
    assert (resumed["first_step"], resumed["weights"]) == (6, whole["weights"])


def test_with_nothing_to_resume_it_raises_like_the_stock_trainer(jobs, tmp_path):
    (report,) = jobs.run(tmp_path, ours={}, resume=True, may_fail=True)
    assert "holds no checkpoint to resume from" in report["error"]


def test_a_trainer_with_another_loop_is_refused(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_init_training_state")
    with pytest.raises(InvalidArgumentError, match=f"Transformers {transformers.__version__}.*_init_training_state"):
        install()
