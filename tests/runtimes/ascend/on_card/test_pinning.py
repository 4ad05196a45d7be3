"""The local tier's files are pinned, a refusal is seen however it comes, and a copy overlaps either way."""

import os
import threading

import pytest

from mindformers_ckpt import Checkpointer
from mindformers_ckpt.runtimes.host import cann
from mindformers_ckpt.runtimes.mindspore import pinned_memory
from tests.runtimes.ascend.pipeline import Rank
from tests.runtimes.ascend.stand_in.controls import wait_until

SLACK = 256 << 10


@pytest.fixture(params=["refuses_pinning", "feigns_pinning", "Linux 5.10"])
def refusal(request, card, monkeypatch):
    if request.param == "Linux 5.10":
        old = os.uname_result(("Linux", "host", "5.10.0-60.18.0.50.oe2203.aarch64", "1", "aarch64"))
        monkeypatch.setattr(os, "uname", lambda: old)
    else:
        setattr(card, request.param, True)


def save_to_the_local_tier_and_resume(root, card):
    """Returns the size of the state, and how much was pinned and how much went through pageable memory."""
    job = Rank()
    nbytes = sum(tensor.nbytes for tensor in job.optimizer.changed())
    with Checkpointer(root, local=root.with_name("memory"), overlap=True) as ckpt:
        for step in (1, 2, 3):
            job.optimizer(step)
            with card.busy():
                ckpt.save(step, job.stages, job.optimizer, local_only=step > 1)
                assert wait_until(lambda: card.bytes_in_flight) and card.bytes_to_host < nbytes
            ckpt.wait()
        measured = nbytes, card.pinned_bytes, card.pageable_bytes
        assert nbytes < card.bytes_to_host < nbytes + SLACK
    fresh = Rank()
    with Checkpointer(root, local=root.with_name("memory")) as ckpt:
        assert ckpt.resume(fresh.stages, fresh.optimizer).tier == "local"
    fresh.check_is_at(3)
    return measured


def test_an_overlapped_copy_goes_straight_into_the_local_tiers_pinned_files(root, card, caplog):
    nbytes, pinned, pageable = save_to_the_local_tier_and_resume(root, card)
    assert 2 * nbytes < pinned < 2 * nbytes + SLACK and pageable < SLACK
    assert "could not be pinned" not in caplog.text


@pytest.mark.usefixtures("refusal")
def test_files_that_cannot_be_pinned_still_overlap(root, card, caplog):
    nbytes, pinned, pageable = save_to_the_local_tier_and_resume(root, card)
    assert pinned < SLACK and pageable > 0.99 * nbytes
    assert "could not be pinned" in caplog.text


def test_memory_that_cann_does_not_count_as_pinned_is_not_believed_to_be(card, caplog):
    card.feigns_pinning = True
    assert not cann.is_pinned(pinned_memory.allocate(1 << 20))
    assert card.pinned_bytes == 0 and "does not count the memory as pinned" in caplog.text


def test_a_new_thread_frees_memory_on_the_right_card(card):
    buffers = [pinned_memory.allocate(1 << 20)]
    assert cann.is_pinned(buffers[0][5:]) and card.pinned_bytes == (1 << 20) + 4096
    (thread := threading.Thread(target=buffers.clear)).start()
    thread.join()
    assert card.pinned_bytes == 0
