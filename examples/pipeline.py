"""The simplest pipeline schedule. Activations travel by broadcast, since MindSpore has no `send` on CPU."""

import os

import mindspore as ms
from mindspore import communication, ops
from mindspore.mint import distributed
from transformer import WIDTH, Block, Stage


class Pipeline:
    """Stage `i` lives on rank `i % world_size`, so with several virtual stages a rank they interleave."""

    def __init__(self, virtual_stages, block=Block):
        self.rank, self.world_size = 0, 1
        if "MS_WORKER_NUM" in os.environ:  # set by msrun
            communication.init("mccl")
            self.rank, self.world_size = communication.get_rank(), communication.get_group_size()
        self.count = self.world_size * virtual_stages
        self.stages = [Stage(index, self.count, block) for index in range(self.rank, self.count, self.world_size)]

    def weights(self):
        return [weight for stage in self.stages for weight in stage.trainable_params()]

    def forward_and_backward(self, tokens, labels):
        """The loss (None unless this rank has the last stage), and the gradients of `weights()`."""
        own = {stage.index: stage for stage in self.stages}
        shape, inputs, value = (*tokens.shape, WIDTH), {}, tokens
        for index in range(self.count - 1):
            inputs[index] = value
            value = self._pass_on(own[index](value, labels) if index in own else None, index, shape)
        inputs[self.count - 1] = value

        loss, gradients, upstream = None, [], 1.0
        for index in reversed(range(self.count)):
            if index in own:
                output, upstream, of_weights = _backward(own[index], inputs[index], labels, upstream)
                loss = output if own[index].is_last else loss
                gradients[:0] = of_weights
            if index > 0:
                upstream = self._pass_on(upstream if index in own else None, index, shape)
        return loss, tuple(gradients)

    def _pass_on(self, value, stage_index, shape):
        if self.world_size > 1:
            value = ops.zeros(shape, ms.float32) if value is None else value
            distributed.broadcast(value, stage_index % self.world_size, group=communication.GlobalComm.WORLD_COMM_GROUP)
        return value


def _backward(stage, x, labels, upstream):
    """Runs the stage again, as activation recomputation does."""

    def weighted(x):
        return (stage(x, labels) * upstream).sum()

    output, (of_input, of_weights) = ms.value_and_grad(weighted, 0, stage.trainable_params())(x)
    return output, of_input, of_weights
