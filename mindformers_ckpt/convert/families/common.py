"""The pieces that decoder-only families share. Names are MindFormers' PyNative ones."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from mindformers_ckpt.convert.rules import Rule, listed
from mindformers_ckpt.convert.tables.model_config import Defaults


class Family(NamedTuple):
    rules: list[Rule]
    defaults: Defaults
    # Replacements, in order, that turn a name in a published folder into the one that transformers has in memory.
    # A `^` stands for the start of the name.
    in_memory: tuple[tuple[str, str], ...] = ()

    def name_in_memory(self, name: str) -> str:
        name = f"^{name}"
        for old, new in self.in_memory:
            name = name.replace(old, new)
        return name[1:]


EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
HF_HEAD = "lm_head.weight"
HF_LAYER = "model.layers.{layer}."
# After this mark, a rule's Hugging Face name says how its tensor is derived from the stored one. See `forms.py`.
DERIVED = "|"
MLP_PARTS = ("gate_proj", "up_proj", "down_proj")
NUMBERED_MLP_PARTS = ("w1", "w3", "w2")
NUMBERED_TO_NAMED = tuple((f".{old}.", f".{new}.") for old, new in zip(NUMBERED_MLP_PARTS, MLP_PARTS, strict=True))

DEFAULTS: Defaults = {
    "head_dim": lambda config: config.size("hidden_size") // config.size("num_attention_heads"),
    "num_key_value_heads": lambda config: config.size("num_attention_heads"),
}


def unless_stated(key: str, value: int) -> Defaults:
    """transformers' value for a key that the file leaves out. Null still means what it does in other families."""
    if_null = DEFAULTS.get(key, lambda _: None)
    return {key: lambda config: if_null(config) if config.states(key) else value}


def usual_sizes(vocab_size: int, intermediate_size: int) -> Defaults:
    """transformers' sizes for a dense model. A `text_config`, as in Llava 1.5, may state only those that differ."""
    sizes = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
    sizes |= {"vocab_size": vocab_size, "intermediate_size": intermediate_size}
    return {**DEFAULTS, **{key: unless_stated(key, size)[key] for key, size in sizes.items()}}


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
    parts = tuple(f"{part}_proj.{kind}" for part in "qkv")
    return Rule(f"linear_qkv.{kind}", parts, rows, "kv_groups", when=when, columns=_inputs(kind, "hidden_size"))


def vector(name: str, hf: str, rows: str, when: str | None = None) -> Rule:
    return Rule(name, hf, rows, when=when, columns=())


def vocabulary(name: str, hf: str, **options: Any) -> Rule:
    return Rule(name, hf, "vocab_size", vocabulary=True, columns="hidden_size", **options)


def _inputs(kind: str, size: str) -> tuple[str, ...]:
    return (size,) if kind == "weight" else ()


def gated_mlp(prefix: str, width: str, kind: str = "weight", when: str | None = None) -> list[Rule]:
    gate_up = (f"gate_proj.{kind}", f"up_proj.{kind}")
    rules = [
        Rule(f"linear_fc1.{kind}", gate_up, (width, width), "alternate", columns=_inputs(kind, "hidden_size")),
        Rule(f"linear_fc2.{kind}", f"down_proj.{kind}", "hidden_size", columns=_inputs(kind, width)),
    ]
    return under(prefix, prefix, rules, when=when)


def routed_experts(
    count: str, width: str = "moe_intermediate_size", hf_block: str = "mlp.", parts: tuple[str, ...] = MLP_PARTS
) -> list[Rule]:
    gate, up, down = (f"{{expert}}.{part}.weight" for part in parts)
    stacks = [
        Rule("weight1", (gate, up), (width, width), columns="hidden_size"),
        Rule("weight2", down, "hidden_size", columns=width),
    ]
    return [
        Rule("mlp.router.weight", f"{hf_block}gate.weight", count, columns="hidden_size"),
        *under("mlp.experts.", f"{hf_block}experts.", stacks, transpose=True, experts=count),
    ]


OUTER = [
    vocabulary(EMBEDDING, "model.embed_tokens.weight"),
    vector("decoder.final_layernorm.weight", "model.norm.weight", "hidden_size"),
    vocabulary(HEAD, HF_HEAD, when="not tie_word_embeddings"),
    vocabulary(HEAD, HF_HEAD, when="tie_word_embeddings", tied_to=EMBEDDING),
]
NORMS = [
    vector("input_layernorm.weight", "input_layernorm.weight", "hidden_size"),
    vector("pre_mlp_layernorm.weight", "post_attention_layernorm.weight", "hidden_size"),
]
PROJECTION = Rule("linear_proj.weight", "o_proj.weight", "hidden_size", columns="num_attention_heads * head_dim")
PROJECTION_BIAS = vector("linear_proj.bias", "o_proj.bias", "hidden_size", when="attention_bias")
ATTENTION = attention(qkv("weight"), qkv("bias", when="attention_bias"), PROJECTION, PROJECTION_BIAS)
MLP = gated_mlp("mlp.", "intermediate_size")
