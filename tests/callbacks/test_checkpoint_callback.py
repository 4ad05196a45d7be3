import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindformers_ckpt import (
    Checkpointer,
    CheckpointNotFoundError,
    InvalidArgumentError,
    MismatchError,
    RootInUseError,
    SaveFailedError,
    StorageError,
    open_checkpoint,
)
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState, triggers
from tests.callbacks.toys import Job, steps_in
from tests.support.disks import FullFor
from tests.support.ranks import outcomes, run_ranks
from tests.support.tensors import cell_of, parameter


@pytest.fixture(scope="module")
def unbroken():
    return Job([], 9).run().losses


@pytest.mark.parametrize("manner", [{}, {"async_save": True}, {"overlap": True}], ids=str)
def test_a_resumed_run_has_the_losses_of_an_unbroken_one(root, unbroken, manner):
    def job(steps, seed):
        return Job([CheckpointCallback(root, 2, 2, auto_resume=True, **manner)], steps, seed=seed).run()

    first = job(5, seed=0)
    assert steps_in(root) == [4, 5]
    second = job(9, seed=1)
    assert list(second.losses) == [6, 7, 8, 9]
    assert first.losses | second.losses == unbroken
    assert steps_in(root) == [8, 9]


@settings(max_examples=8)
@given(stops=st.sets(st.integers(1, 8), max_size=3), interval=st.integers(1, 4))
def test_any_stops_leave_the_losses_and_the_saved_steps_alone(tmp_path_factory, unbroken, stops, interval):
    root, losses = tmp_path_factory.mktemp("root"), {}
    for seed, stop in enumerate([*sorted(stops), 9]):
        callback = CheckpointCallback(root, None, interval, async_save=True, load_path=root)
        losses |= Job([callback], stop, seed=seed).run().losses
    assert losses == unbroken
    assert steps_in(root) == sorted({*stops, 9, *range(interval, 10, interval)})


def test_a_loop_that_is_started_again_after_an_exception_goes_back_to_its_checkpoint(root, unbroken):
    job = Job([CheckpointCallback(root, 3, 2, async_save=True, auto_resume=True)], 9)
    with pytest.raises(ZeroDivisionError):
        job.run(lambda step: 1 / (step - 6))
    job.losses.clear()
    assert job.run().losses == {step: unbroken[step] for step in range(5, 10)}


def test_a_finished_run_is_not_saved_again(root):
    Job([CheckpointCallback(root)], 2).run()
    before = (root / "iteration_00000002" / "manifest.json").read_bytes()
    Job([CheckpointCallback(root, auto_resume=True)], 2).run()
    assert (root / "iteration_00000002" / "manifest.json").read_bytes() == before


def test_its_own_root_comes_before_load_path(tmp_path):
    source = Job([CheckpointCallback(tmp_path / "source")], 3).run()
    options = {"load_path": tmp_path / "source", "no_load_optim": True, "auto_resume": True}
    fresh = Job([CheckpointCallback(tmp_path / "run", **options)], 0, seed=1).run()
    assert fresh.state.global_step == 0
    assert np.array_equal(fresh.weights[1].asnumpy(), source.weights[1].asnumpy())
    Job([CheckpointCallback(tmp_path / "run", **options)], 2).run()
    assert list(Job([CheckpointCallback(tmp_path / "run", **options)], 3).run().losses) == [3]


def test_loading_alone_creates_and_locks_nothing(tmp_path, unbroken):
    Job([CheckpointCallback(tmp_path / "source")], 3).run()
    callback = CheckpointCallback(tmp_path / "unused", enable_save=False, load_path=tmp_path / "source")
    with Checkpointer(tmp_path / "source"):
        assert Job([callback], 4, seed=1).run().losses == {4: unbroken[4]}
    assert not (tmp_path / "unused").exists()


def test_a_damaged_latest_step_is_passed_over(root):
    Job([CheckpointCallback(root, 3, 2)], 4).run()
    next(root.glob("*4/*model*.safetensors")).unlink()
    assert list(Job([CheckpointCallback(root, auto_resume=True)], 4).run().losses) == [3, 4]


