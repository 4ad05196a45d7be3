"""Tiny `transformers` models with seeded weights."""

from copy import deepcopy

import torch
import transformers
from safetensors.torch import load_file

from tests.runtimes.pytorch.models import assert_same

_SIZES = {
    "vocab_size": 61,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0]}
CONFIGS = {
    "tied llama": ("llama", {**_SIZES, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", _SIZES),
    "stacked experts": ("qwen3_moe", _SIZES | _EXPERTS),
    "a family with no table": ("gpt2", {"vocab_size": 61, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8}),
}


_SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _SMALL | {"image_size": 8, "patch_size": 4}
OTHER_KINDS = {
    "BertForMaskedLM": _SMALL | {"vocab_size": 61},
    "T5ForConditionalGeneration": {"vocab_size": 61, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1},
    "ViTForImageClassification": _VISION,
    "GPTNeoXForCausalLM": _SMALL | {"vocab_size": 61},
    "MixtralForCausalLM": _SIZES | {"num_local_experts": 3},
    "GraniteMoeForCausalLM": _SIZES | {"num_local_experts": 3},
    "LlavaForConditionalGeneration": {"text_config": _SIZES, "vision_config": _VISION},
    "Gemma3ForConditionalGeneration": {"text_config": _SIZES, "vision_config": _VISION, "mm_tokens_per_image": 4},
}


def build_other(kind, seed, sizes=None):
    torch.manual_seed(seed)
    model_class = getattr(transformers, kind)
    return model_class(model_class.config_class(**deepcopy(sizes or OTHER_KINDS[kind])))


def build(kind, seed=0, **changes):
    torch.manual_seed(seed)
    model_type, sizes = CONFIGS[kind]
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes | changes)
    )


def assert_same_folder(actual, expected):
    assert_same(*(load_file(folder / "model.safetensors") for folder in (actual, expected)))


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.tensor([[3, 17, 42, 9, 5]])).logits
