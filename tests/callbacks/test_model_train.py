"""A `Model.train` that crashes and resumes takes the steps of one that does not, and ends with its weights."""

import json
import os
import random
import signal
import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mindspore import dataset as ds
from mindspore import nn
from mindspore.experimental import optim
from mindspore.mindrecord import FileWriter
from mindspore.train import (
    Callback,
    EarlyStopping,
    LambdaCallback,
    LearningRateScheduler,
    LossMonitor,
    Model,
    ReduceLROnPlateau,
)

from mindformers_ckpt import Checkpointer, InvalidArgumentError, MismatchError, open_checkpoint
from mindformers_ckpt.callbacks import CheckpointCallback, LossCallback, for_model_train
from tests.callbacks.model_jobs import SIZE, Net, Samples, Step, as_accelerator, own_cell, sample, shuffled, train
from tests.support.ranks import run_ranks
from tests.support.steps import steps_in

NO_SEED = 5489


@pytest.fixture(autouse=True)
def _seeded():
    ds.config.set_seed(7)
    yield
    ds.config.set_seed(NO_SEED)
    ds.config.set_fast_recovery(True)


def assert_resumes_exactly(root, crashes, *job, **options):
    ds.config.set_seed(7)
    plain = {name: value for name, value in options.items() if name not in ("saving", "ours")}
    whole, weights = train(None, *job, **plain)
    taken = []
    for crash_at in (*crashes, None):
        ds.config.set_seed(7)
        steps, values = train(root, *job, crash_at=crash_at, **options)
        taken += steps
    assert taken == whole
    assert values == weights
    assert open_checkpoint(root).step == whole[-1][1]
    return whole


def samples_in(steps):
    return [one for *_, samples in steps for one in samples]


def assert_each_epoch_has_each_sample_once(steps, epochs=3):
    for epoch in range(1, epochs + 1):
        assert sorted(one for own, _, samples in steps if own == epoch for one in samples) == list(range(SIZE))


def stream():
    yield from map(sample, np.random.permutation(SIZE))


class OwnSampler(ds.Sampler):
    def __iter__(self):
        return iter(random.sample(range(SIZE), SIZE))


def text_files(folder):
    for number in range(3):
        (folder / f"{number}.txt").write_text("".join(f"{index}\n" for index in range(number, SIZE, 3)))
    lines = ds.TextFileDataset([str(folder / f"{number}.txt") for number in range(3)], num_parallel_workers=2)
    return lines.map(lambda line: sample(int(line)), ["text"], ["x", "y"], num_parallel_workers=1).batch(3)


def mindrecord(folder):
    if not (path := folder / "data.mindrecord").exists():
        writer = FileWriter(str(path))
        writer.add_schema({name: {"type": "float32", "shape": [-1]} for name in "xy"})
        writer.write_raw_data([dict(zip("xy", sample(index), strict=True)) for index in range(SIZE)])
        writer.commit()
    return ds.MindDataset(str(path), ["x", "y"], shuffle=True).batch(3)


PIPELINES = {
    "a short last batch": lambda _: shuffled(5),
    "a shuffle buffer": lambda _: ds.GeneratorDataset(Samples(), ["x", "y"], shuffle=False).shuffle(5).batch(3),
    "a Python stream": lambda _: ds.GeneratorDataset(stream, ["x", "y"]).batch(3),
    "a Python sampler": lambda _: ds.GeneratorDataset(Samples(), ["x", "y"], sampler=OwnSampler()).batch(3),
    "text files": text_files,
    "MindRecord": mindrecord,
}


@pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)
def test_each_kind_of_pipeline_resumes_within_and_between_epochs(root, tmp_path, pipeline):
    whole = assert_resumes_exactly(root, [3, 5, 8], lambda: pipeline(tmp_path))
    assert_each_epoch_has_each_sample_once(whole)
    assert whole[0][2] != next(samples for epoch, _, samples in whole if epoch == 2)


@settings(max_examples=3)
@given(st.integers(1, 7), st.sets(st.integers(1, 6), max_size=2), st.booleans())
def test_any_batch_size_and_any_crashes(tmp_path_factory, batch_size, crashes, async_save):
    root, saving = tmp_path_factory.mktemp("run"), {"async_save": async_save}
    assert_resumes_exactly(root, sorted(crashes), lambda: shuffled(batch_size + 2), saving=saving)


@pytest.mark.parametrize("name", ["a short last batch", "a Python stream"])
def test_a_run_with_no_seed_is_given_one(root, name):
    taken = []
    for start, crash_at in enumerate((2, 6, None)):
        ds.config.set_seed(NO_SEED)
        np.random.seed(start)
        taken += train(root, lambda: PIPELINES[name](None), crash_at=crash_at)[0]
        assert ds.config.get_seed() == NO_SEED
    assert_each_epoch_has_each_sample_once(taken)


