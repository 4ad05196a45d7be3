"""Checkpoints written by released versions. They are never written again, and must always open.

format_1: four ranks; see `state` for what each held. Step 3 is a trainable-only step on top of step 2.
"""

import random
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np

from mindformers_ckpt import Checkpointer, mark_fused, mark_padded, open_checkpoint
from tests.support.ranks import run_ranks
from tests.support.steps import folder, steps_in
from tests.support.tensors import parameter, raw_bytes, sharded, unique

FORMAT_1 = Path(__file__).parents[1] / "data" / "format_1"


def state(rank, scale=1):
    def cut(name, shape, tensor_map, dtype="float32"):
        return sharded(name, (unique(name, shape) * scale).astype(dtype), (2, 2), tensor_map, (3, 1, 0, 2), rank)

    weights = [
        cut("both_axes", (7, 3), ((0, 1), -1)),
        cut("blocks", (40, 512), (-1, 0)),
        cut("half", (4, 2), (1, -1), ml_dtypes.bfloat16),
        mark_fused(cut("gate_up", (8, 2), (0, -1)), (4, 4), 2),
        mark_padded(cut("vocabulary", (6, 2), (0, -1)), 5),
        parameter(np.array(5 * scale), "scalar"),
        parameter(np.full(2, rank * scale, "f4"), "mlp.tokens_per_expert"),
        parameter(np.full(2, rank // 2 * scale, "f4"), "differs"),
    ]
    for weight in weights[:5]:
        weight.requires_grad = False
    return {weight.name: weight for weight in weights}, {
        "adam_m.both_axes": cut("adam_m.both_axes", (7, 3), ((0, 1), -1))
    }


def test_format_1_resumes_whole_and_the_run_carries_on(root):
    shutil.copytree(FORMAT_1, root)

    def body(group):
        with Checkpointer(root, keep_last=1, group=group) as ckpt:
            for step, path in [(2, folder(root, 2)), (3, None)]:
                job = state(group.rank, 0)
                report = ckpt.resume(*job, path=path)
                assert (report.step, report.consumed_samples, report.rng_restored) == (step, 20, True)
                assert report.extra["rank"] == group.rank and report.extra["nested"] == {"a": (1, {2}, b"x", 2**70)}
                for loaded, saved in zip(job, state(group.rank), strict=True):
                    assert {n: raw_bytes(t) for n, t in loaded.items()} == {n: raw_bytes(t) for n, t in saved.items()}
            ckpt.save(4, *job)

    run_ranks(4, body)
    assert random.random() == random.Random(1).random()
    assert steps_in(root) == [4]


def test_format_1_reads_as_plain_tensors():
    reader = open_checkpoint(folder(FORMAT_1, 2))
    np.testing.assert_array_equal(reader.read("gate_up"), unique("gate_up", (8, 2))[[0, 1, 4, 5, 2, 3, 6, 7]])
    np.testing.assert_array_equal(reader.read("vocabulary"), unique("vocabulary", (6, 2))[:5])
    assert [reader.read("differs", rank=rank)[0] for rank in range(4)] == [0, 0, 1, 1]
