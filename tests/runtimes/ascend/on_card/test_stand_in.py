"""The stand-in is as strict as the other tests need it to be."""

import mindspore as ms
import numpy as np
import pytest

from mindformers_ckpt.runtimes.mindspore import pinned_memory
from tests.runtimes.ascend.tensors import on_card


def test_a_copy_into_pinned_memory_waits_until_its_own_stream_is_forced():
    buffer = pinned_memory.allocate(8)
    target = ms.from_numpy(buffer)
    target.copy_(on_card(np.ones(8, np.uint8)), non_blocking=True)
    ms.runtime.Stream().synchronize()
    assert not buffer.any()
    ms.runtime.current_stream().synchronize()
    assert buffer.all()


def test_a_copy_into_pageable_memory_blocks(card):
    source, buffer = on_card(np.ones(8, np.uint8)), np.zeros(8, np.uint8)
    card.reset()
    ms.from_numpy(buffer).copy_(source, non_blocking=True)
    ms.runtime.Stream().synchronize()
    assert buffer.all() and card.pageable_bytes == 8


def test_an_operator_that_it_lacks_raises():
    with pytest.raises(RuntimeError, match="aclnn"):
        ms.mint.tanh(on_card(np.ones(8, np.float32))).asnumpy()
