"""torchtitan's own Trainer, loader and parallelisms, on CPU ranks."""

import sys
from types import SimpleNamespace

import pytest

from mindformers_ckpt import InvalidArgumentError, offline, open_checkpoint
from mindformers_ckpt.integrations.torchtitan import install
from tests.integrations.forking import TORCHTITAN, Jobs

EVERY_THIRD = {"interval": 3}


@pytest.fixture(scope="module")
def jobs():
    assert TORCHTITAN.is_dir(), "torchtitan is not installed; run the tests with `make test`"
    with Jobs("tests.integrations.torchtitan_job", TORCHTITAN) as started:
        yield started


@pytest.fixture(scope="module")
def unbroken(jobs, tmp_path_factory):
    return jobs.run(tmp_path_factory.mktemp("unbroken"))[0]


def assert_follows(run, unbroken, steps, tolerance=0):
    assert list(map(int, run["losses"])) == list(steps)
    assert run["rates"] == {step: unbroken["rates"][step] for step in run["rates"]}
    assert run["losses"] == pytest.approx(
        {step: unbroken["losses"][step] for step in run["losses"]}, abs=tolerance, rel=0
    )


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoint").iterdir() if path.is_dir() and path.name[0] != ".")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "first", "second"), [("llama", (2, 1, 1), (1, 2, 1)), ("experts", (2, 1, 2), (1, 2, 4))]
)
def test_a_stock_run_moves_here_and_across_layouts_and_back(model, first, second, jobs, tmp_path):
    def run(folder, layout, **job):
        return jobs.run(tmp_path / folder, 4, model=model, layout=layout, steps=11, **job)[-1]

    whole = run("unbroken", first)
    run("run", first, checkpoint=EVERY_THIRD, kill_at=4)
    moved = run("run", second, checkpoint=EVERY_THIRD, ours={"overlap": True}, kill_at=7)
    assert_follows(moved, whole, range(4, 8), 2e-5)
    resumed = run("run", first, checkpoint=EVERY_THIRD, ours={"check_interval": 1}, sigterm_at=8)
    assert_follows(resumed, whole, range(7, 9), 2e-5)
    assert saved(tmp_path / "run") == ["iteration_00000006", "iteration_00000008", "step-3"]
    losses = [info.metrics["loss"] for info in offline.list_steps(tmp_path / "run/checkpoint").steps]
    assert losses == [moved["losses"]["6"], resumed["losses"]["8"]]
    if model == "llama":
        run("run", first, checkpoint=EVERY_THIRD, go_back=True)
        assert_follows(run("run", first, checkpoint=EVERY_THIRD), whole, range(9, 12), 2e-5)


@pytest.mark.slow
def test_the_sections_settings_keep_their_meaning(jobs, unbroken, tmp_path):
    section = {"interval": 5, "enable_first_step_checkpoint": True, "export_dtype": "bfloat16", "async_mode": "async"}
    jobs.run(tmp_path, checkpoint=section, ours={})
    assert saved(tmp_path) == ["iteration_00000001", "iteration_00000005", "iteration_00000010", "step-12"]
    export = open_checkpoint(tmp_path / "checkpoint/step-12")
    assert ({info.dtype for info in export.tensors.values()}, export.has_optimizer) == ({"bfloat16"}, False)

    (read_only,) = jobs.run(tmp_path, checkpoint={"interval": 1, "load_only": True}, ours={})
    assert_follows(read_only, unbroken, range(11, 13))
    assert len(saved(tmp_path)) == 4

    section = {"interval": 3, "load_step": 5, "last_save_model_only": False}
    assert_follows(jobs.run(tmp_path, checkpoint=section, ours={})[0], unbroken, range(6, 13))
    assert (open_checkpoint(tmp_path / "checkpoint").step, open_checkpoint(tmp_path / "checkpoint").has_optimizer) == (
        12,
        True,
    )


