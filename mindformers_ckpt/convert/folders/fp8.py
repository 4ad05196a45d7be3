"""FP8 and FP4 weights with one scale for each block, as DeepSeek and others publish them, seen as plain floats."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Annotated, Any, NamedTuple

import ml_dtypes
import msgspec
import numpy as np
from msgspec import Meta, Struct

from mindformers_ckpt.convert.tables.model_config import text_values
from mindformers_ckpt.convert.view import SLAB_ELEMENTS, Derived, View, temporary
from mindformers_ckpt.errors import MismatchError, UnsupportedFormatError
from mindformers_ckpt.formats.huggingface import CONFIG, DTYPE_KEYS, MODEL_DTYPES, QUANTIZATION
from mindformers_ckpt.formats.source import Source, TensorInfo
from mindformers_ckpt.layout.box import Box, Shape
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import DTYPES, Array
from mindformers_ckpt.layout.reads import Request

_FP8 = ("float8_e4m3fn", "float8_e5m2")
_FP4_PAIRS = ("int8", "uint8")  # each byte holds two values, the first in its low bits
_FP4_BLOCK = (1, 32)
_EXPONENTS = ("float8_e8m0fnu", "uint8")  # of scales that are powers of two
_Positive = Annotated[int, Meta(ge=1, lt=1 << 31)]


class _Quantization(Struct):
    quant_method: str = "fp8"
    weight_block_size: tuple[_Positive, _Positive] = (128, 128)


class _Scaling(NamedTuple):
    scales: str  # the name of their tensor
    block: Shape
    per_byte: int  # values


def dequantised(source: Source, config: Mapping[str, Any]) -> Source:
    config = text_values(config)
    scales = {name: found for name in source.tensors if (found := _scales_of(name, source.tensors))}
    if not config.get(QUANTIZATION) and not scales:
        return source
    refusal = f"{source.path} is quantised in a way that cannot be read; only FP8 and FP4 with block scales can"
    try:
        scheme = msgspec.convert(config.get(QUANTIZATION) or {}, _Quantization, strict=False)
    except msgspec.ValidationError as error:
        raise UnsupportedFormatError(f"{refusal} ({QUANTIZATION} in {CONFIG}: {error})") from None
    if scheme.quant_method.lower() != "fp8":
        raise UnsupportedFormatError(f"{refusal} (its quant_method is {scheme.quant_method!r})")
    stated = (str(config.get(key)).lower() for key in DTYPE_KEYS)
    dtype = next((name for name in stated if name in MODEL_DTYPES), "bfloat16")
    return _Dequantised(source, scales, scheme.weight_block_size, dtype)


def _scales_of(name: str, tensors: Mapping[str, TensorInfo]) -> str | None:
    """DeepSeek-V4 calls the scales of `L.weight` `L.scale`, and all others call them `L.weight_scale_inv`."""
    if tensors[name].dtype not in _FP8 + _FP4_PAIRS:
        return None
    spellings = [f"{name}_scale_inv"] + [f"{name.removesuffix('weight')}scale"] * name.endswith(".weight")
    return next((spelling for spelling in spellings if spelling in tensors), None)


class _Dequantised(View):
    def __init__(self, inner: Source, scales: Mapping[str, str], fp8_block: Shape, dtype: str) -> None:
        super().__init__(inner)
        self._scalings: dict[str, _Scaling] = {}
        self.tensors: dict[str, TensorInfo] = dict(inner.tensors)
        for name, info in inner.tensors.items():
            if name in scales:
                block, per_byte = (fp8_block, 1) if info.dtype in _FP8 else (_FP4_BLOCK, 2)
                shape = (*info.shape[:-1], *(length * per_byte for length in info.shape[-1:]))
                block = (1,) * (len(shape) - 2) + block  # each of several stacked experts has its own scales
                found = self.tensors.pop(scales[name]).shape
                if len(shape) < 2 or found != _blocks_of(Box.whole(shape), block).shape:
                    raise MismatchError(
                        f"{scales[name]!r} in {self.path} has shape {found}, which is not one scale for each "
                        f"{block} block of {shape}",
                        file=self.path,
                    )
                self._scalings[name] = _Scaling(scales[name], block, per_byte)
                self.tensors[name] = TensorInfo(dtype, shape)
            elif info.dtype in _FP8:
                raise MismatchError(
                    f"{name!r} in {self.path} is FP8, but its scales, such as '{name}_scale_inv', are missing",
                    file=self.path,
                    tensor=name,
                )

    def restate(self, request: Request) -> Iterator[Request | Derived]:
        if (scaling := self._scalings.get(request.name)) is None:
            yield request
            return
        byte = (1,) * (len(scaling.block) - 1) + (scaling.per_byte,)
        for slab in request.box.slabs(SLAB_ELEMENTS):
            inputs = [
                temporary(name, _blocks_of(slab, block), DTYPES[self.inner.tensors[name].dtype].numpy)
                for name, block in ((request.name, byte), (scaling.scales, scaling.block))
            ]
            yield Derived(inputs, partial(_scale, request.part(slab), scaling))


def _blocks_of(box: Box, block: Shape) -> Box:
    """The blocks that a box touches."""
    first = [start // size for start, size in zip(box.offset, block, strict=True)]
    ends = [-(-(start + length) // size) for start, length, size in zip(*box, block, strict=True)]
    return Box(tuple(first), tuple(end - start for start, end in zip(first, ends, strict=True)))


@cache
def _values_by_byte(dtype: str) -> Array:
    """The one or two values that each byte stands for. Looking them up is several times quicker than a cast."""
    codes = np.arange(256, dtype=np.uint8)
    if dtype in _FP4_PAIRS:
        values = np.stack([codes & 15, codes >> 4], axis=1).view(ml_dtypes.float4_e2m1fn)
    else:
        values = codes.view(DTYPES[dtype].numpy)
    return np.asarray(values, np.float32)


def _scale(request: Request, scaling: _Scaling, codes: Array, scales: Array) -> None:
    values = _values_by_byte(codes.dtype.name).take(codes.view(np.uint8), axis=0).reshape(*codes.shape[:-1], -1)
    first = request.box.offset[-1] % scaling.per_byte
    values = values[..., first : first + request.box.shape[-1]]
    if scales.dtype.name in _EXPONENTS:
        scales = scales.view(ml_dtypes.float8_e8m0fnu)
    scales = scales.astype(np.float32)
    for dim, start, length, size in reversed(list(zip(range(values.ndim), *request.box, scaling.block, strict=True))):
        if size > 1:
            scales = scales.take(np.arange(start, start + length) // size - start // size, axis=dim)
    values *= scales
    copy_values(request.name, request.out, values)
