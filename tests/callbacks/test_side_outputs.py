"""Metrics and logs never cost a save or a job."""

import errno

import pytest
from tensorboardX.event_file_writer import EventsWriter

from mindformers_ckpt import StorageError, offline
from mindformers_ckpt.callbacks import CheckpointCallback, LossCallback, MaxLogitsMonitor
from tests.callbacks.toys import Job


def test_an_unusable_metric_is_dropped_with_one_warning(root, caplog):
    job = Job([LossCallback(), CheckpointCallback(root, None, 1)], 2)
    job.handler.on_train_begin(None, job.state)
    for _ in range(2):
        job.state.advance()
        job.handler.on_step_end(None, job.state, loss={"lm": 1.0}, metrics={"phase": "warmup", "accuracy": 0.5})
    job.handler.on_train_end(None, job.state)
    assert [step.metrics for step in offline.list_steps(root).steps] == [{"accuracy": 0.5}] * 2
    assert caplog.text.count("'phase' is left out") == 1


@pytest.mark.parametrize("kind", [LossCallback, MaxLogitsMonitor])
@pytest.mark.parametrize("option", ["jsonl_path", "tensorboard_dir"])
def test_an_unwritable_log_shows_before_the_first_step(tmp_path, kind, option):
    (tmp_path / "file").touch()
    job = Job([kind(**{option: tmp_path / "file" / "log"})], 1)
    with pytest.raises(StorageError, match=option):
        job.run()
    assert job.losses == {}


def test_logs_that_fail_later_warn_once_each(tmp_path, caplog, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def spoil(step):
        if step == 2:
            (tmp_path / "log").unlink()
            (tmp_path / "log").mkdir()
            monkeypatch.setattr(EventsWriter, "write_event", full_disk)

    job = Job([LossCallback(jsonl_path=tmp_path / "log", tensorboard_dir=tmp_path / "board")], 20).run(spoil)
    assert len(job.losses) == 20
    assert caplog.text.count("Training carries on") == 2