def test_without_fast_recovery_random_transforms_are_repeated_too(root):
    ds.config.set_fast_recovery(False)
    noise = lambda y: y + np.random.rand(*y.shape).astype("f4")  # noqa: E731
    assert_resumes_exactly(root, [7], lambda: shuffled().map(noise, ["y"], num_parallel_workers=1))


def stock_model(**options):
    net = Net()
    return Model(net, nn.MSELoss(), nn.Momentum(net.trainable_params(), 0.001, 0.9), **options)


def test_a_rate_that_another_callback_moves_and_our_loss_lines(root, tmp_path):
    others = [LearningRateScheduler(lambda rate, step: rate * 0.5 if step % 3 == 0 else rate), LossMonitor()]
    assert_resumes_exactly(root, [4, 7], shuffled, stock_model, others=others)
    train(root, shuffled, stock_model, epochs=4, others=[LossCallback(jsonl_path=tmp_path / "log.jsonl")])
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [13, 14, 15, 16]
    assert open_checkpoint(root).consumed_samples == 48


def test_graph_mode(root):
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        assert_resumes_exactly(root, [7], shuffled, stock_model, saving={"async_save": True})
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)


def test_asking_for_sink_mode_on_the_cpu_where_mindspore_turns_it_off(root):
    assert_resumes_exactly(root, [7], dataset_sink_mode=True, sink_size=2)


@pytest.mark.parametrize("mode", [ms.PYNATIVE_MODE, ms.GRAPH_MODE], ids=["a step a call", "a sink a call"])
@pytest.mark.parametrize(("sink_size", "epochs", "crashes"), [(3, 4, [4, 10]), (-1, 3, [5])])
def test_sink_mode(root, mode, sink_size, epochs, crashes):
    with as_accelerator() as context:
        context["mode"] = mode
        options = {"epochs": epochs, "dataset_sink_mode": True, "sink_size": sink_size}
        whole = assert_resumes_exactly(root, crashes, **options)
    assert samples_in(whole) == samples_in(train(None)[0])


def test_sink_mode_saves_at_the_end_of_the_sink_that_passes_the_interval(root):
    with as_accelerator() as context:
        context["mode"] = ms.GRAPH_MODE
        train(root, epochs=5, dataset_sink_mode=True, sink_size=3, saving={"save_interleaved_steps": 5, "save_max": 9})
    assert steps_in(root) == [6, 12, 15]


def test_sink_mode_refuses_a_place_within_a_sink_with_advice_that_works(root):
    taken = train(root, crash_at=3)[0]
    with as_accelerator():
        with pytest.raises(MismatchError, match="a sink_size that divides 2"):
            train(root, dataset_sink_mode=True)
        steps, weights = train(root, epochs=6, dataset_sink_mode=True, sink_size=2)
    whole = train(None)
    assert ([step[1:] for step in taken + steps], weights) == ([step[1:] for step in whole[0]], whole[1])


def test_the_dynamic_loss_scale_manager(root):
    managers = []

    def build():
        managers.append(ms.amp.DynamicLossScaleManager(2.0**126, scale_factor=2, scale_window=2))
        return stock_model(loss_scale_manager=managers[-1])

    with as_accelerator():
        assert_resumes_exactly(root, [3, 10], shuffled, build)
    assert vars(managers[-1]) == vars(managers[0])
    assert managers[0].last_overflow_iter > 0
    reader = open_checkpoint(root)
    assert [name for name, info in reader.tensors.items() if info.role == "model"] == ["weight"]
    assert reader.extra["trainer_state"]["loss_scale"] == reader.read("scale_sense")


def test_the_fixed_loss_scale_manager(root):
    manager = ms.amp.FixedLossScaleManager(4.0, drop_overflow_update=False)
    assert_resumes_exactly(root, [6], shuffled, lambda: stock_model(loss_scale_manager=manager))


@pytest.mark.parametrize("scaler", [lambda: ms.amp.DynamicLossScaler(64, 2, 3), lambda: ms.amp.StaticLossScaler(4)])
def test_a_scaler_that_is_an_attribute_of_the_training_cell(root, scaler):
    assert_resumes_exactly(root, [3, 9], shuffled, lambda: Model(Step(scaler())))


