"""The built-in tables, by config.json's model_type."""

from collections.abc import Mapping
from typing import Any

from mindformers_ckpt.convert.families.common import Family
from mindformers_ckpt.convert.families.deepseek_v3 import DEEPSEEK_V3
from mindformers_ckpt.convert.families.deepseek_v4 import DEEPSEEK_V4
from mindformers_ckpt.convert.families.deepseek_v32 import DEEPSEEK_V32
from mindformers_ckpt.convert.families.glm4_moe import GLM4_MOE
from mindformers_ckpt.convert.families.llama import LLAMA
from mindformers_ckpt.convert.families.mistral import MISTRAL, MIXTRAL
from mindformers_ckpt.convert.families.qwen2 import QWEN2
from mindformers_ckpt.convert.families.qwen3 import QWEN3
from mindformers_ckpt.convert.families.qwen3_moe import QWEN3_MOE
from mindformers_ckpt.convert.tables.model_config import text_values

FAMILIES = {
    "llama": LLAMA,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v32": DEEPSEEK_V32,
    "deepseek_v4": DEEPSEEK_V4,
    "kimi_k2": DEEPSEEK_V3,
    "glm4_moe": GLM4_MOE,
}


def family_named(name: object) -> Family | None:
    return FAMILIES.get(str(name).strip().lower().replace("-", "_"))


def family_of(config: Mapping[str, Any]) -> Family | None:
    """The family of the language model that a config.json describes."""
    return family_named(text_values(config).get("model_type"))
