"""The built-in tables, by config.json's model_type."""

from mindformers_ckpt.convert.families.deepseek_v3 import DEEPSEEK_V3
from mindformers_ckpt.convert.families.llama import LLAMA
from mindformers_ckpt.convert.families.qwen2 import QWEN2
from mindformers_ckpt.convert.families.qwen3 import QWEN3
from mindformers_ckpt.convert.families.qwen3_moe import QWEN3_MOE

FAMILIES = {"llama": LLAMA, "qwen2": QWEN2, "qwen3": QWEN3, "qwen3_moe": QWEN3_MOE, "deepseek_v3": DEEPSEEK_V3}
