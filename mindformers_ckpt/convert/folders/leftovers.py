"""The tensors of a folder that a model may do without: derived ones, heads, and parts that it does not have."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from mindformers_ckpt.convert.tables.table import NOT_WEIGHTS
from mindformers_ckpt.layout.box import Shape
from mindformers_ckpt.layout.names import leaf

_DERIVED = NOT_WEIGHTS | {
    *("position_ids", "token_type_ids", "masked_bias", "cos_cached", "sin_cached", "original_inv_freq"),
    *("causal_mask", "_float_tensor", "_extra_state"),
}
_NEVER_USED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"  # in the first T5 models
_NUMBERED = re.compile(r"(.*?)\.(\d+)\.")


def is_leftover(name: str, shape: Shape, config: Mapping[str, Any]) -> bool:
    """Whether transformers works the tensor out for itself, or ignores it."""
    is_mask = leaf(name) == "bias" and len(shape) == 4 and shape[:2] == (1, 1) and shape[2] == shape[3]
    if is_mask or leaf(name) in _DERIVED or name == _NEVER_USED:
        return True
    layers = config.get("num_hidden_layers") if config.get("num_nextn_predict_layers") else None
    found = _NUMBERED.match(name) if isinstance(layers, int) else None
    return bool(found and layers and int(found[2]) >= layers)  # a layer for multi-token prediction


def other_heads(names: Collection[str], ruled: Iterable[str]) -> list[str]:
    """The tensors that lie outside everything that a table describes, such as a reward model's `score.weight`."""
    inner = {part for name in ruled for part in (name.split(".")[0], name.removeprefix("model.").split(".")[0])}
    heads = [name for name in names if name.split(".")[0] not in inner]
    return heads if len(heads) < len(names) else []  # all of them lie under a prefix instead


def section_of(name: str) -> str:
    """The stack of numbered layers that a tensor is in, or else its module."""
    found = _NUMBERED.match(name)
    return found[1] if found else name.rpartition(".")[0] or name


def unused_sections(unused: Iterable[str], used: Iterable[str]) -> list[str]:
    """The parts of a folder that a model lacks altogether, such as a pooler or a vision tower."""
    return sorted(set(map(section_of, unused)).difference(map(section_of, used)))
