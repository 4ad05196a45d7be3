"""What torchtitan 0.3 needs in order to train on the CPU. Import this before the rest of it.

Nothing here touches how it saves or loads.
"""

import dataclasses
import os
import sys
from unittest import mock

import torch
import torchtitan.tools.utils as utils

from tests.support.processes import free_port

card = mock.MagicMock()
card.get_device_name.return_value, card.memory_stats.return_value = "cpu", {}
card.get_device_properties.return_value.total_memory = 1 << 30
utils.device_type, utils.device_module = "cpu", card
utils.get_local_device = lambda: torch.device("cpu")
utils.get_peak_flops = lambda _: 1e12
sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()  # these need Triton, and a card

import datasets  # noqa: E402
import torchtitan.trainer  # noqa: E402
from torchtitan.components.tokenizer import BaseTokenizer  # noqa: E402
from torchtitan.distributed import utils as distributed  # noqa: E402
from torchtitan.hf_datasets import DatasetConfig, text_datasets  # noqa: E402
from torchtitan.models import llama3, qwen3  # noqa: E402
from torchtitan.models.common import attention, config_utils  # noqa: E402
from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402
from torchtitan.models.qwen3.config_registry import qwen3_moe_debug  # noqa: E402

for module in (config_utils, llama3, qwen3):  # FlexAttention has no backward pass on the CPU
    module.get_attention_config = lambda _: attention.ScaledDotProductAttention.Config()
distributed.set_pg_timeouts = lambda **_: None
torchtitan.trainer.time = mock.Mock(wraps=torchtitan.trainer.time, sleep=lambda _: None)  # it rests at the end
texts = datasets.Dataset.from_dict({"text": [f"{n} cubed is {n**3}, or {n**3:x}. " for n in range(2000)]})
text_datasets.DATASETS["cubes"] = DatasetConfig(
    path="", loader=lambda _: texts, sample_processor=lambda row: row["text"]
)


class Bytes(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, **_):
        super().__init__()
        self.eos_id = self.bos_id = 0

    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()

    def get_vocab_size(self):
        return 256


def configure(folder, model, **sizes):
    """Return the config of a small Llama, or of a Qwen3 with experts."""
    if model == "llama":
        with _resized(llama3, "_build_llama3_layers", {"n_layers": 4, "hidden_dim": 64} | sizes):
            config = llama3_debugmodel()
    else:
        small = {"n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "moe_hidden_dim": 16, "num_experts": 4, "top_k": 2}
        with _resized(qwen3, "_build_qwen3_moe_layers", small | sizes):
            config = qwen3_moe_debug()
    config.dump_folder, config.tokenizer, config.dataloader.dataset = folder, Bytes.Config(), "cubes"
    config.debug.seed, config.metrics.log_freq = 0, 1
    config.training.seq_len, config.training.local_batch_size = 16, 4
    config.training.disable_cuda_graphs, config.training.mixed_precision_param = True, "float32"
    config.parallelism.spmd_backend = "partial_dtensor"  # the default needs a newer PyTorch
    config.parallelism.pipeline_parallel_schedule = "Interleaved1F1B" if model == "llama" else "1F1B"
    return config


def build(config):
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in alone.items():
        os.environ.setdefault(name, str(value))
    begin = torch.distributed.init_process_group
    with mock.patch("torch.distributed.init_process_group", lambda **_: begin("gloo")):
        trainer = config.build()
    for part in trainer.model_parts:  # gloo has no PREMUL_SUM
        for layer in part.modules():
            getattr(layer, "set_force_sum_reduction_for_comms", lambda _: None)(True)
    if config.parallelism.pipeline_parallel_degree > 1:
        _join_microbatches(trainer.pp_schedule)
    return trainer


def _resized(module, name, sizes):
    make = getattr(module, name)
    return mock.patch.object(module, name, lambda **given: make(**(given | sizes)))


def _join_microbatches(schedule):
    """This PyTorch's schedules split a whole batch themselves, and torchtitan hands them the parts."""
    step = schedule.step

    def step_whole(arg_mbs, kwarg_mbs, target_mbs, **rest):
        inputs = [torch.cat(parts) for parts in zip(*arg_mbs or (), strict=True)]
        keywords = {key: torch.cat([part[key] for part in kwarg_mbs]) for key in kwarg_mbs[0]}
        step(*inputs, target=torch.cat(target_mbs) if target_mbs else None, **keywords, **rest)

    schedule.step = step_whole