class Cursor:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_samples_state_and_extras_come_back_after_a_batch_change(root):
    first = Job([CheckpointCallback(root, extra={"cursor": Cursor(11)}, lora_config={"lora_alpha": 16})], 5)
    first.state.loss_scale, first.state.skipped_steps = 512.0, 3
    first.run()
    restored = Cursor(0)
    callback = CheckpointCallback(root, auto_resume=True, extra={"cursor": restored})
    second = Job([callback], 3, batch=8).run()
    assert list(second.losses) == [3]
    assert (second.state.loss_scale, second.state.skipped_steps, int(second.optimizer.global_step)) == (512.0, 3, 3)
    assert open_checkpoint(root).consumed_samples == 28
    assert restored.position == 11
    assert callback.loaded.extra["lora_config"] == {"lora_alpha": 16}


def test_a_loop_that_counts_only_steps_still_records_samples(root):
    for last in (2, 5):
        callback, state = CheckpointCallback(root, auto_resume=True), TrainerState(global_batch_size=4)
        model = cell_of([parameter(np.ones(2), "w")])
        callback.on_train_begin(None, state, model=model)
        state.global_step = last
        callback.on_train_end(None, state, model=model)
        assert open_checkpoint(root).consumed_samples == 4 * last


def test_retention_options(root):
    callback = CheckpointCallback(root, 1, 1, keep_every=4, keep_steps=[1], keep_best=1)
    Job([callback], 9).run(loss_of=lambda step: float("nan") if step == 2 else abs(step - 6))
    assert steps_in(root) == [1, 4, 6, 8, 9]


def adapter_job(callback, seed):
    job = Job([callback], 3, seed=seed)
    job.weights[0].requires_grad = False
    job.weights[1].name = "layers.1.lora_a"
    job.handler.optimizer = None
    job.optimizer = lambda gradients: job.weights[1].set_data(job.weights[1] - 0.1 * gradients[1])
    return job


def test_trainable_only_starts_from_the_base_and_resumes_on_it(tmp_path):
    base = Job([CheckpointCallback(tmp_path / "base")], 1).run()
    options = {"save_trainable_only": True, "base_load_path": tmp_path / "base", "auto_resume": True}
    options["load_exclude"] = ["layers.1.weight"]
    first = adapter_job(CheckpointCallback(tmp_path / "run", **options), seed=1).run()
    assert list(open_checkpoint(tmp_path / "run").names()) == ["layers.1.lora_a"]
    second = adapter_job(CheckpointCallback(tmp_path / "run", **options), seed=2).run()
    assert second.losses == {}
    assert np.array_equal(second.weights[0].asnumpy(), base.weights[0].asnumpy())
    assert np.array_equal(second.weights[1].asnumpy(), first.weights[1].asnumpy())


def test_a_base_that_lacks_a_frozen_weight_is_refused(tmp_path):
    Job([CheckpointCallback(tmp_path / "base")], 1).run()
    job = adapter_job(CheckpointCallback(enable_save=False, base_load_path=tmp_path / "base"), seed=1)
    job.weights[1].requires_grad = False
    with pytest.raises(MismatchError, match="lora_a"):
        job.run()


