"""Recovering from a loss spike: skipped data, and which losses count as divergence."""

import json
import math
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindformers_ckpt import (
    Checkpointer,
    CommonInfo,
    InvalidArgumentError,
    batch_indices,
    load_checkpoint,
    offline,
    open_checkpoint,
    skip_samples,
)
from mindformers_ckpt.callbacks import CheckpointCallback
from tests.callbacks.toys import Job
from tests.support.ranks import raises_everywhere


@pytest.mark.parametrize("position", [{"consumed_samples": 400}, {}])
def test_skipped_samples_move_the_data_but_not_the_step(root, tmp_path, position):
    weights = {"w": np.ones(1)}
    with Checkpointer(root) as ckpt:
        step = ckpt.save(50, weights, global_batch_size=8, skipped_samples=800, **position).wait()
        report = ckpt.resume(weights, global_batch_size=16)
        assert ckpt.resume(weights, weights_only=True).skipped_samples == 0
    assert (report.step, report.consumed_samples, report.skipped_samples) == (25, 400, 800)
    offline.reshard(root, tmp_path / "copy")
    info = CommonInfo.load_common(step / "common.json")
    for found in (open_checkpoint(root), open_checkpoint(tmp_path / "copy"), load_checkpoint(root, weights), info):
        assert (found.consumed_samples, found.skipped_samples) == (400, 800)
    info.save_common(tmp_path / "common.json")
    for file in (step / "common.json", tmp_path / "common.json"):  # stock MindFormers goes by this one number
        fields = json.loads(file.read_text())
        assert fields["consumed_samples"] == 1200 and "skipped_samples" not in fields


def test_all_ranks_must_skip_alike(root):
    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            ckpt.save(1, {"w": np.ones(1)}, skipped_samples=group.rank)

    raises_everywhere(2, body, InvalidArgumentError, "all ranks must pass the same")


@given(st.integers(0, 40), st.integers(0, 40), st.none() | st.integers(0, 9))
def test_the_data_carries_on_after_both_counts(consumed, skipped, seed):
    everything = np.concatenate(list(islice(batch_indices(7, 4, seed=seed), 30))).tolist()
    expected = everything[consumed + skipped :][1:4:2]
    rank = {"skipped_samples": skipped, "dp_rank": 1, "dp_size": 2}
    assert next(batch_indices(7, 4, consumed, seed=seed, **rank)).tolist() == expected
    assert list(islice(skip_samples(everything, consumed, **rank), 2)) == expected


def test_the_callback_keeps_what_the_loop_and_the_option_skip(root):
    first = Job([CheckpointCallback(root)], 50, batch=8)
    first.run(lambda step: step == 20 and setattr(first.state, "skipped_samples", 800))
    for steps, option, total in [(26, 0, 800), (27, 1000, 1000), (28, 1000, 1000), (29, 0, 1000)]:
        job = Job([CheckpointCallback(root, auto_resume=True, skipped_samples=option)], steps, batch=16).run()
        assert (list(job.losses), job.state.consumed_samples, job.state.skipped_samples) == ([steps], 16 * steps, total)


@pytest.mark.parametrize("loss", [math.nan, math.inf])
def test_a_loss_that_is_not_finite_reaches_the_save_unless_its_step_was_skipped(root, monkeypatch, loss):
    save, losses = Checkpointer.save, []

    def watched(self, *arguments, metrics, **options):
        losses.append(metrics["loss"])
        return save(self, *arguments, metrics=metrics, **options)

    monkeypatch.setattr(Checkpointer, "save", watched)
    job = Job([CheckpointCallback(root, None, 1)], 4)
    job.run(lambda step: setattr(job.state, "skipped_steps", min(step - 1, 2)), lambda step: 1.0 if step == 3 else loss)
    assert repr(losses) == repr([loss, None, 1.0, loss])
