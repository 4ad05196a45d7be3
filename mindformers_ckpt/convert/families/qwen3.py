"""Qwen3: Q and K are normalised per head, and the head size does not follow from the hidden size."""

from mindformers_ckpt.convert.families.common import (
    ATTENTION,
    MLP,
    NORMS,
    OUTER,
    Family,
    attention,
    in_layers,
    unless_stated,
    usual_sizes,
    vector,
)

HEAD_NORMS = attention(
    vector("q_layernorm.weight", "q_norm.weight", "head_dim"),
    vector("k_layernorm.weight", "k_norm.weight", "head_dim"),
)

QWEN3 = Family(
    OUTER + in_layers(NORMS + ATTENTION + HEAD_NORMS + MLP),
    {**usual_sizes(151936, 22016), "head_dim": lambda _: 128, **unless_stated("num_key_value_heads", 32)},
)
