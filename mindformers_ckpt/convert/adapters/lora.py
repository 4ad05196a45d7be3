"""A checkpoint with LoRA adapters, seen with each adapter added to its weight."""

from collections.abc import Iterator, Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from mindformers_ckpt.convert.adapters.options import LoraOptions
from mindformers_ckpt.convert.adapters.tokens import with_trained_tokens
from mindformers_ckpt.convert.tables.links import fused_parts
from mindformers_ckpt.convert.view import SLAB_ELEMENTS, Derived, View, as_plain, temporary
from mindformers_ckpt.convert.wrappers import MAGNITUDE, ModelNames, adapted_weight
from mindformers_ckpt.errors import MismatchError, UnsupportedFormatError, some_of
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import Array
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
        if info.role == MODEL and (weight := adapted_weight(name)) and not name.endswith(MAGNITUDE):
            a, b = name[:-1] + "a", name[:-1] + "b"
            found[weight] = (a, b) if name.endswith("_lora_", 0, -1) else (b, a)
    return found


def refuse_other_adapters(source: Source) -> None:
    """Tensors such as AdaLoRA's `lora_E` show that a layer is neither LoRA nor DoRA, even where no config says so."""
    weights = (name for name, info in source.tensors.items() if info.role == MODEL)
    if others := [name for name in weights if ".lora_" in name and not adapted_weight(name)]:
        raise UnsupportedFormatError(
            f"{source.path} has {some_of(others, 3)}, so its adapters are not a scaled product of two factors. Merge "
            "them in the model, and save that.",
            file=source.path,
        )


