"""What a save and its preparation do beside training, and what they do once training waits."""

import threading
from concurrent.futures import Future
from functools import partial

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, load_checkpoint, threads
from mindformers_ckpt.callbacks import CheckpointCallback, TrainerState
from mindformers_ckpt.engine.save import snapshot
from mindformers_ckpt.formats.tensor_file.writer import FileWriter


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(threads, "cores_per_rank", lambda _=1: 4)


def test_a_core_is_left_to_training_except_while_that_waits(four_cores):
    count, end = partial(threads.thread_count, spare_cores=1), Future()
    threads.lend_core_until(end)
    assert count() == 4
    end.set_result(None)
    assert count() == 3


def test_a_save_that_is_waited_for_writes_on_every_core(root, four_cores, monkeypatch):
    is_awaited, all_four = threading.Event(), threading.Barrier(4, timeout=20)
    write, writes = FileWriter.write, iter(range(1000))

    def lend(end):
        threads.lend_core_until(end)
        is_awaited.set()

    def write_together(*arguments):
        if (number := next(writes)) < 3:  # those that may have begun before the wait
            assert is_awaited.wait(20)
        elif number < 7:
            all_four.wait()
        write(*arguments)

    monkeypatch.setattr("mindformers_ckpt.engine.save.handle.lend_core_until", lend)
    monkeypatch.setattr(snapshot, "chunks_of", lambda sizes, _, cut=snapshot.chunks_of: cut(sizes, 4096))
    monkeypatch.setattr(snapshot, "threads_for", lambda _, spare_cores: threads.thread_count(spare_cores=spare_cores))
    monkeypatch.setattr(FileWriter, "write", write_together)
    with Checkpointer(root) as ckpt:
        ckpt.save(1, {"w": np.ones(16 * 4096, np.uint8)}).wait()
    assert next(writes) > 7


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("comes_late", [False, True])
def test_faulting_the_buffer_in_never_spoils_the_first_save(root, monkeypatch, overlap, comes_late):
    """The helper is either in the middle of its work when the save comes, or begins after the copy."""
    is_copied, has_ended = threading.Event(), threading.Event()
    fault_in, write = snapshot.Snapshot._fault_in, FileWriter.write

    def fault_in_on_cue(self):
        if comes_late:
            is_copied.wait(20)
        fault_in(self)
        has_ended.set()

    def write_afterwards(*arguments):
        is_copied.set()
        assert has_ended.wait(20)
        write(*arguments)

    monkeypatch.setattr(snapshot, "_FAULT_BYTES", 4096)
    monkeypatch.setattr(snapshot.Snapshot, "_fault_in", fault_in_on_cue)
    monkeypatch.setattr(FileWriter, "write", write_afterwards)
    job = {"model": {"w": np.full(4 << 20, 7, np.uint8)}, "optimizer": {"m.w": np.full(4 << 20, 9, np.uint8)}}
    callback, state = CheckpointCallback(root, async_save=True, overlap=overlap), TrainerState()
    callback.on_train_begin(None, state, **job)
    state.global_step = 1
    callback.on_train_end(None, state, **job)
    model, optimizer = ({name: np.zeros_like(one) for name, one in part.items()} for part in job.values())
    load_checkpoint(root, model, optimizer)
    assert (model["w"] == 7).all() and (optimizer["m.w"] == 9).all()
