"""`Transfer.copy_ranges_out`, on the CPU. `tests/runtimes/ascend` runs it on a card."""

import numpy as np
import pytest

from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer
from tests.support.oracle import unique
from tests.support.tensors import tensor


@pytest.mark.usefixtures("transfer_path")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int64"])
def test_a_range_is_cut_from_the_row_major_bytes(dtype):
    array = unique("w", (1100, 1000), dtype)
    sources = [(array, array), (array.T, array.T), (tensor(array), array), (tensor(array).T, array.T)]
    ranges = [(0, 0), (0, 7), (4008, 9001), (16, 2 << 20), (array.nbytes - 16, 16), (0, array.nbytes)]
    for source, values in sources:
        buffers, expected = [np.empty(count, np.uint8) for _, count in ranges], values.tobytes()
        MindSporeTransfer().copy_ranges_out([source] * len(ranges), [start for start, _ in ranges], buffers)
        for (start, count), buffer in zip(ranges, buffers, strict=True):
            assert buffer.tobytes() == expected[start : start + count]


@pytest.mark.parametrize(("start", "count"), [(-16, 16), (2, 4), (16, 49), (80, 0)])
def test_a_range_that_is_misaligned_or_outside_its_tensor_is_refused(start, count):
    with pytest.raises(ValueError, match="cannot copy"):
        MindSporeTransfer().copy_ranges_out([tensor(np.ones(16, "f4"))], [start], [np.empty(count, np.uint8)])
