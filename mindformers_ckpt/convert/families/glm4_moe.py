"""GLM-4-MoE, such as GLM-4.5: DeepSeek-V3's experts and MTP layers, around grouped-query attention."""

from mindformers_ckpt.convert.families.common import DEFAULTS, PROJECTION, Family, attention, qkv, under, unless_stated
from mindformers_ckpt.convert.families.deepseek_v3 import DEEPSEEK_DEFAULTS, deepseek_rules
from mindformers_ckpt.convert.families.qwen3 import HEAD_NORMS

_ATTENTION = [
    *attention(qkv("weight"), qkv("bias", when="attention_bias"), PROJECTION),  # the projection never has a bias
    *under("", "", HEAD_NORMS, when="use_qk_norm"),
]

GLM4_MOE = Family(
    deepseek_rules(_ATTENTION),
    {
        **DEFAULTS,
        **DEEPSEEK_DEFAULTS,
        **unless_stated("num_key_value_heads", 8),
        **unless_stated("first_k_dense_replace", 1),
    },
)
