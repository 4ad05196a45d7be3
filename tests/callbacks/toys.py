"""A two-stage model in a plain loop."""

import mindspore as ms
import numpy as np

from mindformers_ckpt.callbacks import CallbackHandler, TrainerState
from tests.support.tensors import cell_of, parameter


class Job:
    def __init__(self, callbacks, steps, *, batch=4, seed=0, rate=0.1, first_layer=0):
        values = np.random.default_rng(seed).normal(size=(2, 3)).astype("f4")
        self.weights = [parameter(row, f"layers.{first_layer + n}.weight") for n, row in enumerate(values)]
        self.stages = [cell_of([weight]) for weight in self.weights]
        self.optimizer = ms.nn.Adam(self.weights, rate)
        self.state = TrainerState(max_steps=steps, global_batch_size=batch)
        self.handler = CallbackHandler(callbacks, model=self.stages, optimizer=self.optimizer)
        self.losses = {}

    def run(self, before_step=lambda step: None, loss_of=None):
        handler, state = self.handler, self.state
        handler.on_train_begin(None, state)
        while state.global_step < state.max_steps:
            handler.on_step_begin(None, state)
            before_step(state.global_step + 1)
            errors = [weight.asnumpy() - state.consumed_samples % 7 for weight in self.weights]
            self.optimizer(tuple(ms.Tensor(error) for error in errors))
            state.advance()
            loss = self.losses[state.global_step] = float(np.square(errors).sum())
            handler.on_step_end(None, state, loss=loss_of(state.global_step) if loss_of else loss)
        handler.on_train_end(None, state)
        return self


def steps_in(root):
    return sorted(int(folder.name[-8:]) for folder in root.glob("iteration_*"))
