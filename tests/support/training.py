"""A small model that really trains."""

import mindspore as ms
import numpy as np
from mindspore import nn

from mindformers_ckpt import renumber_layers


class Stage(nn.Cell):
    def __init__(self, count, seed=0):
        super().__init__()
        self.layers = nn.CellList([nn.Dense(4, 4) for _ in range(count)])
        for number, param in enumerate(self.trainable_params()):
            if not param.has_init:
                param.set_data(ms.Tensor(np.random.default_rng([seed, number]).normal(size=param.shape), ms.float32))

    def construct(self, x):
        for layer in self.layers:
            x = ms.ops.tanh(layer(x))
        return x


def build(layers_per_stage, seed=0, optimizer=nn.AdamWeightDecay, learning_rate=0.01):
    stages, first = [], 0
    for count in layers_per_stage:
        stages.append(renumber_layers(Stage(count, seed + first), first))
        first += count
    return stages, optimizer(
        [param for stage in stages for param in stage.trainable_params()], learning_rate=learning_rate
    )


def train_step(stages, optimizer):
    def loss_of(x):
        for stage in stages:
            x = stage(x)
        return (x * x).mean()

    loss, grads = ms.value_and_grad(loss_of, None, optimizer.parameters)(ms.Tensor(np.eye(4, dtype=np.float32)))
    optimizer(grads)
    return float(loss)


def values(stages, optimizer=None):
    cells = [*stages, optimizer] if optimizer else stages
    return {param.name: param.asnumpy().tobytes() for cell in cells for param in cell.get_parameters()}
