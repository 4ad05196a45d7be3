"""The pieces that decoder-only families share. Names are MindFormers' PyNative ones."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from mindformers_ckpt.convert.model_config import Defaults
from mindformers_ckpt.convert.rules import Rule, listed


class Family(NamedTuple):
    rules: list[Rule]
    defaults: Defaults


EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
HF_LAYER = "model.layers.{layer}."

DEFAULTS: Defaults = {
    "head_dim": lambda config: config.size("hidden_size") // config.size("num_attention_heads"),
    "num_key_value_heads": lambda config: config.size("num_attention_heads"),
}


def under(prefix: str, hf_prefix: str, rules: Iterable[Rule], **changes: Any) -> list[Rule]:
    return [
        replace(rule, name=prefix + rule.name, hf=tuple(hf_prefix + name for name in listed(rule.hf)), **changes)
        for rule in rules
    ]


def in_layers(rules: Iterable[Rule], layers: str = "num_hidden_layers") -> list[Rule]:
    return under("decoder.layers.{layer}.", HF_LAYER, rules, layers=layers)


def attention(*rules: Rule) -> list[Rule]:
    return under("self_attention.", "self_attn.", rules)


def qkv(kind: str, when: str | None = None) -> Rule:
    rows = ("num_attention_heads * head_dim", "num_key_value_heads * head_dim", "num_key_value_heads * head_dim")
    return Rule(f"linear_qkv.{kind}", tuple(f"{part}_proj.{kind}" for part in "qkv"), rows, "kv_groups", when=when)


def gated_mlp(prefix: str, width: str, kind: str = "weight", when: str | None = None) -> list[Rule]:
    rules = [
        Rule(f"linear_fc1.{kind}", (f"gate_proj.{kind}", f"up_proj.{kind}"), (width, width), "alternate"),
        Rule(f"linear_fc2.{kind}", f"down_proj.{kind}", "hidden_size"),
    ]
    return under(prefix, prefix, rules, when=when)


def routed_experts(count: str) -> list[Rule]:
    gate_up = ("{expert}.gate_proj.weight", "{expert}.up_proj.weight")
    stacks = [
        Rule("weight1", gate_up, ("moe_intermediate_size", "moe_intermediate_size")),
        Rule("weight2", "{expert}.down_proj.weight", "hidden_size"),
    ]
    return [
        Rule("mlp.router.weight", "mlp.gate.weight", count),
        *under("mlp.experts.", "mlp.experts.", stacks, transpose=True, experts=count),
    ]


OUTER = [
    Rule(EMBEDDING, "model.embed_tokens.weight", "vocab_size", vocabulary=True),
    Rule("decoder.final_layernorm.weight", "model.norm.weight", "hidden_size"),
    Rule(HEAD, "lm_head.weight", "vocab_size", vocabulary=True, when="not tie_word_embeddings"),
    Rule(HEAD, "lm_head.weight", "vocab_size", vocabulary=True, when="tie_word_embeddings", tied_to=EMBEDDING),
]
NORMS = [
    Rule("input_layernorm.weight", "input_layernorm.weight", "hidden_size"),
    Rule("pre_mlp_layernorm.weight", "post_attention_layernorm.weight", "hidden_size"),
]
PROJECTION = Rule("linear_proj.weight", "o_proj.weight", "hidden_size")
PROJECTION_BIAS = Rule("linear_proj.bias", "o_proj.bias", "hidden_size", when="attention_bias")
ATTENTION = attention(qkv("weight"), qkv("bias", when="attention_bias"), PROJECTION, PROJECTION_BIAS)
MLP = gated_mlp("mlp.", "intermediate_size")