def test_a_manager_goes_in_extra_in_any_loop(root):
    first, second = (ms.amp.DynamicLossScaleManager(64, 2, 3) for _ in range(2))
    for overflow in (False, True, False):
        first.update_loss_scale(overflow)
    with Checkpointer(root) as ckpt:
        ckpt.save(1, Net(), extra={"scaler": first})
        ckpt.resume(Net(), extra={"scaler": second})
    assert vars(second) == vars(first)


def test_a_scheduler_that_is_an_attribute_of_the_training_cell(root):
    class Scheduled(nn.Cell):
        def __init__(self):
            super().__init__()
            self.net = Net()
            self.optimizer = optim.SGD(self.net.trainable_params(), lr=0.001)
            self.scheduler = optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)

        def construct(self, x, y):
            self.optimizer((ms.ops.matmul(x.T, self.net(x) - y),))
            self.scheduler.step()
            return x.sum()

    assert_resumes_exactly(root, [6], shuffled, lambda: Model(Scheduled()))


def test_a_run_that_mindspores_own_callback_saved_carries_on(root, tmp_path):
    def build():
        return stock_model(loss_scale_manager=ms.amp.DynamicLossScaleManager(64.0, 2, 2))

    config = ms.train.CheckpointConfig(save_checkpoint_steps=6, append_info=["epoch_num", "step_num"])
    with as_accelerator():
        whole, weights = train(None, shuffled, build)
        theirs = ms.train.ModelCheckpoint("run", str(tmp_path / "old"), config)
        train(None, shuffled, build, crash_at=8, others=[theirs])
        (path,) = (tmp_path / "old").glob("*.ckpt")
        ds.config.set_seed(NO_SEED)
        with pytest.raises(MismatchError, match="Set the one that its run had"):
            train(root, shuffled, build, saving={"load_path": path})
        ds.config.set_seed(7)
        assert train(root, shuffled, build, saving={"load_path": path}) == (whole[6:], weights)


def test_a_finished_run_takes_no_step_and_more_epochs_carry_it_on(root, caplog):
    taken, weights = train(root, epochs=2)
    assert train(root, epochs=2) == ([], weights)
    assert "raise `epoch`" in caplog.text
    steps, weights = train(root, epochs=3, initial_epoch=2)
    assert (taken + steps, weights) == train(None)


def test_initial_epoch_counts_but_cannot_pass_the_checkpoint(root):
    assert_resumes_exactly(root, [3], epochs=5, initial_epoch=3)
    with pytest.raises(InvalidArgumentError, match="leave initial_epoch out"):
        train(root, epochs=7, initial_epoch=6)
    assert {step[0] for step in train(root, epochs=7)[0]} == {6, 7}


def test_one_model_and_callback_trained_an_epoch_at_a_time(root):
    model, data, callbacks = own_cell(), shuffled(), for_model_train(CheckpointCallback(root, auto_resume=True))
    for epoch in range(3):
        model.train(epoch + 1, data, callbacks=callbacks)
    assert model.train_network.net.weight.asnumpy().tolist() == train(None)[1]["weight"]
    with pytest.raises(InvalidArgumentError, match="`epoch` counts the whole run"):
        model.train(1, data, callbacks=callbacks)


@pytest.mark.parametrize("sink", [False, True])
def test_sigterm_saves_and_leaves_model_train(root, sink):
    def send(context):
        if context.original_args().cur_step_num == 6:
            os.kill(os.getpid(), signal.SIGTERM)

    options = {"saving": {"save_interleaved_steps": None}, "dataset_sink_mode": sink}
    with as_accelerator():
        taken = train(root, others=[LambdaCallback(on_train_step_end=send)], **options)[0]
        assert steps_in(root) == [8 if sink else 6]
        steps, weights = train(root, **options)
    assert (taken + steps, weights) == train(None)


def test_another_callback_may_stop_the_run_within_an_epoch(root):
    def stop(context):
        if context.original_args().cur_step_num == 6:
            context.request_stop()

    taken = train(root, others=[LambdaCallback(on_train_step_end=stop)], saving={"save_interleaved_steps": None})[0]
    steps, weights = train(root)
    assert (taken + steps, weights) == train(None)


def test_fit_keeps_the_best_step_by_its_evaluation(root):
    class Spoiler(Callback):
        def on_train_epoch_begin(self, run_context):
            if run_context.original_args().cur_epoch_num == 2:
                model.train_network.optimizer.parameters[0].set_data(ms.ops.ones((2, 1)) * 50)

    model = stock_model(metrics={"mae"})
    saver = CheckpointCallback(root, save_max=1, save_interleaved_steps=4, keep_best=1, best_metric="mae")
    model.fit(3, shuffled(), shuffled(), callbacks=for_model_train([saver, Spoiler()]))
    assert steps_in(root) == [4, 12]


