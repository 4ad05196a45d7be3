"""DeepSeek-V4: compressed attention, hyper-connections, and experts that the first layers choose by a table.

Its folders have DeepSeek's own names, such as `layers.0.attn.wq_a.weight`.
"""

from collections.abc import Callable
from functools import partial

from mindformers_ckpt.convert.families.common import (
    DERIVED,
    EMBEDDING,
    HEAD,
    NUMBERED_MLP_PARTS,
    NUMBERED_TO_NAMED,
    Family,
    routed_experts,
    under,
    unless_stated,
    vector,
    vocabulary,
)
from mindformers_ckpt.convert.rules import Rule
from mindformers_ckpt.convert.tables.model_config import Defaults, ModelConfig
from mindformers_ckpt.errors import MismatchError

_STREAMS = "hc_mult * hidden_size"
_MIXES = "2 * hc_mult + hc_mult * hc_mult"
_QUERIES = "num_attention_heads * head_dim"
_SPARSE, _HEAVY, _SLIDING = "compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"
_KIND_BY_RATIO = {0: _SLIDING, 4: _SPARSE, 128: _HEAVY}


def _linear(name: str, hf: str, rows: str, columns: str = "hidden_size") -> Rule:
    return Rule(f"{name}.weight", f"{hf}.weight", rows, columns=columns)


def _ones(name: str, beside: str, rows: str) -> Rule:
    """The frozen gain of a norm, which MindFormers holds as a Parameter and a folder leaves out."""
    return Rule(name, f"{beside}{DERIVED}ones", rows, columns=(), optional=True)


def _hyper_connection(block: str) -> list[Rule]:
    gains = ("alpha_pre", "alpha_post", "alpha_res")
    rules = [
        Rule("mapping_proj.weight", "fn", _MIXES, columns=_STREAMS),
        vector("bias", "base", _MIXES),
        *(vector(gain, f"scale{DERIVED}{part}/3", "1") for part, gain in enumerate(gains)),
        _ones("rms_weight", "fn", _STREAMS),
    ]
    return under(f"{block}_hc.", f"hc_{block}_", rules)


def _compressor(ratio: str, width: str, head: str) -> list[Rule]:
    rules = [
        Rule("ape", "ape", ratio, columns=width),
        _linear("linear_wkv", "wkv", width),
        _linear("linear_wgate", "wgate", width),
        vector("norm.weight", "norm.weight", head),
    ]
    return under("compressor.", "compressor.", rules)


_ATTENTION = [
    _linear("linear_q_down_proj", "wq_a", "q_lora_rank"),
    vector("q_layernorm.weight", "q_norm.weight", "q_lora_rank"),
    _linear("linear_q_up_proj", "wq_b", _QUERIES, "q_lora_rank"),
    _ones("q_rms_gamma", "wq_b.weight", "head_dim"),
    _linear("linear_kv_proj", "wkv", "head_dim"),
    vector("kv_layernorm.weight", "kv_norm.weight", "head_dim"),
    Rule("linear_o_group_proj", "wo_a.weight", "o_groups * o_lora_rank", columns="o_group_width"),
    _linear("linear_proj", "wo_b", "hidden_size", "o_groups * o_lora_rank"),
    vector("core_attention.attn_sink", "attn_sink", "num_attention_heads"),
]
_INDEXER = [
    _linear("linear_wq_b", "wq_b", "index_n_heads * index_head_dim", "q_lora_rank"),
    _linear("linear_weights_proj", "weights_proj", "index_n_heads"),
    *_compressor("sparse_ratio", "2 * index_head_dim", "index_head_dim"),
]
_SHARED_WIDTH = "n_shared_experts * moe_intermediate_size"
_SHARED_EXPERTS = [
    Rule("linear_fc1.weight", ("w1.weight", "w3.weight"), (_SHARED_WIDTH,) * 2, "alternate", columns="hidden_size"),
    _linear("linear_fc2", "w2", "hidden_size", _SHARED_WIDTH),
]
_LAYER = [
    vector("input_layernorm.weight", "attn_norm.weight", "hidden_size"),
    vector("pre_mlp_layernorm.weight", "ffn_norm.weight", "hidden_size"),
    *_hyper_connection("attn"),
    *_hyper_connection("ffn"),
    *under("self_attention.", "attn.", _ATTENTION),
    *routed_experts("n_routed_experts", hf_block="ffn.", parts=NUMBERED_MLP_PARTS),
    *under("mlp.shared_experts.", "ffn.shared_experts.", _SHARED_EXPERTS, when="n_shared_experts"),
]
_EXPERT_BIAS = vector("mlp.expert_bias", "ffn.gate.bias", "n_routed_experts")
_EXPERT_TABLE = Rule(
    "mlp.router.tid2eid", f"ffn.gate.tid2eid{DERIVED}int32", "vocab_size", columns="num_experts_per_tok"
)
_COLLAPSE = [
    Rule("hc_head.hc_fn.weight", "hc_head_fn", "hc_mult", columns=_STREAMS),
    vector("hc_head.hc_base", "hc_head_base", "hc_mult"),
    vector("hc_head.hc_scale", "hc_head_scale", "1"),
    vector("final_layernorm.weight", "norm.weight", "hidden_size"),
]
# Two projections side by side are their transposes one above the other, transposed.
_BOTH_INPUTS = (f"e_proj.weight{DERIVED}transposed", f"h_proj.weight{DERIVED}transposed")
_MTP_LAYER = [
    vector("enorm.weight", "enorm.weight", "hidden_size"),
    vector("hnorm.weight", "hnorm.weight", "hidden_size"),
    Rule("eh_proj.weight", _BOTH_INPUTS, ("hidden_size",) * 2, transpose=True, columns="hidden_size"),
    *_COLLAPSE,
    *under("transformer_layer.", "", [*_LAYER, _EXPERT_BIAS]),
]


