"""A mixture-of-experts pipeline with all three callbacks, built from YAML. Run under msrun, or alone."""

import json
import os
import signal
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))

from pipeline import Pipeline
from transformer import HEADS, WIDTH, Block, batch

from mindformers_ckpt.callbacks import CallbackHandler, TrainerState, build_callbacks

EXPERTS = 3


class MoeBlock(Block):
    def __init__(self):
        super().__init__()
        del self.up, self.down
        self.router = nn.Dense(WIDTH, EXPERTS, has_bias=False)
        self.experts = nn.Dense(WIDTH, EXPERTS * WIDTH)
        self.expert_bias = ms.Parameter(ops.zeros(EXPERTS, ms.float32), requires_grad=False)
        self.counts, self.max_logits = np.zeros(EXPERTS), np.zeros(HEADS)

    def attend(self, logits, value):
        self.max_logits = np.maximum(self.max_logits, logits.asnumpy().max(axis=(0, 2, 3)))
        return super().attend(logits, value)

    def mlp(self, x):
        scores = ops.sigmoid(self.router(x))
        chosen = np.eye(EXPERTS, dtype="f4")[(scores.asnumpy() + self.expert_bias.asnumpy()).argmax(-1)]
        self.counts += chosen.sum(axis=(0, 1))
        outputs = ops.relu(self.experts(x)).reshape(*scores.shape, WIDTH)
        return (outputs * (scores * ms.Tensor(chosen)).unsqueeze(-1)).sum(-2)


def give_hooks(stage):
    def update_bias(group, size):
        for layer in stage.layers.values():
            change = 0.02 * np.sign(layer.counts.mean() - layer.counts)
            layer.expert_bias.set_data(layer.expert_bias + ms.Tensor(change, ms.float32))
            layer.counts[:] = 0

    def reset_logits():
        for layer in stage.layers.values():
            layer.max_logits = np.zeros(HEADS)

    stage._update_expert_bias, stage.reset_max_attention_logit = update_bias, reset_logits
    stage.get_max_attention_logit = lambda: {f"layers.{n}": layer.max_logits for n, layer in stage.layers.items()}


def main(config, virtual_stages, signalled_step):
    pipeline = Pipeline(int(virtual_stages), MoeBlock)
    for stage in pipeline.stages:
        give_hooks(stage)
    optimizer = nn.AdamWeightDecay(pipeline.weights(), 0.01)
    handler = CallbackHandler(build_callbacks(config), model=pipeline.stages, optimizer=optimizer)
    state = TrainerState(max_steps=8, global_batch_size=4)
    handler.on_train_begin(None, state)
    while state.global_step < state.max_steps:
        handler.on_step_begin(None, state)
        if (state.global_step + 1, pipeline.rank) == (int(signalled_step), 1):
            os.kill(os.getpid(), signal.SIGTERM)
        loss, gradients = pipeline.forward_and_backward(*batch(state.consumed_samples, state.global_batch_size))
        optimizer(gradients)
        state.advance()
        handler.on_step_end(None, state, loss=loss)
    handler.on_train_end(None, state)
    biases = {n: layer.expert_bias.asnumpy().tolist() for s in pipeline.stages for n, layer in s.layers.items()}
    Path(f"biases{pipeline.rank}.json").write_text(json.dumps(biases))


if __name__ == "__main__":
    main(*sys.argv[1:])
