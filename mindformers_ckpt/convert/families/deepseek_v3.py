"""DeepSeek-V3 and Kimi-K2: latent attention, shared experts, and MTP layers that are numbered after the others."""

from msgspec.structs import replace

from mindformers_ckpt.convert.families.common import (
    EMBEDDING,
    HEAD,
    HF_LAYER,
    MLP,
    NORMS,
    OUTER,
    PROJECTION_BIAS,
    Family,
    attention,
    gated_mlp,
    in_layers,
    routed_experts,
    under,
    unless_stated,
    vector,
    vocabulary,
)
from mindformers_ckpt.convert.rules import Rule
from mindformers_ckpt.convert.tables.model_config import Defaults, ModelConfig

_QUERIES = "num_attention_heads * qk_nope_head_dim + num_attention_heads * qk_rope_head_dim"
_KEYS_AND_VALUES = "num_attention_heads * qk_nope_head_dim + num_attention_heads * v_head_dim"
_LATENT, _LATENT_ROWS = "kv_a_proj_with_mqa.weight", "kv_lora_rank + qk_rope_head_dim"


def _with_queries(hf: str, rows: str, heads: int | str, when: str) -> Rule:
    """The first projection of the queries, fused with the latent one, whose last rows are the rotary key."""
    parts, sizes = (hf, _LATENT), (rows, _LATENT_ROWS)
    rule = Rule("linear_qkv.weight", parts, sizes, when=when, columns="hidden_size")
    return replace(rule, rotary="rotary_rows_in_halves", rotary_heads=(heads, 1))


_DOWN = _with_queries("q_a_proj.weight", "q_lora_rank", 0, when="q_lora_rank")
_UP = Rule("linear_qb.weight", "q_b_proj.weight", _QUERIES, when="q_lora_rank", columns="q_lora_rank")
_DOWN_BIASES = ("q_a_proj.bias", "kv_a_proj_with_mqa.bias")
LATENT_ATTENTION = attention(
    _DOWN,
    replace(_DOWN, name="linear_qkv.bias", hf=_DOWN_BIASES, columns=(), when="attention_bias"),
    _with_queries("q_proj.weight", _QUERIES, "num_attention_heads", when="not q_lora_rank"),
    vector("q_layernorm.weight", "q_a_layernorm.weight", "q_lora_rank", when="q_lora_rank"),
    replace(_UP, rotary="rotary_rows_in_halves", rotary_heads="num_attention_heads"),
    vector("k_layernorm.weight", "kv_a_layernorm.weight", "kv_lora_rank"),
    Rule("linear_kvb.weight", "kv_b_proj.weight", _KEYS_AND_VALUES, columns="kv_lora_rank"),
    Rule("linear_proj.weight", "o_proj.weight", "hidden_size", columns="num_attention_heads * v_head_dim"),
    PROJECTION_BIAS,
)
_MOE = [
    *routed_experts("n_routed_experts"),
    vector("mlp.expert_bias", "mlp.gate.e_score_correction_bias", "n_routed_experts"),
    *gated_mlp("mlp.shared_experts.", "n_shared_experts * moe_intermediate_size", when="n_shared_experts"),
]
_MTP_LAYER = [
    vector("enorm.weight", "enorm.weight", "hidden_size"),
    vector("hnorm.weight", "hnorm.weight", "hidden_size"),
    Rule("eh_proj.weight", "eh_proj.weight", "hidden_size", columns="2 * hidden_size"),
    vector("final_layernorm.weight", "shared_head.norm.weight", "hidden_size"),
]
_MTP_COPIES = [
    vocabulary(EMBEDDING, "embed_tokens.weight", copy=True),
    vocabulary(HEAD, "shared_head.head.weight", copy=True),
]
# transformers drops the MTP weights and keeps their count in config.json.
_IN_MTP = {"layers": "num_nextn_predict_layers", "hf_first_layer": "num_hidden_layers", "all_or_none": "mtp"}


def _layers(config: ModelConfig, *, sparse: bool) -> list[int]:
    if kinds := config.read("mlp_layer_types", list[str] | None):  # as transformers writes it for V3.2
        kinds = kinds[: config.size("num_hidden_layers", least=0)]
        return [n for n, kind in enumerate(kinds) if (kind == "sparse") == sparse]
    first = config.size("first_k_dense_replace", least=0)
    step = config.size("moe_layer_freq") if config.get("auto_map") else 1  # only a folder's own code reads this key
    return [n for n in config.numbers("num_hidden_layers") if (n >= first and n % step == 0) == sparse]


def _rotary_rows_in_halves(config: ModelConfig) -> int:
    """MindFormers always rotates neighbouring rows. So does transformers, unless this key is false or null."""
    is_paired = not config.states("rope_interleave") or config.holds("rope_interleave")
    return 0 if is_paired else config.size("qk_rope_head_dim")


def deepseek_rules(attention_rules: list[Rule]) -> list[Rule]:
    """The table of a model that has DeepSeek-V3's MLPs, experts and MTP layers around this attention."""
    mtp_layer = _MTP_LAYER + under("transformer_layer.", "", NORMS + attention_rules + _MOE)
    return [
        *OUTER,
        *in_layers(NORMS + attention_rules),
        *in_layers(MLP, "dense_layers"),
        *in_layers(_MOE, "moe_layers"),
        *under("mtp.layers.{layer}.", HF_LAYER, mtp_layer, **_IN_MTP),
        *under("", HF_LAYER, _MTP_COPIES, **_IN_MTP),
    ]


DEEPSEEK_DEFAULTS: Defaults = {
    **unless_stated("n_shared_experts", 1),
    "moe_layer_freq": lambda _: 1,
    "num_nextn_predict_layers": lambda config: config.get("num_mtp_layers") or 0,
    "dense_layers": lambda config: _layers(config, sparse=False),
    "moe_layers": lambda config: _layers(config, sparse=True),
}

DEEPSEEK_V3 = Family(
    deepseek_rules(LATENT_ATTENTION),
    {**DEEPSEEK_DEFAULTS, **unless_stated("q_lora_rank", 1536), "rotary_rows_in_halves": _rotary_rows_in_halves},
)