def _in_layers(rules: list[Rule], layers: str) -> list[Rule]:
    return under("decoder.layers.{layer}.", "layers.{layer}.", rules, layers=layers)


def _in_core(rules: list[Rule], layers: str) -> list[Rule]:
    return _in_layers(under("self_attention.core_attention.", "attn.", rules), layers)


def _attention_kinds(config: ModelConfig) -> list[str]:
    """DeepSeek gives each layer's compression ratio, and transformers the name of its kind."""
    layers = config.numbers("num_hidden_layers")
    if config.get("layer_types") is not None:
        key, kinds = "layer_types", config.read("layer_types", list[str])
    elif config.get("compress_ratios") is not None:
        key, kinds = "compress_ratios", list(map(_KIND_BY_RATIO.get, config.numbers("compress_ratios")))
    else:
        return [_SPARSE if n > 2 and n % 2 else _HEAVY for n in layers]
    if len(kinds) < len(layers) or not set(kinds) <= set(_KIND_BY_RATIO.values()):
        known = list(_KIND_BY_RATIO.values() if key == "layer_types" else _KIND_BY_RATIO)
        raise MismatchError(f"{key!r} in {config.path} must hold one of {known} for each layer", file=config.path)
    return list(kinds[: len(layers)])


def _layers_with(kind: str) -> Callable[[ModelConfig], list[int]]:
    return lambda config: [n for n, found in enumerate(_attention_kinds(config)) if found == kind]


def _ratio(kind: str, usual: int, config: ModelConfig) -> int:
    ratio: int = (config.read("compress_rates", dict[str, int] | None) or {}).get(kind, usual)
    return ratio


def _routed_layers(config: ModelConfig, *, by_table: bool) -> list[int]:
    kinds = config.read("mlp_layer_types", list[str] | None)
    tabled = {n for n, kind in enumerate(kinds) if kind == "hash_moe"} if kinds else config.numbers("num_hash_layers")
    return [n for n in config.numbers("num_hidden_layers") if (n in tabled) == by_table]


_DEFAULTS: Defaults = {
    **unless_stated("n_shared_experts", 1),
    "hc_mult": lambda _: 4,
    "num_hash_layers": lambda _: 3,
    "num_nextn_predict_layers": lambda _: 0,
    "o_group_width": lambda config: config.size(_QUERIES) // config.size("o_groups"),
    "sparse_ratio": partial(_ratio, _SPARSE, 4),
    "heavy_ratio": partial(_ratio, _HEAVY, 128),
    "sparse_layers": _layers_with(_SPARSE),
    "heavy_layers": _layers_with(_HEAVY),
    "table_layers": partial(_routed_layers, by_table=True),
    "scored_layers": partial(_routed_layers, by_table=False),
}

_IN_MEMORY = (
    ("^layers.", "^model.layers."),
    ("^norm.", "^model.norm."),
    ("^head.", "^lm_head."),
    ("^embed.", "^model.embed_tokens."),
    ("^hc_head_", "^model.hc_head.hc_"),
    (".hc_attn_", ".attn_hc."),
    (".hc_ffn_", ".ffn_hc."),
    (".attn_norm.", ".input_layernorm."),
    (".ffn_norm.", ".post_attention_layernorm."),
    (".attn.", ".self_attn."),
    (".ffn.", ".mlp."),
    ("_attn.indexer.compressor.", "_attn.compressor.indexer."),
    ("_attn.indexer.weights_proj.", "_attn.compressor.indexer.scorer.weights_proj."),
    ("_attn.indexer.", "_attn.compressor.indexer."),
    *((f"{owner}.norm.", f"{owner}.kv_norm.") for owner in ("self_attn", "compressor", "indexer")),
    (".attn_sink", ".sinks"),
    (".ape", ".position_bias"),
    (".wq_a.", ".q_a_proj."),
    (".wq_b.", ".q_b_proj."),
    (".q_norm.", ".q_a_norm."),
    (".wkv.", ".kv_proj."),
    (".wgate.", ".gate_proj."),
    (".wo_a.", ".o_a_proj."),
    (".wo_b.", ".o_b_proj."),
    (".gate.bias", ".gate.e_score_correction_bias"),
    *NUMBERED_TO_NAMED,
)

DEEPSEEK_V4 = Family(
    [
        vocabulary(EMBEDDING, "embed.weight"),
        vocabulary(HEAD, "head.weight", when="not tie_word_embeddings"),
        vocabulary(HEAD, "head.weight", when="tie_word_embeddings", tied_to=EMBEDDING),
        *under("decoder.", "", _COLLAPSE),
        *_in_layers(_LAYER, "num_hidden_layers"),
        *_in_layers([_EXPERT_TABLE], "table_layers"),
        *_in_layers([_EXPERT_BIAS], "scored_layers"),
        *_in_core(_compressor("heavy_ratio", "head_dim", "head_dim"), "heavy_layers"),
        *_in_core(_compressor("sparse_ratio", "2 * head_dim", "head_dim"), "sparse_layers"),  # its windows overlap
        *_in_core(under("indexer.", "indexer.", _INDEXER), "sparse_layers"),
        *under("mtp.layers.{layer}.", "mtp.{layer}.", _MTP_LAYER, layers="num_nextn_predict_layers", all_or_none="mtp"),
    ],
    _DEFAULTS,
    _IN_MEMORY,
)
