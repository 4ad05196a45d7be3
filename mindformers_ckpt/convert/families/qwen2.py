"""Qwen2 and Qwen2.5: Q, K and V always have a bias, and the output projection never has."""

from mindformers_ckpt.convert.families.common import (
    MLP,
    NORMS,
    OUTER,
    PROJECTION,
    Family,
    attention,
    in_layers,
    qkv,
    unless_stated,
    usual_sizes,
)

QWEN2 = Family(
    OUTER + in_layers(NORMS + attention(qkv("weight"), qkv("bias"), PROJECTION) + MLP),
    {**usual_sizes(151936, 22016), **unless_stated("num_key_value_heads", 32)},
)
