"""DeepSeek-V3.2: V3, with an indexer that chooses the tokens to which each layer attends."""

from mindformers_ckpt.convert.families.common import Family, under, vector
from mindformers_ckpt.convert.families.deepseek_v3 import DEEPSEEK_V3, LATENT_ATTENTION, deepseek_rules
from mindformers_ckpt.convert.rules import Rule

_INDEXER = [
    Rule("linear_wq_b.weight", "wq_b.weight", "index_n_heads * index_head_dim", columns="q_lora_rank"),
    Rule("linear_wk.weight", "wk.weight", "index_head_dim", columns="hidden_size"),
    vector("k_norm.gamma", "k_norm.weight", "index_head_dim"),
    vector("k_norm.beta", "k_norm.bias", "index_head_dim"),
    Rule("linear_weights_proj.weight", "weights_proj.weight", "index_n_heads", columns="hidden_size"),
]

DEEPSEEK_V32 = Family(
    deepseek_rules(LATENT_ATTENTION + under("self_attention.core_attention.indexer.", "self_attn.indexer.", _INDEXER)),
    {**DEEPSEEK_V3.defaults, "rotary_rows_in_halves": lambda _: 0},  # whatever `rope_interleave` says
)
