"""Which tensors a change of precision applies to."""

import re

import numpy as np

from mindformers_ckpt.errors import InvalidArgumentError, MismatchError, unknown_name
from mindformers_ckpt.layout.dtypes import DTYPES
from mindformers_ckpt.planning.reads import Request
from mindformers_ckpt.storage.source import Source

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# Rounding these changes which experts a token goes to.
_ROUTER_STATE = re.compile(r"(^|\.)(expert_bias|e_score_correction_bias|router\.weight|mlp\.gate\.weight)$")
_FLOAT16_INFINITY = 0x7C00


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


def check_range(source: Source, request: Request) -> None:
    """After a request has been filled: a finite weight must not have become infinite in float16."""
    if request.out.dtype != np.float16 or source.tensors[request.name].dtype == "float16":
        return
    infinite = request.out.view(np.uint16) & 0x7FFF == _FLOAT16_INFINITY
    if infinite.any():
        exact = np.empty(request.box.shape, np.float64)
        source.fill([Request(request.name, request.box, exact)])
        if np.isfinite(exact[infinite]).any():
            raise MismatchError(f"{request.name!r} has values that are too large for float16; use bfloat16")
