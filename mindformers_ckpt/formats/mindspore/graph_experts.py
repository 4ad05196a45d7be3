"""MindFormers' mixtures of experts, which graph mode stores in other forms than PyNative does.

Graph mode stacks a layer's experts in one matrix, keeps the router's bias elsewhere, and may hold the two down
projections of latent attention apart. The values are the same, so they are read in PyNative's forms. Optimizer state
changes as its weight does.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from mindformers_ckpt.formats.source import TensorInfo
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.reads import Request

_EXPERTS = re.compile(r"(?:\w+\.)?((?:decoder|mtp)\.layers\..*\.mlp)\.experts\.weight[12]")
_RENAMED = {
    ".mlp.router.expert_bias": ".mlp.expert_bias",
    ".self_attention.linear_q_up_proj.weight": ".self_attention.linear_qb.weight",
    ".self_attention.linear_kv_up_proj.weight": ".self_attention.linear_kvb.weight",
    ".self_attention.kv_layernorm.weight": ".self_attention.k_layernorm.weight",
}
_KEYS_AND_VALUES, _JOINED = ".linear_kv_down_proj.weight", ".linear_qkv.weight"
_QUERIES = (".linear_q_down_proj.weight", ".linear_q_proj.weight")  # with a low rank, and without
_COUNTERS = (".mlp.router.expert_load", ".mlp.router.fi_accu")  # of one step's tokens


class Form(NamedTuple):
    """A tensor as PyNative has it, and the stored ones whose rows make it up, in turn."""

    info: TensorInfo
    parts: dict[str, TensorInfo]

    def as_stored(self, request: Request) -> Iterator[Request]:
        box, first_row = request.box, 0
        for name, part in self.parts.items():
            if len(part.shape) < len(self.info.shape):
                for number, out in enumerate(request.out):
                    row = (box.offset[0] + number) * self.info.shape[1] + box.offset[1]
                    yield Request(name, Box((row, box.offset[2]), box.shape[1:]), out)
            elif len(self.parts) == 1:
                yield Request(name, box, request.out)
            elif overlap := box.intersect(box.along(0, first_row, part.shape[0])):
                yield request.part(overlap, name, overlap.along(0, overlap.offset[0] - first_row, overlap.shape[0]))
            first_row += sum(part.shape[:1])


def pynative_forms(stored: Mapping[str, TensorInfo]) -> dict[str, Form]:
    """Every tensor to offer. Unless experts show that this is such a model in graph mode, nothing changes."""
    stacked = {name: unstacked for name in stored if (unstacked := _unstacked(name, stored))}
    forms = {name: Form(stacked.get(name, info), {name: info}) for name, info in stored.items()}
    for name in stored if stacked else ():
        if name.endswith(_COUNTERS):
            del forms[name]
        for old, new in _RENAMED.items():
            if name.endswith(old) and (renamed := name.removesuffix(old) + new) not in stored:
                forms[renamed] = forms.pop(name)
        if name.endswith(_KEYS_AND_VALUES):
            _join(forms, name.removesuffix(_KEYS_AND_VALUES))
    return forms


def _unstacked(name: str, stored: Mapping[str, TensorInfo]) -> TensorInfo | None:
    found, info = _EXPERTS.fullmatch(name), stored[name]
    router = stored.get(f"{found[1]}.router.weight") if found else None
    if router is None or not len(info.shape) == len(router.shape) == 2:
        return None
    (rows, columns), experts = info.shape, router.shape[0]
    return replace(info, shape=(experts, rows // experts, columns)) if experts and not rows % experts else None


def _join(forms: dict[str, Form], attention: str) -> None:
    names = [attention + end for end in (*_QUERIES, _KEYS_AND_VALUES) if attention + end in forms]
    parts = {name: forms[name].info for name in names}
    kinds = {(info.dtype, info.shape[1:]) for info in parts.values()}
    first, last = parts[names[0]], parts[names[-1]]
    if len(parts) == 2 and len(kinds) == 1 and len(first.shape) == 2 and attention + _JOINED not in forms:
        forms[attention + _JOINED] = Form(replace(first, shape=(first.shape[0] + last.shape[0], first.shape[1])), parts)
        for name in names:
            del forms[name]
