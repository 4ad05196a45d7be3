"""Which tensors a change of precision applies to."""

import re

from mindformers_ckpt.errors import InvalidArgumentError, unknown_name
from mindformers_ckpt.layout.dtypes import DTYPES

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# Rounding these changes which experts a token goes to.
_ROUTER_STATE = re.compile(r"(^|\.)(expert_bias|e_score_correction_bias|router\.weight|mlp\.gate\.weight)$")


def float_dtype(text: str | None) -> str | None:
    if text is None:
        return None
    name = str(text).strip().lower()
    if (name := _SHORT_NAMES.get(name, name)) not in _SHORT_NAMES.values():
        raise InvalidArgumentError(unknown_name("dtype", text, [*_SHORT_NAMES, *_SHORT_NAMES.values()]))
    return name


def cast_dtype(name: str, dtype: str, target: str | None) -> str:
    """Integers, bools and fp32 router state stay as they are. `name` is MindFormers' or Hugging Face's."""
    if target is None or not DTYPES[dtype].is_float or (dtype == "float32" and _ROUTER_STATE.search(name)):
        return dtype
    return target
