"""Which tensors a change of precision applies to."""

import re

from mindformers_ckpt.errors import InvalidArgumentError, unknown_name
from mindformers_ckpt.layout.dtypes import DTYPES

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# Rounding these changes which experts a token goes to.
_ROUTER_STATE = re.compile(
    r"(^|\.)(expert_bias|e_score_correction_bias|router\.weight|(mlp|ffn|block_sparse_moe)\.gate\.(weight|bias))$"
)
# DeepSeek-V4 computes with these in fp32, and publishes them so.
_MIXING_STATE = re.compile(r"(^|\.)(hc_(attn|ffn|head)_[a-z]+$|(attn_hc|ffn_hc|hc_head)\.|(attn_sink|ape)$)")


def float_dtype(text: str | None) -> str | None:
    if text is None:
        return None
    name = str(text).strip().lower()
    if (name := _SHORT_NAMES.get(name, name)) not in _SHORT_NAMES.values():
        raise InvalidArgumentError(unknown_name("dtype", text, [*_SHORT_NAMES, *_SHORT_NAMES.values()]))
    return name


def cast_dtype(name: str, dtype: str, target: str | None) -> str:
    """Integers, bools, and fp32 state that routes or mixes stay as they are, under either side's names."""
    if target is None or not DTYPES[dtype].is_float:
        return dtype
    if dtype == "float32" and (_ROUTER_STATE.search(name) or _MIXING_STATE.search(name)):
        return dtype
    return target
