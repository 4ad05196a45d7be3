"""A pipeline whose weights and optimizer state live on the card. The stand-in cannot compute, so a step copies."""

import zlib

import mindspore as ms
import numpy as np

from mindformers_ckpt import mark_sharded
from tests.runtimes.ascend.tensors import noise, on_card, overwrite
from tests.support.tensors import cell_of, raw_bytes

LAYERS, SHAPE = 4, (1024, 1024)


def whole(name, seed):
    dtype = "float32" if name.startswith("adam_m.") else "bfloat16"
    return noise(SHAPE, dtype, [seed, zlib.crc32(name.encode())])


class Optimizer(ms.nn.Cell):
    """Has a moment for each weight and a step counter. A step overwrites them all with what `values_of` gives."""

    def __init__(self, weights, values_of=None):
        super().__init__(auto_prefix=False)
        moments = [on_card(np.zeros(weight.shape, np.float32), f"adam_m.{weight.name}") for weight in weights]
        self.moments = ms.ParameterTuple(moments)
        self.global_step = on_card(np.zeros(1, np.int32), "global_step", trainable=False)
        self.changed = lambda: [*weights, *moments]
        self.values_of = values_of or (lambda param, seed: noise(param.shape, seed=seed))

    def construct(self, seed):
        for param in self.changed():
            overwrite(param, self.values_of(param, seed))
        overwrite(self.global_step, np.array([seed], np.int32))


class Rank:
    """One rank of `pp` x `dp` x `tp`, with its layers in `chunks` stages, and each weight cut along `dim`."""

    def __init__(self, rank=0, pp=1, dp=1, tp=1, dim=0, chunks=2):
        stage, column = rank // (dp * tp), rank % tp
        stage_ranks = range(stage * dp * tp, (stage + 1) * dp * tp)
        self._part = lambda name, seed: np.split(whole(name, seed), tp, dim)[column].copy()
        names = [f"layers.{layer}.weight" for layer in range(LAYERS) if layer % pp == stage]
        weights = [on_card(self._part(name, 0), name) for name in names]
        for weight in weights:
            mark_sharded(weight, SHAPE, (dp, tp), (-1, 0) if dim else (0, -1), stage_ranks)
        self.stages = [cell_of(weights[chunk::chunks]) for chunk in range(chunks)]
        self.optimizer = Optimizer(weights, lambda param, seed: self._part(param.name, seed))
        self.optimizer(0)

    def check_is_at(self, step):
        for param in self.optimizer.changed():
            assert param.device.startswith("Ascend")
            assert raw_bytes(param) == self._part(param.name, step).tobytes(), param.name
        assert self.optimizer.global_step.asnumpy() == step
