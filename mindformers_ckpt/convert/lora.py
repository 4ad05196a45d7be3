"""A checkpoint with MindFormers' LoRA adapters, seen with each adapter added to its weight."""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from mindformers_ckpt.convert.links import fused_parts
from mindformers_ckpt.convert.lora_options import LoraOptions
from mindformers_ckpt.convert.view import SLAB_ELEMENTS, Derived, View, temporary
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.layout.shard import MODEL

_FACTOR = re.compile(r"(.+)([._])lora_[ab]")


def is_adapter(name: str) -> bool:
    return _FACTOR.fullmatch(name) is not None


def adapters(source: Source) -> dict[str, tuple[str, str]]:
    """By weight, the factors whose product is added to it, left one first.

    A linear layer `L.weight` gets `L.lora_b @ L.lora_a`. Experts `W` are stored transposed, and get
    `W_lora_a @ W_lora_b`.
    """
    found: dict[str, tuple[str, str]] = {}
    for name, info in source.tensors.items():
        if info.role == MODEL and (match := _FACTOR.fullmatch(name)):
            a, b = name[:-1] + "a", name[:-1] + "b"
            found.update({f"{match[1]}.weight": (b, a)} if match[2] == "." else {match[1]: (a, b)})
    return found


class MergedLora(View):
    def __init__(self, inner: Source, options: LoraOptions) -> None:
        super().__init__(inner)
        self._factors = adapters(inner)
        self.tensors: dict[str, TensorInfo] = {name: as_plain(info) for name, info in inner.tensors.items()}
        for name, factors in self._factors.items():
            self._check(name, *factors)
            for factor in factors:
                del self.tensors[factor]
        self._scales = options.scales(
            {n: inner.tensors[left].plain_shape[-1] for n, (left, _) in self._factors.items()}
        )
        self.differing = inner.differing.union(n for n, pair in self._factors.items() if inner.differing & set(pair))

    def restate(self, request: Request) -> Iterator[Request | Derived]:
        if request.name not in self._factors:
            yield request
            return
        left, right = self._factors[request.name]
        rank = self.inner.tensors[left].plain_shape[-1]
        for slab in request.box.slabs(SLAB_ELEMENTS):
            last = len(slab.shape) - 1
            boxes: dict[str, Box] = {
                request.name: slab,
                left: slab.along(last, 0, rank),
                right: slab.along(last - 1, 0, rank),
            }
            inputs = [temporary(name, box, np.float32) for name, box in boxes.items()]
            yield Derived(inputs, partial(_merge, request.part(slab), self._scales[request.name]))

    def _check(self, name: str, left: str, right: str) -> None:
        for needed in (name, left, right):
            if needed not in self.tensors:
                raise MismatchError(
                    f"{self.path} has an adapter for {name!r}, but lacks {needed!r}"
                    + "; pass the weights that it was trained on as `base`" * (needed == name),
                    file=self.path,
                    tensor=name,
                )
        weight, first, second = (self.tensors[key] for key in (name, left, right))
        shape, rank = weight.shape, first.shape[-1:]
        expected = shape[:-1] + rank, shape[:-2] + rank + shape[-1:]
        if len(shape) < 2 or 0 in rank or (first.shape, second.shape) != expected:
            raise MismatchError(
                f"{left!r} {first.shape} times {right!r} {second.shape} is not {name!r} {shape}", tensor=name
            )
        if fused_parts(weight.packing) != (fused_parts(first.packing) or fused_parts(second.packing)):
            raise MismatchError(
                f"of {name!r} and its adapter, only one was saved with mark_fused, so their rows do not correspond",
                tensor=name,
            )


def as_plain(info: TensorInfo) -> TensorInfo:
    """Still says which parts it is made of."""
    packing = info.packing and Packing(info.packing.dim, info.packing.parts, info.packing.heads, 1)
    return TensorInfo(info.dtype, info.plain_shape, info.role, packing)


def _merge(request: Request, scale: float, weight: Array, left: Array, right: Array) -> None:
    copy_values(request.name, request.out, weight + (left @ right) * np.float32(scale))
