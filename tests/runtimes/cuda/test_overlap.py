"""An overlapped save leaves the card to training: its copy engine, its memory and its graphs."""

import threading
import time

import pytest
import torch

from mindformers_ckpt import Checkpointer, PosixStore, open_checkpoint
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.runtimes.pytorch import device_streams, spare_memory
from tests.runtimes.cuda.support import MB, only_free, weights
from tests.runtimes.pytorch.models import raw_bytes


def stored_bytes(root, count):
    return [open_checkpoint(root).read(str(number)).tobytes() for number in range(count)]


def test_a_save_sees_the_kernels_that_are_still_queued(root):
    model, optimizer = weights(2)
    with Checkpointer(root, overlap=True) as ckpt:
        for step in (1, 2, 3):
            torch.cuda._sleep(200_000_000)
            model[0].data.fill_(step)
            ckpt.save(step, model, optimizer, blocking=step == 3).wait()
            assert (open_checkpoint(root).read("0") == step).all()


@pytest.mark.parametrize("spare", [0, 1 << 30], ids=["in place", "set aside"])
def test_the_copy_engine_is_never_held_for_more_than_one_piece(root, card, monkeypatch, spare):
    monkeypatch.setattr(spare_memory, "spare_bytes", lambda _: spare)
    model, optimizer = weights(70, 3, 30, 30)
    expected, card.bytes_to_host = list(map(raw_bytes, model)), 0
    with Checkpointer(root, overlap=True) as ckpt:
        torch.ones(1, device="cuda")  # ends the run of copies above
        card.most_bytes_in_a_row = 0
        ckpt.save(1, model, optimizer)
    assert card.most_bytes_in_a_row == 64 * MB == device_streams.PIECE_BYTES
    assert 133 * MB <= card.bytes_to_host < 134 * MB
    assert stored_bytes(root, 4) == expected


@pytest.mark.parametrize("chunk_bytes", [MB, 5 * MB])
def test_bytes_that_were_set_aside_are_written_only_once_they_have_arrived(root, monkeypatch, chunk_bytes):
    monkeypatch.setattr(PosixStore, "limits", PosixStore.limits._replace(part_bytes=chunk_bytes))
    monkeypatch.setattr(spare_memory, "_BYTES_PER_EVENT", 1)
    model, optimizer = weights(2, 0.01, 4.5, 1.2, 0.1, 2.7)
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, model, optimizer)
    assert stored_bytes(root, 6) == list(map(raw_bytes, model))


def taken_by_a_save(ckpt, step, model, optimizer):
    before = torch.cuda.mem_get_info()[0]
    ckpt.save(step, model, optimizer).wait()
    return before - torch.cuda.mem_get_info()[0]


def test_saves_take_at_most_half_of_the_free_memory_however_that_changes(root):
    job = weights(*[12] * 6)
    torch.cuda.empty_cache()
    with Checkpointer(root, overlap=True, keep_last=1) as ckpt:
        assert taken_by_a_save(ckpt, 1, *job) >= 72 * MB
        with only_free(100 * MB):  # which also takes back what the first save had
            assert 24 * MB <= taken_by_a_save(ckpt, 2, *job) <= 50 * MB
            assert taken_by_a_save(ckpt, 3, *job) == 0
        with only_free(170 * MB):
            with only_free(100 * MB):
                taken_by_a_save(ckpt, 4, *job)
            assert 60 * MB <= taken_by_a_save(ckpt, 5, *job) + taken_by_a_save(ckpt, 6, *job) <= 85 * MB


def test_training_that_runs_short_gets_the_spare_memory_back_and_keeps_it(root):
    model, optimizer = weights(24)
    expected = list(map(raw_bytes, model))
    with only_free(128 * MB), Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, model, optimizer)
        assert torch.cuda.mem_get_info()[0] <= 104 * MB
        torch.empty(116 * MB, dtype=torch.uint8, device="cuda")
    assert stored_bytes(root, 1) == expected
    assert spare_memory.spare_bytes(model[0].device) == 0
    torch.cuda.reset_accumulated_memory_stats()


@pytest.mark.parametrize("spare", [0, 2 * MB, 4 * MB])
def test_a_graph_is_captured_after_fence_while_the_save_is_written(root, monkeypatch, spare):
    is_capturing, feed = threading.Event(), Snapshot.feed
    monkeypatch.setattr(Snapshot, "feed", lambda *arguments: (is_capturing.wait(60), feed(*arguments)))
    monkeypatch.setattr(spare_memory, "spare_bytes", lambda _: spare)
    (model, optimizer), counter = weights(2, 2), torch.zeros(1, device="cuda")
    with Checkpointer(root, overlap=True) as ckpt:
        handle = ckpt.save(1, model, optimizer)
        ckpt.fence()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            is_capturing.set()
            while not handle.done():
                time.sleep(0.01)
            counter += 1
    assert stored_bytes(root, 2) == list(map(raw_bytes, model))
