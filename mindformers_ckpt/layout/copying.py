"""Copying stored values into a destination of any strides and float type."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.layout.dtypes import DTYPES, Array

_BAND_ROWS = 128
_CACHE_LINE_BYTES = 64


def copy_values(name: str, out: Array, values: Array) -> None:
    """A cast may round, but may not turn a finite value of the tensor `name` into infinity or NaN."""
    with np.errstate(over="ignore", invalid="ignore"):
        _copy(out.squeeze(), values.squeeze())
    if _can_overflow(values.dtype, out.dtype):
        finite = np.isfinite(out)
        if not finite.all() and np.isfinite(values[~finite]).any():
            raise MismatchError(f"{name!r} has values that are too large for {out.dtype.name}; use a wider type")


def _copy(out: Array, values: Array) -> None:
    if out.ndim != 2 or abs(out.strides[1]) <= abs(out.strides[0]):
        np.copyto(out, values, casting="unsafe")
        return
    # A transpose. Rows that lie a power of two apart evict each other from the cache, so go through padded ones.
    rows, columns = out.shape
    band = np.empty((min(rows, _BAND_ROWS), columns + _CACHE_LINE_BYTES // out.itemsize), out.dtype)[:, :columns]
    for first in range(0, rows, _BAND_ROWS):
        count = min(_BAND_ROWS, rows - first)
        np.copyto(band[:count], values[first : first + count], casting="unsafe")
        np.copyto(out[first : first + count], band[:count])


@cache
def _can_overflow(source: np.dtype[Any], target: np.dtype[Any]) -> bool:
    are_floats = DTYPES[source.name].is_float and DTYPES[target.name].is_float
    return are_floats and ml_dtypes.finfo(target).maxexp < ml_dtypes.finfo(source).maxexp
