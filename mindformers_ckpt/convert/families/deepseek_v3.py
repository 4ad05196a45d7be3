"""DeepSeek-V3: latent attention, shared experts, and MTP layers that Hugging Face numbers after the others."""

from mindformers_ckpt.convert.families.common import (
    EMBEDDING,
    HEAD,
    HF_LAYER,
    MLP,
    NORMS,
    OUTER,
    PROJECTION,
    Family,
    attention,
    gated_mlp,
    in_layers,
    routed_experts,
    under,
)
from mindformers_ckpt.convert.model_config import ModelConfig
from mindformers_ckpt.convert.rules import Rule

_QUERIES = "num_attention_heads * qk_nope_head_dim + num_attention_heads * qk_rope_head_dim"
_KEYS_AND_VALUES = "num_attention_heads * qk_nope_head_dim + num_attention_heads * v_head_dim"
_LATENT, _LATENT_ROWS = "kv_a_proj_with_mqa.weight", "kv_lora_rank + qk_rope_head_dim"

_ATTENTION = attention(
    Rule("linear_qkv.weight", ("q_a_proj.weight", _LATENT), ("q_lora_rank", _LATENT_ROWS), when="q_lora_rank"),
    Rule("linear_qkv.weight", ("q_proj.weight", _LATENT), (_QUERIES, _LATENT_ROWS), when="not q_lora_rank"),
    Rule("q_layernorm.weight", "q_a_layernorm.weight", "q_lora_rank", when="q_lora_rank"),
    Rule("linear_qb.weight", "q_b_proj.weight", _QUERIES, when="q_lora_rank"),
    Rule("k_layernorm.weight", "kv_a_layernorm.weight", "kv_lora_rank"),
    Rule("linear_kvb.weight", "kv_b_proj.weight", _KEYS_AND_VALUES),
    PROJECTION,
)
_MOE = [
    *routed_experts("n_routed_experts"),
    Rule("mlp.expert_bias", "mlp.gate.e_score_correction_bias", "n_routed_experts"),
    *gated_mlp("mlp.shared_experts.", "n_shared_experts * moe_intermediate_size", when="n_shared_experts"),
]
_MTP_LAYER = [
    Rule("enorm.weight", "enorm.weight", "hidden_size"),
    Rule("hnorm.weight", "hnorm.weight", "hidden_size"),
    Rule("eh_proj.weight", "eh_proj.weight", "hidden_size"),
    Rule("final_layernorm.weight", "shared_head.norm.weight", "hidden_size"),
    *under("transformer_layer.", "", NORMS + _ATTENTION + _MOE),
]
_MTP_COPIES = [
    Rule(EMBEDDING, "embed_tokens.weight", "vocab_size", vocabulary=True, copy=True),
    Rule(HEAD, "shared_head.head.weight", "vocab_size", vocabulary=True, copy=True),
]
# transformers drops the MTP weights and keeps their count in config.json.
_IN_MTP = {"layers": "num_nextn_predict_layers", "hf_first_layer": "num_hidden_layers", "all_or_none": "mtp"}


def _layers(config: ModelConfig, *, sparse: bool) -> list[int]:
    first, step = config.size("first_k_dense_replace", least=0), config.size("moe_layer_freq")
    return [n for n in config.numbers("num_hidden_layers") if (n >= first and n % step == 0) == sparse]


DEEPSEEK_V3 = Family(
    [
        *OUTER,
        *in_layers(NORMS + _ATTENTION),
        *in_layers(MLP, "dense_layers"),
        *in_layers(_MOE, "moe_layers"),
        *under("mtp.layers.{layer}.", HF_LAYER, _MTP_LAYER, **_IN_MTP),
        *under("", HF_LAYER, _MTP_COPIES, **_IN_MTP),
    ],
    {
        "moe_layer_freq": lambda _: 1,
        "num_nextn_predict_layers": lambda config: config.get("num_mtp_layers") or 0,
        "dense_layers": lambda config: _layers(config, sparse=False),
        "moe_layers": lambda config: _layers(config, sparse=True),
    },
)
