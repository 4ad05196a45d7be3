"""Looking at values at about the speed of memory, in every dtype that can be stored."""

from collections.abc import Iterator

import numpy as np

from mindformers_ckpt.layout.dtypes import DTYPES, Array

_CHUNK_ELEMENTS = 1 << 16  # widened, a few of these still fit the processor's cache


def peak(array: Array) -> float:
    """The largest magnitude, or NaN if there is one."""
    if not DTYPES[array.dtype.name].is_float:
        return float(np.max([np.abs(widened(chunk)).max() for chunk in chunks(array)]))
    # Without the sign, floats sort as their bits do, and NaN comes last.
    signed, unsigned = (array.reshape(-1).view(f"{kind}{array.itemsize}") for kind in "iu")
    bits = max(int(signed.max()), int(unsigned.max()) & np.iinfo(signed.dtype).max)
    return float(np.array(bits, signed.dtype).view(array.dtype))


def chunks(array: Array) -> Iterator[Array]:
    flat = array.reshape(-1)
    return (flat[start : start + _CHUNK_ELEMENTS] for start in range(0, len(flat), _CHUNK_ELEMENTS))


def widened(array: Array) -> Array:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
