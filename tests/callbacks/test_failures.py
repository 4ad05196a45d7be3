"""Training outlives two failed saves in a row, and Ctrl-C at any point of the callback."""

import logging
import signal
import sys
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, SaveFailedError, callbacks, open_checkpoint
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from tests.callbacks.toys import steps_in
from tests.support.disks import FullFor
from tests.support.ranks import run_ranks

manners = pytest.mark.parametrize("async_save", [False, True], ids=["blocking", "background"])


def sometimes_full(failing):
    """Fails the saves with the given numbers, counted from 1."""
    numbers = count(1)
    return FullFor(lambda name: "-model-" in name and next(numbers) in failing)


def train(root, ranks, failing, steps, stop_at=None, **options):
    """The step that all ranks reached and their error, if any. Only the last rank's disk fails."""

    def body(group):
        disk = sometimes_full(failing if group.rank == ranks - 1 else ())
        callback = CheckpointCallback(root, None, 4, group=group, store=disk, check_interval=1, **options)
        model, state = {f"rank{group.rank}": np.ones(3)}, TrainerState(max_steps=steps)
        try:
            callback.on_train_begin(None, state, model=model)
            while state.global_step < state.max_steps:
                state.advance()
                if (state.global_step, group.rank) == (stop_at, 0):
                    callback.request_stop()
                callback.on_step_end(None, state, model=model)
                if pending := callback.checkpointer._saver.latest:
                    pending.outcome.result()  # so that the step at which a failure is noticed is certain
            callback.on_train_end(None, state, model=model)
        except SaveFailedError as error:
            return state.global_step, str(error)
        return state.global_step, None

    results = run_ranks(ranks, body)
    assert results == results[:1] * ranks
    return results[0]


@manners
@pytest.mark.parametrize("ranks", [1, 3])
def test_two_failures_in_a_row_are_logged_and_outlived_again_and_again(root, caplog, ranks, async_save):
    assert train(root, ranks, {1, 2, 4, 5}, 26, async_save=async_save) == (26, None)
    assert steps_in(root) == [12, 24, 26]
    errors = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert sum("will be tried again" in record.message for record in errors) == 4 * ranks


@manners
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_third_failure_in_a_row_is_raised_and_unlocks_the_root(root, ranks, async_save):
    step, error = train(root, ranks, {2, 3, 4}, 99, async_save=async_save)
    assert (step, steps_in(root)) == (16 + async_save, [4])
    assert "3 saves in a row" in error and "No space left" in error
    Checkpointer(root).close()


@manners
@pytest.mark.parametrize("ending", [{"steps": 6}, {"steps": 99, "stop_at": 6}], ids=["end", "SIGTERM"])
def test_a_failed_last_save_is_raised(root, async_save, ending):
    step, error = train(root, 2, {2}, async_save=async_save, **ending)
    assert (step, steps_in(root)) == (6, [4]) and "No space left" in error


@manners
def test_a_regular_save_that_fails_on_the_last_step_is_made_again(root, async_save):
    assert train(root, 2, {1}, 4, async_save=async_save) == (4, None)
    assert steps_in(root) == [4]


@manners
def test_a_retry_need_not_wait_for_the_next_regular_save(root, async_save):
    assert train(root, 2, {1}, 8, async_save=async_save, save_retry_seconds=0) == (8, None)
    assert steps_in(root) == [5 + async_save, 8]


def test_a_step_that_an_exception_cuts_short_on_one_rank_is_not_saved(root):
    def rank(group):
        callback = CheckpointCallback(root, None, 2, group=group)
        model, state = {f"first{group.rank}": np.zeros(1), f"second{group.rank}": np.zeros(1)}, TrainerState()
        callback.on_train_begin(None, state, model=model)
        with suppress(KeyboardInterrupt):
            try:
                for step in range(1, 5):
                    callback.on_step_begin(None, state, model=model)
                    model[f"first{group.rank}"] += 1
                    if step == 4 and group.rank == 1:
                        raise KeyboardInterrupt
                    if step == 4:
                        break
                    model[f"second{group.rank}"] += 1
                    state.advance()
                    callback.on_step_end(None, state, model=model)
            finally:
                callback.on_train_end(None, state, model=model)

    run_ranks(2, rank)
    assert steps_in(root) == [2]


def test_a_retry_inside_an_except_block_whose_data_runs_out_saves_its_last_step(root):
    callback, model, state = CheckpointCallback(root), {"w": np.zeros(1)}, TrainerState()
    try:
        raise OSError("the first try has failed")
    except OSError:
        callback.on_train_begin(None, state, model=model)
        state.advance()
        callback.on_step_end(None, state, model=model)
        callback.on_step_begin(None, state, model=model)
        callback.on_train_end(None, state, model=model)
    assert steps_in(root) == [1]


class CtrlC:
    """Raises KeyboardInterrupt before the line with the given number, among those that the callbacks run.

    A line counts only the first two times that it is reached, which covers a first save and a later one.
    """

    def __init__(self, at):
        self.lines_left, self._folder = at, str(Path(callbacks.__file__).resolve().parent)
        self._visits = Counter()

    def __call__(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(self._folder):
            return None
        self._visits[place := (frame.f_code, frame.f_lineno, event)] += 1
        if event == "line" and self._visits[place] <= 2:
            self.lines_left -= 1
            if self.lines_left == -1:
                raise KeyboardInterrupt
        return self


@pytest.mark.slow
@manners
def test_ctrl_c_at_any_line_leaves_the_callback_usable(tmp_path, async_save):
    handler = signal.getsignal(signal.SIGTERM)

    def loop(callback, model, state):
        callback.on_train_begin(None, state, model=model)
        while state.global_step < state.max_steps:
            callback.on_step_begin(None, state, model=model)
            model["w"] += 1
            state.global_step += 1
            callback.on_step_end(None, state, model=model)
        callback.on_train_end(None, state, model=model)

    for line in count():
        root, ctrl_c, tracer = tmp_path / str(line), CtrlC(line), sys.gettrace()
        callback = CheckpointCallback(root, None, 2, async_save=async_save, auto_resume=True)
        model, state = {"w": np.zeros(1)}, TrainerState(max_steps=3)
        sys.settrace(ctrl_c)
        with suppress(KeyboardInterrupt):
            loop(callback, model, state)
        sys.settrace(tracer)

        callback.on_train_end(None, state, model=model)
        assert max(steps_in(root), default=0) == state.global_step, line
        assert signal.getsignal(signal.SIGTERM) is handler, line
        loop(callback, model, TrainerState(max_steps=4))
        assert steps_in(root)[-1] == 4, line
        for step in steps_in(root):
            assert open_checkpoint(root / f"iteration_{step:08}").read("w")[0] == step, line
        if ctrl_c.lines_left >= 0:
            break
    assert line > 100
