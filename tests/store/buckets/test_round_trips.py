"""What a save and a load cost in a bucket, counted and not timed."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, load_checkpoint, offline, open_checkpoint
from mindformers_ckpt.store import multipart, pacing
from mindformers_ckpt.store.bucket import Bucket
from tests.support.buckets import MemoryBucket, in_memory, value_in, watched
from tests.support.ranks import run_ranks
from tests.support.steps import save, state


def round_trips(monkeypatch):
    """A root, and a clock that each request advances by one. Requests that are made at once start together."""
    clock = SimpleNamespace(now=0)

    def each(store, request, items):
        started, results, ends = clock.now, [], [clock.now]
        for item in items:
            clock.now = started
            results.append(request(item))
            ends.append(clock.now)
        clock.now = max(ends)
        return results

    def advance(verb, key, carry_out):
        clock.now += verb != "remove"  # the bucket in memory makes a request for each key of a batch
        return carry_out()

    monkeypatch.setattr(MemoryBucket, "each", each)
    monkeypatch.setattr(MemoryBucket, "at_once", lambda store, *calls: each(store, lambda call: call(), calls))
    return watched(in_memory(), advance), clock


def test_a_steady_save_and_a_load_make_few_round_trips(monkeypatch):
    root, clock = round_trips(monkeypatch)
    with Checkpointer(root) as ckpt:
        save(ckpt, 1).wait()
        clock.now = 0
        save(ckpt, 2).wait()
        assert 5 < clock.now <= 12
    clock.now = 0
    load_checkpoint(root, *state(0))
    assert 3 < clock.now <= 7


@pytest.mark.parametrize("root", ["minio", "rclone", "azurite", "gcs"], indirect=True)
@pytest.mark.parametrize("blocking", [False, True])
def test_the_header_leaves_before_the_file_is_finished(root, blocking, monkeypatch):
    weights, waiting = {"w": np.arange(9_000_001, dtype=np.float32)}, []
    finish = multipart.PartsUpload.finish

    def note(upload, header=b""):
        waiting.extend([list(upload._gathering)] * upload.wants_header_early)
        finish(upload, header)

    monkeypatch.setattr(multipart.PartsUpload, "finish", note)
    with Checkpointer(root) as ckpt:
        ckpt.save(1, weights, blocking=blocking)
    assert waiting == [[]] and (open_checkpoint(root).read("w") == weights["w"]).all() and offline.verify(root).ok


def test_a_large_job_paces_its_ranks_files_and_nothing_else(monkeypatch):
    monkeypatch.setattr(MemoryBucket, "limits", Bucket.limits._replace(writes_per_second=50))
    turn, paced, unpaced = threading.local(), [], []
    monkeypatch.setattr(pacing.Pace, "wait", lambda pace: setattr(turn, "was_taken", True))

    def note(verb, key, carry_out):
        turn.was_taken = False
        result = carry_out()
        if verb == "write to":
            (paced if turn.was_taken else unpaced).append(key)
        return result

    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            save(ckpt, 1)

    root = watched(in_memory(), note)
    run_ranks(2, body)
    assert value_in(root) == 1 and len(paced) == 6 and all(key.endswith(("safetensors", "state")) for key in paced)
    assert not any(key.endswith(("safetensors", "state")) for key in unpaced)


def test_a_rank_that_writes_much_gets_more_turns():
    limits, large = Bucket.limits, 2 << 30
    assert pacing.write_interval(limits, 4096, 4096 * large, [large]) == pytest.approx(4096 / 3000)
    assert pacing.write_interval(limits, 4096, large, [large]) < 0.05
    assert pacing.needs_pace(limits, 128) and not pacing.needs_pace(limits, 64)
