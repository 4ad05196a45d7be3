"""Qwen3-MoE: Qwen3's attention, with routed experts in some or all layers."""

from mindformers_ckpt.convert.families.common import (
    ATTENTION,
    DEFAULTS,
    MLP,
    NORMS,
    OUTER,
    Family,
    in_layers,
    routed_experts,
    unless_stated,
)
from mindformers_ckpt.convert.families.qwen3 import HEAD_NORMS
from mindformers_ckpt.convert.tables.model_config import ModelConfig


def _layers(config: ModelConfig, *, sparse: bool) -> list[int]:
    dense, step = set(config.numbers("mlp_only_layers")), config.size("decoder_sparse_step")
    return [n for n in config.numbers("num_hidden_layers") if (n not in dense and (n + 1) % step == 0) == sparse]


QWEN3_MOE = Family(
    [
        *OUTER,
        *in_layers(NORMS + ATTENTION + HEAD_NORMS),
        *in_layers(MLP, "dense_layers"),
        *in_layers(routed_experts("num_experts"), "moe_layers"),
    ],
    {
        **DEFAULTS,
        **unless_stated("num_key_value_heads", 4),
        "num_experts": lambda config: config.get("num_local_experts"),  # as transformers 5 writes it
        "mlp_only_layers": lambda _: [],
        "decoder_sparse_step": lambda _: 1,
        "dense_layers": lambda config: _layers(config, sparse=False),
        "moe_layers": lambda config: _layers(config, sparse=True),
    },
)