def refuse_lost_adapters(source: Source, model: ModelNames, *, can_merge: bool) -> None:
    """A layer that is loaded without its adapter computes something else."""
    factors = (name for name in source.tensors if (weight := adapted_weight(name)) and model.has(weight))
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
    """A DoRA layer also scales each output of the sum, so that its weights have the length that was trained.

    `known_as` gives the names that the patterns in `options` know weights by, where those are others.
    """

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
        self._convolutions = {name for name, (left, _) in self._factors.items() if self._is_pointwise(left)}
        self._dora = {name for name in self._factors if options.use_dora or magnitude_of(name) in inner.tensors}
        self._gains: dict[str, Array] = {}
        self.differing = inner.differing
        for name, factors in self._factors.items():
            parts = [*factors, magnitude_of(name)] if name in self._dora else [*factors]
            self._check(name, parts)
            for part in parts:
                del self.tensors[part]
            if inner.differing.intersection(parts):
                self.differing |= {name}
        known = {name: (known_as or {}).get(name, name) for name in self._factors}
        scales = options.scales({known[name]: self._rank(name) for name in self._factors})
        self._scales = {name: scales[known[name]] for name in self._factors}

    def restate(self, request: Request) -> Iterator[Request | Derived]:
        if request.name not in self._factors:
            yield request
            return
        gains = self._gains_of(request.name) if request.name in self._dora else None
        for slab in request.box.slabs(SLAB_ELEMENTS):
            yield Derived(self._inputs(request.name, slab), partial(self._finish, request.part(slab), gains))

    def _is_pointwise(self, left: str) -> bool:
        """A convolution's adapter has the kernel in its first factor, and a kernel of one element in its second."""
        return left.endswith(".lora_b") and left in self.tensors and set(self.tensors[left].shape[2:]) == {1}

    def _rank(self, name: str) -> int:
        return self.inner.tensors[self._factors[name][0]].plain_shape[1 if name in self._convolutions else -1]

    def _inputs(self, name: str, slab: Box) -> list[Request]:
        """Requests for a slab of the weight, and for the parts of the factors that are added to it."""
        left, right = self._factors[name]
        rank, last = self._rank(name), len(slab.shape) - 1
        if name in self._convolutions:
            left_box = Box.whole(self.inner.tensors[left].plain_shape).along(0, slab.offset[0], slab.shape[0])
            right_box = slab.along(0, 0, rank)
        else:
            turned = Box(slab.offset[::-1], slab.shape[::-1]) if name in self._transposed else slab
            left_box, right_box = turned.along(last, 0, rank), turned.along(last - 1, 0, rank)
        return [temporary(one, box, np.float32) for one, box in {name: slab, left: left_box, right: right_box}.items()]

    def _sum(self, name: str, weight: Array, left: Array, right: Array) -> Array:
        if name in self._convolutions:
            product = np.tensordot(left.reshape(left.shape[:2]), right, axes=1)
        else:
            product = right.T @ left.T if name in self._transposed else left @ right
        total: Array = weight + product * np.float32(self._scales[name])
        return total

    def _finish(self, request: Request, gains: Array | None, *inputs: Array) -> None:
        total = self._sum(request.name, *inputs)
        if gains is not None:
            total *= np.broadcast_to(gains, self.tensors[request.name].shape)[request.box.slices]
        copy_values(request.name, request.out, total)

    def _output_dim(self, name: str) -> int:
        return int(name in self._transposed)

    def _gains_of(self, name: str) -> Array:
        """Each output's trained length over the length that it has. This takes a first pass over the whole weight."""
        if name not in self._gains:
            shape, dim = self.tensors[name].shape, self._output_dim(name)
            others = tuple(other for other in range(len(shape)) if other != dim)
            squares = np.zeros(shape[dim], np.float64)
            for slab in Box.whole(shape).slabs(SLAB_ELEMENTS):
                inputs = self._inputs(name, slab)
                self.inner.fill(stored for request in inputs for stored in self.inner.as_stored(request))
                total = self._sum(name, *(request.out for request in inputs))
                squares[slab.slices[dim]] += np.square(total).sum(others, np.float64)
            magnitudes = self.inner.read(magnitude_of(name)).astype(np.float64).reshape(-1)
            self._gains[name] = np.expand_dims((magnitudes / np.sqrt(squares)).astype(np.float32), others)
        return self._gains[name]

    def _check(self, name: str, parts: list[str]) -> None:
        for needed in (name, *parts):
            if needed not in self.tensors:
                raise MismatchError(
                    f"{self.path} has an adapter for {name!r}, but lacks {needed!r}"
                    + "; pass the weights that it was trained on as `base`" * (needed == name),
                    file=self.path,
                    tensor=name,
                )
        left, right = parts[:2]
        weight, first, second = (self.tensors[key] for key in (name, left, right))
        shape = weight.shape[:: -1 if name in self._transposed else 1]
        if name in self._convolutions:
            rank = first.shape[1:2]
            expected = shape[:1] + rank + (1,) * (len(shape) - 2), rank + shape[1:]
        else:
            rank = first.shape[-1:]
            expected = shape[:-1] + rank, shape[:-2] + rank + shape[-1:]
        if len(shape) < 2 or 0 in rank or (first.shape, second.shape) != expected:
            raise MismatchError(
                f"{left!r} {first.shape} times {right!r} {second.shape} is not {name!r} {shape}"
                + ", as transposed for an embedding or by fan_in_fan_out" * (name in self._transposed),
                tensor=name,
            )
        marks = [fused_parts(self.tensors[part].packing) for part in parts]
        if fused_parts(weight.packing) != (marks[0] or marks[1]) or any(one != marks[0] for one in marks[2:]):
            raise MismatchError(
                f"of {name!r} and its adapter, only one was saved with mark_fused, so their rows do not correspond",
                tensor=name,
            )
        if name in self._dora and prod(self.tensors[parts[2]].shape) != shape[0]:
            raise MismatchError(f"{parts[2]!r} does not have one value for each output of {name!r}", tensor=name)


def merged_adapters(
    source: Source, options: LoraOptions, config: Mapping[str, Any], known_as: Mapping[str, str] | None = None
) -> Source:
    """The weights that compute, with no adapter, what `source` computes with its own. The names are plain ones."""
    return MergedLora(with_trained_tokens(source, options), options, config, known_as)


def magnitude_of(weight: str) -> str:
    return weight.removesuffix(".weight") + MAGNITUDE
