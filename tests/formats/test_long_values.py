"""A long list in `extra`, such as a sampler's order, comes back in memory like its own size."""

import tracemalloc
from collections import deque

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer
from mindformers_ckpt.formats.values import decode_value, encode_value

COUNT = 50_000


@pytest.mark.parametrize("kind", [list, tuple, deque])
def test_a_long_sequence_is_restored_without_a_plan_for_each_member(root, kind):
    weights, saved = {"w": np.ones(4, "f4")}, kind([*range(COUNT), "list", None, 0.5])
    given = {"sampler": {"order": kind(range(COUNT // 2))}}
    with Checkpointer(root) as ckpt:
        ckpt.save(1, weights, extra={"sampler": {"order": saved}}).wait()
        ckpt.resume(weights)  # so that imports are not counted
        tracemalloc.start()
        ckpt.resume(weights, extra=given)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert given["sampler"]["order"] == saved and type(given["sampler"]["order"]) is kind
    assert peak < 150 * COUNT


@pytest.mark.parametrize("number", [2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 10**40, True])
def test_a_number_of_any_size_keeps_its_value_and_its_type_among_others(number):
    for value in ([1.0, number, None], {number}, deque([number], 3)):
        assert repr(decode_value(encode_value(value, "x"), "x")) == repr(value)
