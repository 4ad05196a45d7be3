"""A long list in `extra`, such as a sampler's order, comes back in memory like its own size."""

import tracemalloc
from collections import deque

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer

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