def test_mistakes_show_before_the_first_step_and_leave_the_root_unlocked(tmp_path):
    Job([CheckpointCallback(tmp_path / "taken")], 1).run()
    (tmp_path / "file").touch()
    handler = signal.getsignal(signal.SIGTERM)
    for callback, kind in [
        (CheckpointCallback(tmp_path / "taken"), RootInUseError),
        (CheckpointCallback(tmp_path / "taken", load_path=tmp_path / "typo"), CheckpointNotFoundError),
        (CheckpointCallback(tmp_path / "new", extra={"unstorable": object()}), InvalidArgumentError),
        (CheckpointCallback(tmp_path / "file" / "root"), StorageError),
    ]:
        job = Job([callback], 1)
        with pytest.raises(kind):
            job.run()
        assert job.losses == {}
        assert signal.getsignal(signal.SIGTERM) is handler
    Checkpointer(tmp_path / "taken").close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"save_intervaled_steps": 5}, "'save_intervaled_steps'; the nearest valid one is 'save_interleaved_steps'"),
        ({"save_max": 0}, "save_max"),
        ({"save_max": True}, "save_max"),
        ({"save_interleaved_steps": 2.5}, "save_interleaved_steps"),
        ({"async_save": "thread"}, "async_save"),
        ({"prefix": "a/b"}, "prefix"),
        ({"save_trainable_only": True}, "base_load_path"),
        ({"save_path": ""}, "save_path"),
        ({"best_mode": "maximum"}, "'max'"),
        ({"keep": 3}, "keep"),
        ({"no_save_optim": True, "auto_resume": True}, "no_save_optim"),
        ({"extra": {"trainer_state": 1}}, "trainer_state"),
    ],
)
def test_a_wrong_argument_fails_at_construction(root, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        CheckpointCallback(**{"save_path": root, **arguments})
    assert not root.exists()


def test_sigterm_saves_stops_and_gives_the_signal_back(root, unbroken):
    handler, callback = signal.getsignal(signal.SIGTERM), CheckpointCallback(root, async_save=True)
    job = Job([callback], 9).run(lambda step: step == 3 and signal.raise_signal(signal.SIGTERM))
    assert (list(job.losses), steps_in(root), callback.was_stopped) == ([1, 2, 3], [3], True)
    assert signal.getsignal(signal.SIGTERM) is handler
    assert Job([CheckpointCallback(root, auto_resume=True)], 9, seed=1).run().losses[9] == unbroken[9]


def test_one_visible_line_a_save(root, caplog):
    Job([CheckpointCallback(root, 3, 2, async_save=True)], 3).run()
    lines = [line for line in caplog.messages if line.startswith("Saved step")]
    assert [line.split()[2] for line in lines] == ["2", "3"]
    assert all(word in lines[0] for word in ("stall", "committed after", "MB at", "MB/s"))


def run_loop(callback, group, steps, before_step=lambda step: None):
    model, state = {f"rank{group.rank}": np.ones(3)}, TrainerState(max_steps=steps)
    callback.on_train_begin(None, state, model=model)
    while state.global_step < state.max_steps:
        state.advance()
        before_step(state.global_step)
        callback.on_step_end(None, state, model=model)
    callback.on_train_end(None, state, model=model)
    return state.global_step


def test_one_ranks_request_stops_all_at_the_same_step(root):
    def body(group):
        callback = CheckpointCallback(root, async_save=True, check_interval=4, group=group)
        return run_loop(callback, group, 100, lambda step: (step, group.rank) == (5, 2) and callback.request_stop())

    assert run_ranks(3, body) == [8, 8, 8]
    assert steps_in(root) == [8]


def test_ranks_whose_clocks_differ_save_the_same_steps(root, monkeypatch):
    monkeypatch.setattr(triggers, "time", SimpleNamespace(monotonic=lambda: clocks[threading.get_ident()].now))
    clocks = {}

    def body(group):
        own = clocks[threading.get_ident()] = SimpleNamespace(now=0.0)
        callback = CheckpointCallback(root, None, None, save_interval_seconds=60, check_interval=2, group=group)
        run_loop(callback, group, 13, lambda step: setattr(own, "now", step * (11 if group.rank else 1)))

    run_ranks(2, body)
    assert steps_in(root) == [6, 12, 13]


def test_a_step_that_does_not_save_uses_one_collective_every_few_steps(root):
    def body(group):
        counts = []
        run_loop(CheckpointCallback(root, group=group), group, 21, lambda step: counts.append(group.collectives))
        return counts[-1] - counts[0]

    assert run_ranks(2, body) == [4, 4]


@pytest.mark.parametrize(("steps", "last_step"), [(1000, 35), (10, 10)], ids=["in mid-run", "at the end"])
def test_a_lasting_background_failure_is_raised_on_every_rank(root, steps, last_step):
    reached = {}

    def body(group):
        callback = CheckpointCallback(
            root,
            3,
            10,
            async_save=True,
            group=group,
            store=FullFor(lambda name: name.endswith("0000001-0000002.safetensors")),
        )

        def before_step(step):
            reached[group.rank] = step
            if step % 10 == 1 and step > 1:
                callback.checkpointer._saver.latest.outcome.result()

        run_loop(callback, group, steps, before_step)

    for error in outcomes(2, body):
        assert isinstance(error, SaveFailedError) and "No space left" in str(error)
    assert reached == {0: last_step, 1: last_step}
    assert steps_in(root) == []
