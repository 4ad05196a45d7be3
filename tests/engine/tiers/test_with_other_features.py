"""The tier beside bases, pins, hooks, pruning, a lost tracker, and a changed batch size."""

import shutil

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, RootInUseError, SaveFailedError, offline
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from mindformers_ckpt.engine.group import SingleProcess
from mindformers_ckpt.engine.save import protocol
from mindformers_ckpt.root import bases
from mindformers_ckpt.store.interface import DeniedError
from tests.engine.tiers.model import Model
from tests.support.ranks import run_ranks

TWO = [0, 1]


def test_after_a_change_of_batch_size_a_lower_step_is_the_newer_one(site):
    def save(ckpt, model):
        for step in (5, 6):
            state, batches = model.become(step), {"consumed_samples": 4 * step, "global_batch_size": 4}
            ckpt.save(step, *state, local_only=step == 6, **batches)

    def resume(ckpt, model):
        report = ckpt.resume(*model.state, global_batch_size=8)
        assert model.holds(6)
        assert (report.step, report.tier) == (3, "peer")
        ckpt.save(4, *model.become([1, 4]), extra={"seed": [1, 4]}, local_only=True)

    site.run(TWO, save)
    site.run([1, 8, 9], resume)
    assert site.resume([1, 8, 9]) == (1, 4, "peer")


def test_pins_and_pruning_beside_a_job_leave_its_local_steps_and_its_hooks_see_only_the_root(site):
    committed = []

    def body(ckpt, model):
        for step in range(1, 8):
            ckpt.save(step, *model.become([0, step]), extra={"seed": [0, step]}, local_only=step % 2 == 1).wait()
        if model.rank == 0:
            offline.pin(site.root, 2)
            offline.prune(site.root, keep_last=1, delete=True)

    site.run(TWO, body, on_commit=committed.append)
    assert [event.step for event in committed] == [2, 4, 6]
    assert sorted(path.name[-1] for path in site.root.glob("iteration_*")) == ["2", "6"]
    assert site.resume(TWO) == (0, 7, "local")


@pytest.mark.parametrize("harm", ["garbled", "deleted"])
@pytest.mark.parametrize("first_steps", [[], [1]])
def test_a_lost_tracker_revives_no_abandoned_local_step(site, harm, first_steps):
    site.train(TWO, full=first_steps, local=[2])

    def without_a_tier(ckpt, model):
        ckpt.resume(*model.state)
        ckpt.save(4, *model.become([1, 4]), extra={"seed": [1, 4]})

    site.run(TWO, without_a_tier, local=None)
    tracker = site.root / "latest_checkpointed_iteration.txt"
    tracker.write_text("?") if harm == "garbled" else tracker.unlink()
    assert site.resume(TWO) == (1, 4, "root")


@pytest.mark.parametrize("harm", ["garbled", "deleted"])
def test_a_lost_tracker_costs_no_local_step(site, harm):
    site.train(TWO, full=[1, 2], local=[3])
    tracker = site.root / "latest_checkpointed_iteration.txt"
    tracker.write_text("?") if harm == "garbled" else tracker.unlink()
    assert site.resume(TWO) == site.resume(TWO) == (0, 3, "local")


def test_a_local_step_with_no_optimizer_gives_way_to_the_one_that_was_kept_for_training(site):
    def body(ckpt, model):
        ckpt.save(1, *model.become([0, 1]), extra={"seed": [0, 1]}, local_only=True)
        ckpt.save(2, model.become([0, 2])[0], local_only=True)

    site.run(TWO, body)
    assert site.resume(TWO) == (0, 1, "local") and "optimizer" in site.report.skipped["local step 2"]


def test_local_steps_outlive_a_base_that_was_copied_into_the_root(site, monkeypatch):
    def refuse(*_):
        raise DeniedError("read-only")

    with Checkpointer(base := site.folder / "base") as ckpt:
        ckpt.save(0, {"frozen": np.arange(5000.0)})
    monkeypatch.setattr(bases, "note_dependent", refuse)
    with Checkpointer(site.root, local=site.local(0), base=base) as ckpt:
        ckpt.save(1, {"frozen": np.arange(5000.0)}, {"moment": np.ones(3)}, trainable_only=True, local_only=True)
    shutil.rmtree(base)
    with Checkpointer(site.root, local=site.local(0), base=base) as ckpt:
        assert ckpt.resume(model := {"frozen": np.zeros(5000)}, {"moment": np.zeros(3)}).step == 1
    assert model["frozen"][-1] == 4999


def test_a_job_that_is_queued_again_does_not_go_back_behind_its_local_steps(site):
    def begin(**options):
        step = site.root / "iteration_00000001"
        callback = CheckpointCallback(site.root, load_path=step, local_path=site.local(0), **options)
        model = Model(SingleProcess())
        callback.on_train_begin(None, TrainerState(global_batch_size=4), model=model.weights, optimizer=model.optimizer)
        callback.close(after_error=True)

    site.train([0], full=[1])
    begin()
    site.train([0], local=[2])
    with pytest.raises(RootInUseError, match="gone on to step 2"):
        begin()
    assert site.resume([0]) == (0, 2, "local")
    begin(overwrite=True)
    assert site.resume([0]) == (0, 1, "root")


def test_closing_after_a_rank_has_fallen_silent_needs_no_collective(site, monkeypatch):
    monkeypatch.setattr(protocol.Follower, "run", lambda _: protocol.Outcome("gone", silence=True, rank=1))

    def job(group):
        ckpt = Checkpointer(site.root, local=site.local(group.rank), group=group, timeout=0.5)
        with pytest.raises(SaveFailedError):
            ckpt.save(1, *Model(group).state).wait()
        group.all_reduce = lambda _: pytest.fail("this would wait for the dead rank")
        ckpt.close(after_error=group.rank == 1)

    run_ranks(2, job)


def test_mending_the_tracker_past_a_damaged_step_costs_no_local_step(site):
    site.train(TWO, full=[2, 4], local=[5])
    next((site.root / "iteration_00000004").glob("*model*.safetensors")).write_bytes(b"")
    assert offline.rollback(site.root).step == 2
    assert site.resume(TWO) == (0, 5, "local")
    site.train(TWO, full=[6], finishes=True)
    assert site.resume(TWO) == (0, 6, "root")