@pytest.mark.slow
def test_retention_and_what_a_run_starts_from(jobs, unbroken, tmp_path):
    jobs.run(tmp_path / "a", checkpoint={"interval": 2, "keep_latest_k": 2}, ours={}, kill_at=7)
    assert saved(tmp_path / "a") == ["iteration_00000004", "iteration_00000006"]
    start = {"initial_load_path": str(tmp_path / "a/checkpoint")}
    (whole,) = jobs.run(tmp_path / "b", checkpoint=start | {"initial_load_model_only": False}, ours={})
    assert_follows(whole, unbroken, range(7, 13))
    (tuned,) = jobs.run(tmp_path / "c", checkpoint=start, ours={}, steps=1)
    assert tuned["losses"]["1"] < unbroken["losses"]["1"] - 0.5

    def leaving_out(key):
        section = {"load_only": True, "exclude_from_loading": [key]}
        return jobs.run(tmp_path / "a", checkpoint=section, ours={}, kill_at=8)[0]["losses"]

    without_loader, without_optimizer = leaving_out("dataloader"), leaving_out("optimizer")
    assert without_loader["7"] != unbroken["losses"]["7"] == without_optimizer["7"]
    assert without_optimizer["8"] != unbroken["losses"]["8"]


@pytest.mark.slow
def test_a_seed_checkpoint_and_a_return_from_stock(jobs, unbroken, tmp_path):
    jobs.run(tmp_path, checkpoint={"create_seed_checkpoint": True}, ours={})
    assert_follows(jobs.run(tmp_path, checkpoint=EVERY_THIRD, ours={}, kill_at=4)[0], unbroken, range(1, 5))
    jobs.run(tmp_path, checkpoint=EVERY_THIRD, go_back=True)
    assert_follows(jobs.run(tmp_path, checkpoint=EVERY_THIRD, kill_at=7)[0], unbroken, range(4, 8))
    assert_follows(jobs.run(tmp_path, checkpoint=EVERY_THIRD, ours={}, kill_at=10)[0], unbroken, range(7, 11))
    assert_follows(jobs.run(tmp_path, checkpoint=EVERY_THIRD, ours={})[0], unbroken, range(10, 13))


@pytest.mark.slow
def test_another_root_and_the_local_tier(jobs, unbroken, tmp_path):
    jobs.run(tmp_path, checkpoint=EVERY_THIRD, kill_at=4)
    ours = {"save_path": str(tmp_path / "root"), "local_path": str(tmp_path / "local"), "local_interval_steps": 1}
    assert_follows(jobs.run(tmp_path, checkpoint=EVERY_THIRD, ours=ours, kill_at=6)[0], unbroken, range(4, 7))
    assert_follows(jobs.run(tmp_path, checkpoint=EVERY_THIRD, ours=ours)[0], unbroken, range(6, 13))


@pytest.mark.slow
def test_a_stock_checkpoint_that_the_run_went_back_from_is_not_resumed(jobs, unbroken, tmp_path):
    jobs.run(tmp_path, checkpoint=EVERY_THIRD, kill_at=10)
    jobs.run(tmp_path, checkpoint=EVERY_THIRD | {"load_step": 3}, ours={}, kill_at=7)
    assert_follows(jobs.run(tmp_path, checkpoint=EVERY_THIRD, ours={}, kill_at=8)[0], unbroken, range(7, 9))


@pytest.mark.slow
def test_another_data_parallel_degree_is_told_what_to_exclude(jobs, tmp_path):
    jobs.run(tmp_path, checkpoint=EVERY_THIRD, ours={}, kill_at=4)
    refused = jobs.run(tmp_path, 2, checkpoint=EVERY_THIRD, ours={}, may_fail=True)[0]
    assert "name dataloader in exclude_from_loading" in refused["error"]


def test_another_release_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchtitan", SimpleNamespace(__version__="0.4.0"))
    with pytest.raises(InvalidArgumentError, match=r"supports torchtitan 0\.3, and 0\.4\.0 is installed"):
        install()


def test_an_unknown_option_is_refused_at_once():
    with pytest.raises(InvalidArgumentError, match=r"overlapp.*overlap"):
        install(overlapp=True)


def test_skipping_samples_is_refused_since_it_would_not_move_the_loader():
    with pytest.raises(InvalidArgumentError, match="skipped_samples would skip nothing"):
        install(skipped_samples=8)
