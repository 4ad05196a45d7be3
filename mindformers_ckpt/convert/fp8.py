"""FP8 weights with one scale for each block, as DeepSeek-V3 and Qwen3 publish them, seen as plain floats."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from mindformers_ckpt.convert.view import SLAB_ELEMENTS, Derived, View, temporary
from mindformers_ckpt.errors import MismatchError, UnsupportedFormatError
from mindformers_ckpt.formats.huggingface import CONFIG, DTYPE_KEYS, MODEL_DTYPES, QUANTIZATION
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import DTYPES, Array
from mindformers_ckpt.layout.reads import Request

_SCALE = "_scale_inv"
_Positive = Annotated[int, Meta(ge=1, lt=1 << 31)]


class _Quantization(Struct):
    quant_method: str = "fp8"
    weight_block_size: tuple[_Positive, _Positive] = (128, 128)


def dequantised(source: Source, config: Mapping[str, Any]) -> Source:
    if not config.get(QUANTIZATION) and not any(name.endswith(_SCALE) for name in source.tensors):
        return source
    refusal = f"{source.path} is quantised in a way that cannot be read; only FP8 with block scales can"
    try:
        scheme = msgspec.convert(config.get(QUANTIZATION) or {}, _Quantization, strict=False)
    except msgspec.ValidationError as error:
        raise UnsupportedFormatError(f"{refusal} ({QUANTIZATION} in {CONFIG}: {error})") from None
    if scheme.quant_method.lower() != "fp8":
        raise UnsupportedFormatError(f"{refusal} (its quant_method is {scheme.quant_method!r})")
    stated = (str(config.get(key)).lower() for key in DTYPE_KEYS)
    dtype = next((name for name in stated if name in MODEL_DTYPES), "bfloat16")
    return _Dequantised(source, scheme.weight_block_size, dtype)


class _Dequantised(View):
    def __init__(self, inner: Source, block: Shape, dtype: str) -> None:
        super().__init__(inner)
        self._block = block
        self._scaled = {name for name, info in inner.tensors.items() if info.dtype.startswith("float8")}
        self.tensors: dict[str, TensorInfo] = dict(inner.tensors)
        for name in sorted(self._scaled):
            shape, scales = inner.tensors[name].shape, self.tensors.pop(name + _SCALE, None)
            if scales is None:
                raise MismatchError(
                    f"{name!r} in {self.path} is FP8, but {name + _SCALE!r} is missing", file=self.path, tensor=name
                )
            if len(shape) != 2 or scales.shape != self._blocks_of(Box.whole(shape)).shape:
                raise MismatchError(
                    f"{name + _SCALE!r} in {self.path} has shape {scales.shape}, which is not one scale for each "
                    f"{block} block of {shape}",
                    file=self.path,
                )
            self.tensors[name] = TensorInfo(dtype, shape)

    def restate(self, request: Request) -> Iterator[Request | Derived]:
        if request.name not in self._scaled:
            yield request
            return
        dtype = DTYPES[self.inner.tensors[request.name].dtype].numpy
        for slab in request.box.slabs(SLAB_ELEMENTS):
            scales = temporary(request.name + _SCALE, self._blocks_of(slab), np.float32)
            yield Derived([temporary(request.name, slab, dtype), scales], partial(self._scale, request.part(slab)))

    def _blocks_of(self, box: Box) -> Box:
        first = [start // size for start, size in zip(box.offset, self._block, strict=True)]
        ends = [-(-(start + length) // size) for start, length, size in zip(*box, self._block, strict=True)]
        return Box(tuple(first), tuple(end - start for start, end in zip(first, ends, strict=True)))

    def _scale(self, request: Request, codes: Array, scales: Array) -> None:
        # A table of all 256 values is several times quicker than ml_dtypes' cast.
        values = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32).take(codes.view(np.uint8))
        rows, columns = (
            np.arange(start, start + length) // size - start // size
            for start, length, size in zip(*request.box, self._block, strict=True)
        )
        values *= scales.take(columns, axis=1).take(rows, axis=0)
        copy_values(request.name, request.out, values)
