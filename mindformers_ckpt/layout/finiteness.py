"""Finding NaN and infinity in raw bytes, exactly and at the speed of memory."""

from functools import cache

import ml_dtypes
import numpy as np

from mindformers_ckpt.layout.dtypes import DTYPES, Array


def can_be_infinite(dtype: str) -> bool:
    return DTYPES[dtype].is_float or dtype == "complex64"


def is_finite(data: Array, dtype: str, may_be_mask: bool = False) -> bool:
    """Whether flat bytes hold only finite values, or in a mask also minus infinity.

    It allocates nothing, and leaves the GIL while it reads.
    """
    dtype = "float32" if dtype == "complex64" else dtype
    if dtype in ("float32", "float64"):
        # One pass settles it, unless the sum overflows.
        with np.errstate(all="ignore"):
            if np.isfinite(np.einsum("i->", data.view(dtype))):
                return True
    # Read as integers, NaN and infinity lie above the largest value of their sign.
    width, largest = DTYPES[dtype].numpy.itemsize, _bits_of_largest(dtype)
    lowest = (largest | 1 << (8 * width - 1)) + (may_be_mask and dtype != "float8_e4m3fn")  # which has no infinity
    return bool(
        int(data.view(f"i{width}").max(initial=0)) <= largest and int(data.view(f"u{width}").max(initial=0)) <= lowest
    )


@cache
def _bits_of_largest(dtype: str) -> int:
    kind = DTYPES[dtype].numpy
    return int(np.array(ml_dtypes.finfo(kind).max, kind).view(f"u{kind.itemsize}"))
