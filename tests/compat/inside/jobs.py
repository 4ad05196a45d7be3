"""A toy job for MindFormers' real Trainer."""

from importlib import import_module
from types import SimpleNamespace

import mindformers
import mindspore as ms
import numpy as np
from mindformers.pynative.callback import TrainerCallback
from mindformers.pynative.trainer.trainer import Trainer

IS_OLDEST, IS_NEWEST = mindformers.__version__ == "1.9.0", mindformers.__version__ == "2.1.0"
SAMPLES = 24


def addcmul(base, first, second, value):
    return base + first * second * value


ms.mint.addcmul = ms.Tensor.addcmul = addcmul  # MindFormers' AdamW uses it, and it has no CPU kernel


class Built(ms.nn.Cell):
    def to_empty(self):
        pass

    def init_states(self):
        pass


class Half(Built):
    def __init__(self, name, seed, dtype=ms.float32):
        super().__init__(auto_prefix=False)
        values = np.random.default_rng(seed).normal(size=(4, 4))
        self.weight = ms.Parameter(ms.Tensor(values, dtype), name=f"{name}.weight")
        self.bias_updates = self.logit_resets = 0

    def construct(self, x):
        return ms.ops.tanh(x @ self.weight.astype(ms.float32))

    def get_gpt_transformer_config(self):
        return SimpleNamespace(moe_router_enable_expert_bias=True)

    def _update_expert_bias(self, group, size):
        self.bias_updates += 1

    def get_max_attention_logit(self):
        return {self.weight.name: ms.Tensor([1.0])}

    def reset_max_attention_logit(self):
        self.logit_resets += 1


class Whole(Built):
    def __init__(self, halves):
        super().__init__(auto_prefix=False)
        self.first, self.second = halves

    def construct(self, x, sample):
        return (((self.second(self.first(x)) - 0.5) ** 2).mean(),)


class Decay(ms.nn.learning_rate_schedule.LearningRateSchedule):
    def construct(self, step):
        return 0.1 / (1 + ms.ops.cast(step, ms.float32))


class CpuTrainer(Trainer):
    """From 2.0 on, the backward pass is hyper-parallel's. All the rest is the stock Trainer."""

    gradients = None

    def _forward_backward(self, model, inputs):
        self.samples += inputs["sample"].asnumpy().tolist()
        loss, gradients = ms.value_and_grad(lambda: self.whole(**inputs)[0], None, self.optimizer.parameters)()
        self.gradients = (
            [a + b for a, b in zip(gradients, self.gradients, strict=True)] if self.gradients else gradients
        )
        return loss

    def _optimizer_update(self):
        self.optimizer(tuple(self.gradients))
        self.gradients = None
        return ms.Tensor(1.0)


class Recorder(TrainerCallback):
    def __init__(self):
        self.losses, self.start = {}, None

    def on_train_begin(self, args, state, optimizer, **kwargs):
        self.start = {
            "step": state.global_step,
            "consumed_samples": getattr(state, "consumed_samples", None),
            "counter": int(optimizer.global_step),
        }

    def on_step_end(self, args, state, loss, **kwargs):
        self.losses[state.global_step] = float(loss)


def build(
    steps, checkpoint, *, batch=4, seed=0, callbacks=(), rate=None, shuffle=False, training=(), split=True, **sections
):
    halves = [Half("first", seed), Half("second", seed + 100)]
    whole, schedule, recorder = Whole(halves), Decay(), Recorder()
    local_batch = batch if IS_OLDEST else 2
    ms.set_seed(42)
    columns = {"x": np.random.default_rng(7).normal(size=(SAMPLES, 4)).astype("f4"), "sample": np.arange(SAMPLES)}
    dataset = ms.dataset.NumpySlicesDataset(columns, shuffle=shuffle).batch(local_batch if IS_NEWEST else batch)
    adamw = ms.nn.AdamWeightDecay if IS_OLDEST else import_module("mindformers.pynative.optimizer.adamw").AdamW
    config = {
        "train_dataset": {"dataloader": {"type": "unused"}},
        "model": {"model_type": "unused", "architectures": "unused"},
        "optimizer": {"type": "AdamW"},
        "lr_scheduler": {"type": "unused"},
        "training": {"steps": steps, "global_batch_size": batch, "local_batch_size": local_batch, **dict(training)},
        "checkpoint": {key: str(value) if key.endswith("path") else value for key, value in checkpoint.items()},
        **{name.removeprefix("yaml_"): section for name, section in sections.items()},
    }
    trainer = (Trainer if IS_OLDEST else CpuTrainer)(
        config=config,
        model=halves if split and not IS_OLDEST else whole,
        train_dataset=dataset,
        optimizer=adamw(whole.trainable_params(), rate or schedule),
        lr_scheduler=schedule,
        callbacks=[*callbacks, recorder],
    )
    trainer.whole, trainer.samples, trainer.recorder = whole, [], recorder
    return trainer


def without_stock_loss_callback(trainer):
    """It needs a real model's config, to count operations."""
    trainer.callback_handler.remove_callback(import_module("mindformers.pynative.callback").LossCallback)
    return trainer


def train(trainer, **arguments):
    trainer.train(**arguments)
    return {"losses": trainer.recorder.losses, "samples": trainer.samples, **trainer.recorder.start}


def error_of(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
