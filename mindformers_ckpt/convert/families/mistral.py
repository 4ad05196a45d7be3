"""Mistral, which has Llama's tensors and never a bias, and Mixtral, which has routed experts in every layer."""

from mindformers_ckpt.convert.families.common import (
    MLP,
    NORMS,
    NUMBERED_MLP_PARTS,
    NUMBERED_TO_NAMED,
    OUTER,
    PROJECTION,
    Family,
    attention,
    in_layers,
    qkv,
    routed_experts,
    unless_stated,
    usual_sizes,
)

_LAYER = NORMS + attention(qkv("weight"), PROJECTION)
_EXPERTS = routed_experts("num_local_experts", "intermediate_size", "block_sparse_moe.", NUMBERED_MLP_PARTS)

MISTRAL = Family(
    OUTER + in_layers(_LAYER + MLP), {**usual_sizes(32000, 14336), **unless_stated("num_key_value_heads", 8)}
)

MIXTRAL = Family(
    OUTER + in_layers(_LAYER + _EXPERTS),
    {**MISTRAL.defaults, "num_local_experts": lambda config: config.get("num_experts") or 8},
    in_memory=((".block_sparse_moe.", ".mlp."), *NUMBERED_TO_NAMED),
)
