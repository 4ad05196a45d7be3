"""Small real jobs for `Model.train`, and stand-ins for the two things that MindSpore will not run on a CPU."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import mindspore as ms
import numpy as np
from mindspore import dataset as ds
from mindspore import nn
from mindspore.train import Callback, Model, dataset_helper
from mindspore.train import model as model_module

from mindformers_ckpt.callbacks import CheckpointCallback, for_model_train

SIZE = 12


class Samples:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return sample(index)


def sample(index):
    return np.array([index, index % 3], "f4"), np.array([index % 2], "f4")


def shuffled(batch_size=3, **options):
    return ds.GeneratorDataset(Samples(), ["x", "y"], shuffle=True, **options).batch(batch_size)


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = ms.Parameter(np.array([[0.1], [-0.2]], "f4"))

    def construct(self, x):
        return ms.ops.matmul(x, self.weight)


class Step(nn.Cell):
    """A training cell of the user's own. It compiles nothing, which makes it quick."""

    def __init__(self, scaler=None):
        super().__init__(auto_prefix=False)
        self.net, self.scaler = Net(), scaler
        self.optimizer = Momentum(self.net.trainable_params())

    def construct(self, x, y):
        error = self.net(x) - y
        gradient = ms.ops.matmul(x.T, error)
        if self.scaler:
            gradient = gradient / self.scaler.scale_value  # so that the weights show a wrong scale
            self.scaler.adjust(x[0, 0] != 5)
        self.optimizer((gradient,))
        return (error * error).mean()


class Momentum(nn.Optimizer):
    def __init__(self, weights):
        super().__init__(0.001, weights)
        self.moments = self.parameters.clone("moments", "zeros")

    def construct(self, gradients):
        for weight, moment, gradient in zip(self.parameters, self.moments, gradients, strict=True):
            ms.ops.assign(moment, moment * 0.5 + gradient)
            ms.ops.assign(weight, weight - self.learning_rate * moment)
        ms.ops.assign(self.global_step, self.global_step + 1)


class CrashError(Exception):
    pass


class Watcher(Callback):
    """Records each step's epoch, number and samples, and crashes the run as a given step begins."""

    def __init__(self, crash_at=None):
        self.steps, self.epochs, self.crash_at = [], [], crash_at

    def on_train_epoch_begin(self, run_context):
        self.epochs.append(run_context.original_args().cur_epoch_num)

    def on_train_step_begin(self, run_context):
        if self.crash_at and run_context.original_args().cur_step_num >= self.crash_at:
            raise CrashError

    def on_train_step_end(self, run_context):
        facts = run_context.original_args()
        batches = [facts.train_dataset_element] if facts.train_dataset_element else facts.train_network.batches
        samples = [int(row[0]) for batch in batches for row in batch[0].asnumpy()]
        self.steps.append((facts.cur_epoch_num, facts.cur_step_num, samples))


def own_cell():
    return Model(Step())


def train(root, data=shuffled, build=own_cell, *, epochs=3, crash_at=None, others=(), saving=(), ours=(), **arguments):
    """One start of a job, with no callback of ours if `root` is None. Returns its steps and its Parameters."""
    model, watcher = build(), Watcher(crash_at)
    callbacks = [watcher, *others]
    if root:
        saver = CheckpointCallback(root, **{"save_interleaved_steps": 1, "auto_resume": True, **dict(saving)})
        callbacks = for_model_train(saver, *callbacks, **dict(ours))
    try:
        model.train(epochs, data(), callbacks=callbacks, **arguments)
    except CrashError:
        assert crash_at
    assert watcher.epochs[: len({step[0] for step in watcher.steps})] == sorted({step[0] for step in watcher.steps})
    return watcher.steps, {p.name: p.asnumpy().tolist() for p in model.train_network.get_parameters()}


@contextmanager
def as_accelerator():
    """Gets `Model` past its checks of the device, so that its own sink loop and loss scaling run.

    A card takes its batches from a queue, which MindSpore fills from the dataset's `get_init_step()` on. Here an
    iterator of MindSpore's, which starts in the same way, stands in for that queue. Overflow is found by an operator
    that the CPU has.
    """

    class Queue:
        queue_name = "queue"
        stop_send = continue_send = release = get_data_info = get_mbuf_queue_size = get_send_info = lambda _: None

        def __init__(self, dataset, *_, **__):
            self.dataset = dataset

        def send(self, passes):
            iterator = self.dataset.create_tuple_iterator(num_epochs=passes)
            self.batches = (batch for _ in range(passes) for batch in iterator)

    class Fed(nn.Cell):
        def __init__(self, network, helper):
            super().__init__(auto_prefix=False)
            self.network, self.queue = network, helper.iter.dataset.__transfer_dataset__
            self.count = helper.sink_size() if settings["mode"] == ms.GRAPH_MODE else 1

        def construct(self):
            vars(self)["batches"] = [next(self.queue.batches) for _ in range(self.count)]
            return [self.network(*batch) for batch in self.batches][-1]

    settings = {"device_target": "Ascend", "mode": ms.PYNATIVE_MODE}
    context = SimpleNamespace(**vars(ms.context))
    context.get_context = lambda key: settings[key] if key in settings else ms.context.get_context(key)

    def overflowed(_cell, _status, gradients):
        return ~ms.ops.stack([ms.ops.isfinite(gradient).all() for gradient in gradients]).all()

    with (
        patch.object(model_module, "context", context),
        patch.object(dataset_helper, "context", context),
        patch.object(ms.train.amp, "context", context),
        patch.object(dataset_helper, "_exec_datagraph", Queue),
        patch.object(model_module, "connect_network_with_dataset", Fed),
        patch.object(nn.TrainOneStepWithLossScaleCell, "get_overflow_status", overflowed),
    ):
        yield settings
