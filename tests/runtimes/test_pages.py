"""Zeroing host memory by giving its pages back."""

import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mindformers_ckpt.runtimes.host.pages import zero_lazily

PAGES = 8 * mmap.PAGESIZE
EDGES = st.integers(0, PAGES) | st.sampled_from(range(0, PAGES + 1, mmap.PAGESIZE))


@pytest.mark.parametrize("sharing", [mmap.MAP_PRIVATE, mmap.MAP_SHARED], ids=["private", "shared"])
@given(EDGES, EDGES, st.sets(st.integers(0, 7)))
def test_exactly_the_range_becomes_zero(sharing, one, other, used_pages):
    start, end = sorted((one, other))
    memory, expected = np.frombuffer(mmap.mmap(-1, PAGES, sharing), np.uint8), np.zeros(PAGES, np.uint8)
    for array in (memory, expected):
        array.reshape(8, -1)[sorted(used_pages)] = 1
    expected[start:end] = 0
    zero_lazily(memory.ctypes.data + start, end - start)
    assert np.array_equal(memory, expected)
