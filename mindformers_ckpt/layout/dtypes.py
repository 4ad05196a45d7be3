"""The one table of element types: those that safetensors can hold. MindSpore has all of them but E8M0.

Everywhere else a dtype is its NumPy name, such as "bfloat16".
"""

from functools import cache
from math import prod
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]


class DType(NamedTuple):
    numpy: np.dtype[Any]
    safetensors: str
    mindspore: str

    @property
    def is_float(self) -> bool:
        return "Float" in self.mindspore


DTYPES = {
    np.dtype(scalar).name: DType(np.dtype(scalar), safetensors, mindspore)
    for scalar, safetensors, mindspore in [
        (np.bool_, "BOOL", "Bool"),
        (np.int8, "I8", "Int8"),
        (np.int16, "I16", "Int16"),
        (np.int32, "I32", "Int32"),
        (np.int64, "I64", "Int64"),
        (np.uint8, "U8", "UInt8"),
        (np.uint16, "U16", "UInt16"),
        (np.uint32, "U32", "UInt32"),
        (np.uint64, "U64", "UInt64"),
        (ml_dtypes.float8_e4m3fn, "F8_E4M3", "Float8E4M3FN"),
        (ml_dtypes.float8_e5m2, "F8_E5M2", "Float8E5M2"),
        # The exponents that scale quantised blocks. They have no sign and no zero, so they do not count as floats.
        (ml_dtypes.float8_e8m0fnu, "F8_E8M0", "E8M0"),
        (ml_dtypes.bfloat16, "BF16", "BFloat16"),
        (np.float16, "F16", "Float16"),
        (np.float32, "F32", "Float32"),
        (np.float64, "F64", "Float64"),
        (np.complex64, "C64", "Complex64"),
    ]
}
ITEMSIZE = {name: dtype.numpy.itemsize for name, dtype in DTYPES.items()}
FROM_SAFETENSORS = {dtype.safetensors: name for name, dtype in DTYPES.items()}
FROM_MINDSPORE = {dtype.mindspore: name for name, dtype in DTYPES.items()}


@cache
def is_lossless(old: str, new: str) -> bool:
    """Whether `new` can hold every value of `old`, and both are floats or both are integers."""
    if DTYPES[old].is_float and DTYPES[new].is_float:
        narrow, wide = ml_dtypes.finfo(DTYPES[old].numpy), ml_dtypes.finfo(DTYPES[new].numpy)
        return bool(wide.nmant >= narrow.nmant and wide.nexp >= narrow.nexp)
    are_integers = DTYPES[old].numpy.kind in "iu" and DTYPES[new].numpy.kind in "iu"
    return old == new or (are_integers and bool(np.can_cast(old, new, "safe")))


def count_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return ITEMSIZE[dtype] * prod(shape)


def as_bytes(array: Array) -> Array:
    """A flat byte view; a copy only if the array is not contiguous."""
    return array.ravel().view(np.uint8)