def test_another_batch_size_carries_on_at_the_same_sample(root):
    taken = train(root, crash_at=7)[0]
    with pytest.raises(MismatchError, match=r"6 samples into an epoch.*Finish it with batches of 3"):
        train(root, lambda: shuffled(4))
    taken += train(root, lambda: shuffled(2))[0]
    assert samples_in(taken) == samples_in(train(None)[0])


def test_two_shards_carry_on_as_one(root):
    def first_run(group):
        return train(root, lambda: shuffled(2, num_shards=2, shard_id=group.rank), crash_at=5, saving={"group": group})

    first, second = (steps for steps, _ in run_ranks(2, first_run))
    # With nothing to average the gradients, the ranks' weights differ.
    own = {"load_path": root, "load_exclude": ["weight"]}
    rest = train(root.with_name("next"), lambda: shuffled(4, num_shards=1, shard_id=0), saving=own)[0]
    assert_each_epoch_has_each_sample_once(first + second + rest)


@pytest.mark.parametrize("sink", [False, True])
def test_another_order_within_an_epoch_is_refused_with_advice_that_works(root, sink):
    options = {"dataset_sink_mode": sink, "sink_size": 2, "epochs": 6 if sink else 3}
    with as_accelerator():
        train(root, crash_at=7, **options)
        ds.config.set_seed(8)
        with pytest.raises(MismatchError, match="check_data=False"):
            train(root, **options)
        assert [step[1] for step in train(root, ours={"check_data": False}, **options)[0]] == list(range(7, 13))


def test_skipped_samples_are_skipped_once(root):
    whole = [step[2] for step in train(None)[0]]
    taken = train(root, crash_at=3)[0]
    with pytest.raises(InvalidArgumentError, match="multiple of 3"):
        train(root, saving={"skipped_samples": 4})
    for crash_at in (5, None):
        taken += train(root, crash_at=crash_at, saving={"skipped_samples": 9})[0]
    assert [step[2] for step in taken] == whole[:2] + whole[5:]


def test_no_save_optim_leaves_out_the_optimizer_that_the_network_holds(root):
    train(root, epochs=1, saving={"no_save_optim": True, "auto_resume": False})
    assert open_checkpoint(root).names() == ["weight"]


def test_bad_arguments_are_refused_with_advice_that_works(root):
    with pytest.raises(InvalidArgumentError, match="one CheckpointCallback, but got 0"):
        for_model_train(LossMonitor())
    with pytest.raises(InvalidArgumentError, match="not a callback"):
        for_model_train("ckpt")
    with pytest.raises(InvalidArgumentError, match=r"LossMonitor .* pass it to for_model_train"):
        own_cell().train(1, shuffled(), callbacks=[*for_model_train(CheckpointCallback(root)), LossMonitor()])
    step = Step()
    vars(step)["optimizer"] = optimizer = step._cells.pop("optimizer")
    with pytest.raises(InvalidArgumentError, match="pass `optimizer`"):
        train(root, build=lambda: Model(step))
    train(root, build=lambda: Model(step), ours={"optimizer": optimizer})
    assert open_checkpoint(root).read("global_step") == 12


def test_importing_the_callbacks_imports_no_framework():
    code = "import sys, mindformers_ckpt.callbacks; assert not {'mindspore', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def with_its_optimizer():
    """`ReduceLROnPlateau` changes the rate of the Model's own optimizer."""
    model = own_cell()
    model._optimizer = model.train_network.optimizer
    return model


@pytest.mark.parametrize(
    "monitor",
    [
        lambda: EarlyStopping("loss", min_delta=100, patience=4),
        lambda: EarlyStopping("loss", min_delta=100, patience=4, restore_best_weights=True),
        lambda: ReduceLROnPlateau("loss", factor=0.5, min_delta=100, patience=2, cooldown=2),
    ],
)
def test_the_patience_of_mindspores_callbacks_carries_on(root, monitor):
    whole, weights = train(None, shuffled, with_its_optimizer, epochs=7, others=[monitor()])
    taken = []
    for crash_at in (10, 18, None, None):  # the last start finds that the run has ended
        ds.config.set_seed(7)
        steps, values = train(root, shuffled, with_its_optimizer, epochs=7, crash_at=crash_at, others=[monitor()])
        taken += steps
    assert (taken, values) == (whole, weights)


def test_a_run_that_stopped_early_goes_on_with_more_patience(root):
    for patience, epochs in ((1, {1, 2}), (3, {3, 4})):
        steps, _ = train(root, epochs=7, others=[EarlyStopping("loss", min_delta=100, patience=patience)])
        assert {epoch for epoch, *_ in steps} == epochs
