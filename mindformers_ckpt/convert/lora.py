"""A checkpoint with LoRA adapters, seen with each adapter added to its weight."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from mindformers_ckpt.convert.adapters.options import LoraOptions
from mindformers_ckpt.convert.tables.links import fused_parts
from mindformers_ckpt.convert.view import SLAB_ELEMENTS, Derived, View, temporary
from mindformers_ckpt.convert.wrappers import ModelNames, adapted_weight
from mindformers_ckpt.convert.wrappers import is_adapter as is_adapter
from mindformers_ckpt.errors import MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.packing import Packing
from mindformers_ckpt.layout.reads import Request
from mindformers_ckpt.layout.shard import MODEL

# These models' layers store their weights as (in, out), which PEFT calls `fan_in_fan_out`.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = (".c_attn.weight", ".q_attn.weight", ".c_proj.weight", ".c_fc.weight")


def adapters(source: Source) -> dict[str, tuple[str, str]]:
    """By weight, the factors whose product is added to it, left one first. The names are plain ones.

    A linear layer `L.weight` gets `L.lora_b @ L.lora_a`. Experts `W` are stored transposed, and get
    `W_lora_a @ W_lora_b`. An embedding gets the transpose of `L.lora_embedding_b @ L.lora_embedding_a`.
    """
    found: dict[str, tuple[str, str]] = {}
    for name, info in source.tensors.items():
        if info.role == MODEL and (weight := adapted_weight(name)) and not name.endswith(".lora_magnitude"):
            a, b = name[:-1] + "a", name[:-1] + "b"
            found[weight] = (a, b) if name.endswith("_lora_", 0, -1) else (b, a)
    return found


def refuse_other_adapters(source: Source) -> None:
    """Tensors such as DoRA's magnitudes show that a layer is not plain LoRA, even where no config says so."""
    weights = (name for name, info in source.tensors.items() if info.role == MODEL)
    if others := [name for name in weights if ".lora_" in name and (not adapted_weight(name) or "magn" in name)]:
        raise UnsupportedFormatError(
            f"{source.path} has {some_of(others, 3)}, so its adapters are not a scaled product of two factors. Merge "
            "them in the model, and save that.",
            file=source.path,
        )


def refuse_lost_adapters(source: Source, model: ModelNames, *, can_merge: bool) -> None:
    """A layer that is loaded without its adapter computes something else."""
    factors = (name for weight, pair in adapters(source).items() if model.has(weight) for name in pair)
    if lost := [name for name in factors if not model.has(name) and model.selects(model.renamed(name))]:
        raise MismatchError(
            f"{source.path} has the adapters {some_of(lost, 3)}, for which the model has no place. Give it adapters on "
            f"the same layers, {'or none at all, which merges them, ' * can_merge}or leave them out with `exclude`.",
            file=source.path,
            tensor=lost[0],
        )


def is_transposed(weight: str, options: LoraOptions, config: Mapping[str, Any]) -> bool:
    """Whether a linear layer's weight is stored as (in, out). PEFT goes by the layer, whatever its option says."""
    if config.get("model_type") in _CONV1D_MODELS:
        return f".{weight}".endswith(_CONV1D_LAYERS)
    return bool(options.fan_in_fan_out)


class MergedLora(View):
    """`known_as` gives the names that the patterns in `options` know weights by, where those are others."""

    def __init__(
        self, inner: Source, options: LoraOptions, config: Mapping[str, Any], known_as: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(inner)
        refuse_other_adapters(inner)
        self._factors = adapters(inner)
        self._transposed = {
            name
            for name, (left, _) in self._factors.items()
            if left.endswith(".lora_embedding_b") or (left.endswith(".lora_b") and is_transposed(name, options, config))
        }
        self.tensors: dict[str, TensorInfo] = {name: as_plain(info) for name, info in inner.tensors.items()}
        for name, factors in self._factors.items():
            self._check(name, *factors)
            for factor in factors:
                del self.tensors[factor]
        known = {name: (known_as or {}).get(name, name) for name in self._factors}
        scales = options.scales({known[n]: inner.tensors[pair[0]].plain_shape[-1] for n, pair in self._factors.items()})
        self._scales = {name: scales[known[name]] for name in self._factors}
        self.differing = inner.differing.union(n for n, pair in self._factors.items() if inner.differing & set(pair))

    def restate(self, request: Request) -> Iterator[Request | Derived]:
        if request.name not in self._factors:
            yield request
            return
        left, right = self._factors[request.name]
        rank = self.inner.tensors[left].plain_shape[-1]
        is_turned = request.name in self._transposed
        for slab in request.box.slabs(SLAB_ELEMENTS):
            last = len(slab.shape) - 1
            turned = Box(slab.offset[::-1], slab.shape[::-1]) if is_turned else slab
            boxes = {request.name: slab, left: turned.along(last, 0, rank), right: turned.along(last - 1, 0, rank)}
            inputs = [temporary(name, box, np.float32) for name, box in boxes.items()]
            yield Derived(inputs, partial(_merge, request.part(slab), self._scales[request.name], is_turned))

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
        shape, rank = weight.shape[:: -1 if name in self._transposed else 1], first.shape[-1:]
        expected = shape[:-1] + rank, shape[:-2] + rank + shape[-1:]
        if len(shape) < 2 or 0 in rank or (first.shape, second.shape) != expected:
            raise MismatchError(
                f"{left!r} {first.shape} times {right!r} {second.shape} is not {name!r} {shape}"
                + ", as transposed for an embedding or by fan_in_fan_out" * (name in self._transposed),
                tensor=name,
            )
        if fused_parts(weight.packing) != (fused_parts(first.packing) or fused_parts(second.packing)):
            raise MismatchError(
                f"of {name!r} and its adapter, only one was saved with mark_fused, so their rows do not correspond",
                tensor=name,
            )


def as_plain(info: TensorInfo) -> TensorInfo:
    """Describe a tensor without its repeats and padding, but with the parts that it is made of."""
    packing = info.packing and Packing(info.packing.dim, info.packing.parts, info.packing.heads, 1)
    return TensorInfo(info.dtype, info.plain_shape, info.role, packing)


def _merge(request: Request, scale: float, is_turned: bool, weight: Array, left: Array, right: Array) -> None:
    product = right.T @ left.T if is_turned else left @ right
    copy_values(request.name, request.out, weight + product * np.float32(scale))
