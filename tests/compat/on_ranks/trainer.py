"""MindFormers 2.1's Trainer with its DeepSeek-V3, its parallel plans and its AdamW, on CPU ranks.

The forward and backward passes need Ascend kernels. In their place, each gradient follows from the weight and from
the step's samples. So a wrong weight, moment, counter or data position shows in every later step, on any layout.
"""

import zlib

import mindspore as ms
import numpy as np
from mindformers.parallel_core.utils.model_mixin import TrainModelMixin
from mindformers.pynative.optimizer import adamw
from mindformers.pynative.trainer import trainer as stock
from mindformers.pynative.trainer import utils
from mindformers.pynative.transformers import multi_token_prediction as mtp
from mindformers.pynative.transformers.moe import moe_utils

from tests.compat import configs
from tests.compat.on_ranks.cpu import ALONE, RANK, SIZE, assign, combined, from_every_rank, local, values_of
from tests.compat.on_ranks.expected import BATCH, HEADS, LAYERS, MTP_LOSS, balancing_loss, logit
from tests.compat.on_ranks.parallel import slices_of

# The embedding and the head are large enough for an overlapped copy.
MODEL = configs.DEEPSEEK | {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "vocab_size": 4096}
PP = {"pipeline_parallel": 2}
LAYOUTS = {
    "pp": PP,
    "interleaved": PP | {"pipeline_parallel_interleave_num": 2},
    "uneven": PP | {"pipeline_parallel_layers_per_stage": ["0-2", "3"]},
    "tp": {"tensor_parallel": 2, "sequence_parallel": True},
    "ep": {"expert_parallel": 2},
    "fsdp": {},
    "ddp": {"data_parallel_shard": 1},
}
rates_used = []


def _on_local_values(function):
    return lambda *arguments: function(*map(local, arguments))


def _update_one_weight(*arguments, update=adamw._run_adamw_opt):
    rates_used.append(arguments[3])
    return update(*map(local, arguments))


def _initialise(stage):
    seed = int(np.random.get_state()[1][0])  # the Trainer has seeded NumPy
    stage.model.reset_max_attention_logit()  # which gives it the length of the rank's own heads
    for weight in stage.get_parameters():
        whole = np.random.default_rng([seed, zlib.crc32(weight.name.encode())]).normal(size=tuple(weight.shape))
        assign(weight, whole[slices_of(weight)] * weight.requires_grad)


adamw._run_adamw_opt = _update_one_weight
adamw.inplace_copy, adamw.op_cast = _on_local_values(adamw.inplace_copy), _on_local_values(adamw.op_cast)
TrainModelMixin.to_empty, TrainModelMixin.init_states = lambda _: None, _initialise
utils._compute_grad_norm_sq_fused = lambda grads, _: ms.Tensor(sum(np.square(values_of(g)).sum() for g in grads))
# These zero a view, which does not write through on the CPU.
moe_utils.clear_aux_losses_tracker = lambda: moe_utils.get_moe_layer_wise_logging_tracker().clear()
mtp.clear_mtp_losses_tracker = lambda: mtp.get_mtp_layer_wise_logging_tracker().clear()


def _add_to(tracker, losses):
    tracker["values"] = ms.Tensor(losses + (values_of(tracker["values"]) if tracker else 0))


class CpuTrainer(stock.Trainer):
    overflows_at = ()  # steps whose gradients are not finite
    _sample_sum = 0

    def _forward_backward(self, _model, inputs):
        return self._forward(inputs["sample"].asnumpy()) / self.num_accumulation_steps

    def compute_pp_loss(self, inputs):
        losses = [self._forward(samples) for samples in inputs["sample"].asnumpy().reshape(-1, 1)]
        return sum(losses) / len(losses) if self.has_last else None

    def _optimizer_update(self):
        batch = combined(np.float32([self._sample_sum]), self.metric_reduce_group or ALONE)[0]
        self._sample_sum = 0
        for weight in self.optimizer.parameters:
            gradient = np.sin(values_of(weight).astype("f8") * 3 + batch).astype("f4")
            gradient *= np.nan if self.state.global_step + 1 in self.overflows_at else 1
            # The Trainer adds up the gradients of the embedding's two copies.
            weight.main_grad = ms.Tensor(gradient / getattr(weight, "_embedding_grad_sync_size", 1))
        return super()._optimizer_update()

    def _forward(self, samples):
        """Leaves what a real pass would in the routers, the attention layers and the trackers of side losses."""
        self._sample_sum += int(samples.sum())
        tp = self.parallel_dims.tp
        for gpt in (stage.model for stage in self.model):
            for index, _, attention in gpt._iter_self_attentions():
                number = index if index >= 0 else LAYERS
                layer = gpt.decoder.layers[index] if index >= 0 else gpt.mtp.layers[0].transformer_layer
                if hasattr(attention.core_attention, "max_logits_val"):
                    heads = np.split(np.arange(HEADS), tp)[RANK % tp]
                    assign(attention.core_attention.max_logits_val, logit(self.state.global_step + 1, number, heads))
                if hasattr(layer.mlp, "tokens_per_expert"):
                    counts = layer.mlp.tokens_per_expert
                    routed = np.bincount((samples**2 // 3 + number) % counts.shape[0], minlength=counts.shape[0])
                    assign(counts, values_of(counts) + routed * 2 / tp)
                    losses = np.eye(LAYERS + 1, dtype="f4")[number] * balancing_loss(number) / tp
                    _add_to(moe_utils.get_moe_layer_wise_logging_tracker(), losses)
            if gpt.mtp_process:
                _add_to(mtp.get_mtp_layer_wise_logging_tracker(), np.float32([MTP_LOSS]))
        return ms.Tensor(np.float32([samples.mean()]))


def build(steps, layout, checkpoint, *, seed=1, optimizer=(), training=(), callbacks=None):
    config = {
        "model": dict(MODEL),
        "train_dataset": {"dataloader": {"type": "unused"}},
        "parallelism": dict(LAYOUTS[layout]),
        "optimizer": {"type": "AdamW", "weight_decay": 0.1, **dict(optimizer)},
        "lr_scheduler": {"type": "ConstantWarmUpLR", "learning_rate": 0.05, "warmup_steps": 4},
        "training": {"steps": steps, "global_batch_size": BATCH, "local_batch_size": 1, "seed": seed, "max_norm": 1e9},
        "checkpoint": checkpoint,
    }
    config["training"] |= dict(training)
    replicas = SIZE if layout in ("ep", "fsdp", "ddp") else 1
    samples = np.arange(100)[RANK % replicas :: replicas]
    dataset = ms.dataset.NumpySlicesDataset({"sample": samples}, shuffle=False).batch(1)
    return CpuTrainer(config=config, train_dataset=dataset, callbacks=callbacks)


def whole_state(trainer):
    """Every tensor of the job, put together without the library. An element whose copies differ is NaN."""
    weights = {weight.name: weight for stage in trainer.model for weight in stage.get_parameters()}
    tensors = [(weight, weight) for stage in trainer.model for weight in stage.get_parameters()]
    tensors += [(one, weights.get(one.name.partition(".")[2], one)) for one in trainer.optimizer.get_parameters()]
    own = [(one.name, tuple(one.shape), slices_of(weight), values_of(one)) for one, weight in tensors]
    state = {}
    for pieces in from_every_rank(own):
        for name, shape, slices, values in pieces:
            whole = state.setdefault(name, np.full(shape, np.inf, "f4"))
            whole[slices] = np.where(np.isinf(whole[slices]) | (whole[slices] == values), values, np.nan)
    return {name: whole for name, whole in state.items() if not name.endswith("max_logits_val")}
