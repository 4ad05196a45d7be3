"""Tokens that were added or trained under PEFT, seen in their places among the base's."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from mindformers_ckpt.convert.adapters.options import LoraOptions
from mindformers_ckpt.convert.view import Derived, View, as_plain, temporary
from mindformers_ckpt.convert.wrappers import TOKENS
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.box import Box
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.layout.reads import Request


def with_trained_tokens(source: Source, options: LoraOptions) -> Source:
    """The names are plain ones: `L.trainable_tokens_delta` holds some of the rows of `L.weight`."""
    layers = [name.removesuffix(TOKENS) for name in source.tensors if name.endswith(TOKENS)]
    return _TrainedTokens(source, layers, options) if layers else source


class _TrainedTokens(View):
    def __init__(self, inner: Source, layers: list[str], options: LoraOptions) -> None:
        super().__init__(inner)
        self.tensors: dict[str, TensorInfo] = {name: as_plain(info) for name, info in inner.tensors.items()}
        self._rows = {f"{layer}.weight": self._rows_of(layer, options) for layer in layers}
        for layer in layers:
            del self.tensors[layer + TOKENS]
        self.differing = inner.differing.union(f"{one}.weight" for one in layers if one + TOKENS in inner.differing)

    def restate(self, request: Request) -> Iterator[Request | Derived]:
        yield request
        if request.name in self._rows:
            rows = self._rows[request.name]
            trained = request.name.removesuffix(".weight") + TOKENS
            read = temporary(trained, request.box.along(0, 0, len(rows)), np.float32)
            yield Derived([read], partial(_replace_rows, request, rows))

    def _rows_of(self, layer: str, options: LoraOptions) -> Array:
        """The option has one list, or one for each layer. A tied head has the list of its embedding."""
        indices = options.trainable_token_indices or []
        if isinstance(indices, dict):
            own = [rows for key, rows in indices.items() if f".{layer}".endswith(f".{key}")]
            lists = own or list(indices.values())
            indices = lists[0] if all(rows == lists[0] for rows in lists) else []
        weight, trained = self.tensors.get(f"{layer}.weight"), self.tensors[layer + TOKENS]
        fits = weight and trained.shape == (len(indices), *weight.shape[1:])
        if not (weight and fits and all(0 <= row < weight.shape[0] for row in indices)):
            raise MismatchError(
                f"{layer + TOKENS!r} {trained.shape} in {self.path} does not fit its weight and the adapter's "
                "trainable_token_indices",
                file=self.path,
            )
        return np.array(indices, np.int64)


class ResizedBias(View):
    """A bias with one value for each token, lengthened with zeros as `resize_token_embeddings` does."""

    def __init__(self, inner: Source, name: str, size: int) -> None:
        super().__init__(inner)
        self._name, info = name, inner.tensors[name]
        self.tensors = {**inner.tensors, name: TensorInfo(info.dtype, (*info.shape[:-1], size))}

    def restate(self, request: Request) -> Iterator[Request]:
        if request.name != self._name:
            yield request
            return
        request.out[...] = 0
        if stored := request.box.intersect(Box.whole(self.inner.tensors[self._name].shape)):
            yield request.part(stored)


def _replace_rows(request: Request, rows: Array, trained: Array) -> None:
    local = rows - request.box.offset[0]
    is_inside = (local >= 0) & (local < request.box.shape[0])
    values = np.empty(trained[is_inside].shape, request.out.dtype)
    copy_values(request.name, values, trained[is_inside])
    request.out[local[is_inside]] = values
