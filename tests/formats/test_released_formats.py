"""Checkpoints written by released versions. They are never written again, and must always open.

format_1: four ranks; see `state` for what each held. Step 3 is a trainable-only step on top of step 2.
format_2/mindspore: the same, with `newer_state`. Step 2 was pinned afterwards, and step 4 has diverged.
format_2/pytorch is opened by tests/runtimes/pytorch/test_released_formats.py.
format_3: one step of four ranks, with `newer_state` and `format_3_state`.
"""

import random
import shutil
from argparse import Namespace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, mark_fused, mark_padded, mark_sharded, offline, open_checkpoint
from tests.support.oracle import unique
from tests.support.paths import DATA
from tests.support.ranks import run_ranks
from tests.support.steps import folder, steps_in
from tests.support.tensors import parameter, raw_bytes, sharded

FORMAT_1 = DATA / "format_1"
FORMAT_2 = FORMAT_1.with_name("format_2") / "mindspore"
FORMAT_3 = FORMAT_1.with_name("format_3")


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


def newer_state(rank, scale=1):
    """With what format 2 added: PyTorch's uneven split, replicas that differ, and a moving average in `extra`."""
    weights, moments = state(rank, scale)
    rows = (unique("chunked", (5, 2)) * scale)[2 * rank : 2 * rank + 2]
    weights["chunked"] = mark_sharded(parameter(rows, "chunked"), (5, 2), (4,), (0, -1), uneven="chunk")
    weights["drifted"] = mark_sharded(parameter(np.full(3, rank % 2 * scale, "f4"), "drifted"), (3,), (4,), (-1,))
    return weights, moments, {"ema": {"chunked": parameter(rows / 2, "chunked")}}


def format_3_state(rank, scale=1):
    """With what format 3 added: flat ranges, and in `extra` nested shards, values by rank and more types."""
    weights, moments, _ = newer_state(rank, scale)
    start, stop = [0, 4, 4, 13, 15][rank : rank + 2]
    piece = parameter((unique("flat", (5, 3)) * scale).ravel()[start:stop], "flat")
    weights["flat"] = mark_sharded(piece, (5, 3), flat_range=(start, stop))
    extra = {
        "nested": [{"shard": sharded("shard", unique("shard", (4, 2)) * scale, (4,), (0, -1), range(4), rank)}],
        "loader": {f"dp_rank_{rank}": (10 + rank) * scale},
        "args": Namespace(data=Path("data") / str(scale), dtype=np.dtype("f2" if scale else "f4")),
        "generator": np.random.default_rng(scale),
    }
    return weights, moments, extra


def bytes_by_name(*mappings):
    return [{name: raw_bytes(tensor) for name, tensor in mapping.items()} for mapping in mappings]


def test_format_1_resumes_whole_and_the_run_carries_on(root):
    shutil.copytree(FORMAT_1, root)

    def body(group):
        with Checkpointer(root, keep_last=1, group=group) as ckpt:
            for step, path in [(2, folder(root, 2)), (3, None)]:
                job = state(group.rank, 0)
                report = ckpt.resume(*job, path=path)
                assert (report.step, report.consumed_samples, report.rng_restored) == (step, 20, True)
                assert report.extra["rank"] == group.rank and report.extra["nested"] == {"a": (1, {2}, b"x", 2**70)}
                assert bytes_by_name(*job) == bytes_by_name(*state(group.rank))
            ckpt.save(4, *job)

    run_ranks(4, body)
    assert random.random() == random.Random(1).random()
    assert steps_in(root) == [4]


def test_format_2_resumes_whole_and_the_run_carries_on(root):
    shutil.copytree(FORMAT_2, root)
    assert list(folder(root, 2).glob("*.part01-*"))

    def body(group):
        with Checkpointer(root, keep_last=1, group=group) as ckpt:
            for step, path in [(2, folder(root, 2)), (3, None)]:
                *job, extra = newer_state(group.rank, 0)
                report = ckpt.resume(*job, extra=extra, path=path)
                assert (report.step, report.consumed_samples, report.skipped_samples) == (step, 20, 8)
                assert report.extra["rank"] == group.rank and report.extra["nested"] == {"a": (1, {2}, b"x", 2**70)}
                *saved, saved_extra = newer_state(group.rank)
                assert bytes_by_name(*job, extra["ema"]) == bytes_by_name(*saved, saved_extra["ema"])
            ckpt.save(5, *job)

    run_ranks(4, body)
    assert random.random() == random.Random(1).random()
    assert [step for step in steps_in(root) if step != 4] == [2, 5]


def test_format_2_keeps_its_marks_and_metrics():
    listed = {entry.step: entry for entry in offline.list_steps(FORMAT_2).steps}
    assert [step for step, entry in listed.items() if entry.pinned] == [2]
    assert [step for step, entry in listed.items() if entry.state == "diverged"] == [4]
    assert listed[3].metrics == {"loss": 0.75}


@pytest.mark.parametrize("fixture", [FORMAT_1, FORMAT_2], ids=["format 1", "format 2"])
def test_a_released_format_reads_as_plain_tensors(fixture):
    reader = open_checkpoint(folder(fixture, 2))
    np.testing.assert_array_equal(reader.read("gate_up"), unique("gate_up", (8, 2))[[0, 1, 4, 5, 2, 3, 6, 7]])
    np.testing.assert_array_equal(reader.read("vocabulary"), unique("vocabulary", (6, 2))[:5])
    assert [reader.read("differs", rank=rank)[0] for rank in range(4)] == [0, 0, 1, 1]


def test_format_3_resumes_whole_and_reads_with_no_model(root):
    shutil.copytree(FORMAT_3, root)

    def body(group):
        *tensors, extra = format_3_state(group.rank, 0)
        *saved, saved_extra = format_3_state(group.rank)
        with Checkpointer(root, group=group) as ckpt:
            assert ckpt.resume(*tensors, extra=extra).step == 1
            ckpt.save(2, *tensors, extra=extra)
        assert bytes_by_name(*tensors, *extra["nested"]) == bytes_by_name(*saved, *saved_extra["nested"])
        assert (extra["loader"], extra["args"]) == (saved_extra["loader"], saved_extra["args"])
        assert extra["generator"].random() == saved_extra["generator"].random()

    run_ranks(4, body)
    stored = open_checkpoint(folder(root, 1))
    np.testing.assert_array_equal(stored.read("flat"), unique("flat", (5, 3)))
    np.testing.assert_array_equal(stored.extra["nested"][0]["shard"], unique("shard", (4, 2)))
