"""A job that copies a base into its root may lose its lease meanwhile, like one that saves a step."""

from contextlib import suppress
from itertools import count

import numpy as np
import pytest
from safetensors.numpy import save

from mindformers_ckpt import Checkpointer, CheckpointError, load_checkpoint, offline
from mindformers_ckpt.formats import paths
from mindformers_ckpt.store import lock
from tests.support.buckets import in_memory, watched
from tests.support.tensors import parameter

BASE = "memory://bucket/stock/iteration_00000001"  # MindFormers would prune it, so it is copied


@pytest.fixture
def root(monkeypatch):
    monkeypatch.setattr(lock, "is_alive", lambda claim: False)
    return in_memory({"stock/iteration_00000001/a-model-0000000-0000001.safetensors": save({"w": np.ones(2, "f4")})})


def model(value):
    frozen = parameter(np.full(2, bool(value), "f4"), "w", trainable=False)
    return {"w": frozen, "lora": parameter(np.full(2, value, "f4"), "lora")}


def tune(root, step):
    with Checkpointer(root, base=BASE, overwrite=True) as ckpt:
        ckpt.save(step, model(step), trainable_only=True, blocking=True)


def test_a_job_that_has_lost_its_lease_never_hides_the_copy_that_its_successor_rests_on(root):
    template, overtaken = dict(root.store.objects), 0
    for at in count(0, 4):
        root, turns, held = in_memory(template), count(), []

        def hold(verb, key, carry_out, at=at, root=root, turns=turns, held=held):
            # From the first request of the copy until the save begins.
            if (held or "/base-" in key) and not any("iteration_" in name for name in root.files()):
                held.append(next(turns) == at)
                if held[-1]:
                    tune(root, 2)
            try:
                return carry_out()
            finally:
                if any(held) and "/base_" in key:  # as a crash here would leave it
                    load_checkpoint(root / "iteration_00000002", weights := model(0))
                    assert weights["w"].asnumpy().all(), (verb, key)

        with suppress(CheckpointError):
            tune(watched(root, hold), 1)
        if not any(held):
            break
        overtaken += 1
        assert offline.verify(root).ok
    assert overtaken > 5


def test_a_lease_that_was_lost_to_nobody_is_taken_again_for_the_copy(root):
    with Checkpointer(root, base=BASE) as ckpt:
        (root / paths.WORK).delete()
        ckpt.save(1, model(1), trainable_only=True)
    (root.parent / "stock").delete()
    load_checkpoint(root, weights := model(0))
    assert weights["w"].asnumpy().all()
