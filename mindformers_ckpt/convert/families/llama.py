"""Llama, and models with its layout, such as SmolLM2."""

from mindformers_ckpt.convert.families.common import (
    ATTENTION,
    MLP,
    NORMS,
    OUTER,
    Family,
    gated_mlp,
    in_layers,
    usual_sizes,
)

_MLP_BIAS = gated_mlp("mlp.", "intermediate_size", "bias", when="mlp_bias")

LLAMA = Family(OUTER + in_layers(NORMS + ATTENTION + MLP + _MLP_BIAS), usual_sizes(32000, 11008))
