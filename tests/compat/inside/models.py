"""MindFormers' own Qwen3 and DeepSeek-V3, built by its own Trainer with its own optimizers.

Their forward passes need Ascend kernels. So each step's gradients are worked out from the batch and the current
weights instead, which makes a wrong weight, moment, counter or data position show in every later step.
"""

import contextlib
import hashlib
from importlib import import_module

import mindspore as ms
import numpy as np
from mindformers.parallel_core.utils.model_mixin import TrainModelMixin

from tests.compat import configs
from tests.compat.inside.jobs import IS_NEWEST, IS_OLDEST, Trainer

DTYPE = {"params_dtype": "float16"} if IS_OLDEST else {}  # the oldest AdamW cannot assign to bf16 on the CPU
SHARED, QWEN3, DEEPSEEK = (model | DTYPE for model in (configs.SHARED, configs.QWEN3, configs.DEEPSEEK))


def zeros(shape, dtype=ms.float32, **_):
    return ms.Tensor(np.zeros(shape, "f4"), dtype)


# These have no working CPU kernels, or act on the meta device or on the card.
ms.DeviceCtx = lambda *_: contextlib.nullcontext()
ms.mint.empty = zeros
ms.mint.ones_like = lambda like, **_: zeros(like.shape, like.dtype) + 1
ms.Parameter.add_ = lambda self, other, alpha=1: self.set_data(self + other * alpha)
ms.Tensor.zero_ = lambda self: self.set_data(zeros(self.shape, self.dtype))
ms.mint.stack = lambda tensors, dim=0: ms.ops.stack(list(tensors), dim)
ms.mint.zeros_like = lambda like, **_: zeros(like.shape, like.dtype)
ms.Tensor.clone = lambda self: ms.Tensor(self.asnumpy().copy())
TrainModelMixin.to_empty = lambda self: None
if not IS_OLDEST:
    muon = import_module("mindformers.pynative.optimizer.muon")
    muon._enable_muon_cube_math_type = lambda: None
    muon.newton_schulz = lambda momentum, *_, **__: ms.ops.tanh(momentum.astype(ms.float32))  # it has no state


def randomise(model):
    """The Trainer has seeded NumPy by now."""
    for weight in model.trainable_params():
        weight.set_data(ms.Tensor(np.random.normal(size=weight.shape).astype("f4"), weight.dtype))


TrainModelMixin.init_states = randomise


def values_of(weight):
    return weight.asnumpy().astype("f4")


class ModelTrainer(Trainer):
    def training_step(self, *arguments, **_):
        batch = self._next_batch() if IS_NEWEST else arguments[1 if IS_OLDEST else 0]
        sample = int(batch["sample"].asnumpy()[0])
        gradients = [np.sin(values_of(weight) * 3 + sample) for weight in self.optimizer.parameters]
        with ms._no_grad():
            self.optimizer(tuple(map(ms.Tensor, gradients)))
        for name, weight in parameters(self).items():
            if name.endswith("tokens_per_expert"):  # as the router would, so that the expert bias moves
                weight.set_data(ms.Tensor(np.roll(np.arange(weight.size), sample // 2), weight.dtype))
        return ms.Tensor(1.0), ms.Tensor(1.0)


def build(model, steps, checkpoint, *, optimizer=(), seed=1, **sections):
    config = {
        "model": model,
        "train_dataset": {"dataloader": {"type": "unused"}},
        "optimizer": {"type": "AdamW", "weight_decay": 0.1, **dict(optimizer)},
        "lr_scheduler": {"type": "ConstantWarmUpLR", "learning_rate": 0.05, "warmup_steps": 3},
        "training": {"steps": steps, "global_batch_size": 2, "local_batch_size": 2, "seed": seed},
        "checkpoint": {key: str(value) if key.endswith("path") else value for key, value in checkpoint.items()},
        **sections,
    }
    dataset = ms.dataset.NumpySlicesDataset({"sample": np.arange(40)}, shuffle=False).batch(2)
    return ModelTrainer(config=config, train_dataset=dataset)


def parameters(trainer):
    cells = [trainer.model] if IS_OLDEST else trainer.model
    return {weight.name: weight for cell in (*cells, trainer.optimizer) for weight in cell.get_parameters()}


def final_state(trainer):
    """Trains, and returns a digest of every tensor of the model and the optimizer."""
    trainer.train()
    tensors = parameters(trainer).items()
    return {name: hashlib.sha1(weight.asnumpy().tobytes()).hexdigest()[:12] for name, weight in tensors}
