"""`overlap=True` on a card."""

import threading

import mindspore as ms
import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, SaveFailedError, open_checkpoint
from mindformers_ckpt.runtimes.host import cann_overlap
from tests.runtimes.ascend.pipeline import Optimizer
from tests.runtimes.ascend.stand_in.controls import wait_until
from tests.runtimes.ascend.tensors import LARGE, noise, on_card, overwrite
from tests.support.steps import steps_in

VALUES = noise(LARGE)


def changed(place, new):
    values = VALUES.copy()
    values[place] = new
    return values


CHANGES = {
    "one bit": changed((300, 9), np.nextafter(VALUES[300, 9], np.float32(9))),
    "two neighbours swapped": changed((7, [0, 1]), VALUES[7, [1, 0]]),
    "two rows swapped": changed([3, 4], VALUES[[4, 3]]),
    "every sign": -VALUES,
}


@pytest.fixture
def job():
    weight = on_card(VALUES)
    return {"w": weight}, Optimizer([weight])


def test_save_returns_before_the_bytes_have_moved_and_the_optimizer_waits_for_them(root, card, job):
    card.is_busy = True
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, *job)
        ms.runtime.current_stream().synchronize()  # as a forward pass does, without waiting for the copy
        assert wait_until(lambda: card.bytes_in_flight > 0.99 * 2 * VALUES.nbytes)
        threading.Timer(0.2, setattr, (card, "is_busy", False)).start()
        job[1](seed=5)
        ms.runtime.current_stream().synchronize()
    assert open_checkpoint(root).read("w").tobytes() == VALUES.tobytes()


def test_the_copy_engine_is_given_a_few_bounded_pieces_and_nothing_after_the_fence(root, card, job, monkeypatch):
    monkeypatch.setattr(cann_overlap, "PIECE_BYTES", 128 << 10)
    most = cann_overlap.THREADS * cann_overlap.PIECE_BYTES
    with Checkpointer(root, overlap=True) as ckpt:
        with card.busy():
            ckpt.save(1, *job)
            assert wait_until(lambda: card.bytes_in_flight == most)
            assert job[1].global_step.item() == 0  # as a job reads its loss
        ckpt.fence()
        copied = card.bytes_to_host
    assert card.peak_bytes_in_flight < most + (64 << 10) and card.bytes_to_host == copied < 2.1 * VALUES.nbytes
    assert open_checkpoint(root).read("w").tobytes() == VALUES.tobytes()


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_under_the_copy_fails_that_save_and_no_later_one(root, card, job, kind):
    card.is_busy = True
    with Checkpointer(root, overlap=True) as ckpt:
        handle = ckpt.save(1, *job)
        overwrite(job[0]["w"], CHANGES[kind])
        ms.runtime.current_stream().synchronize()
        card.is_busy = False
        with pytest.raises(SaveFailedError, match="'w' changed while"):
            handle.wait()
        assert steps_in(root) == []
        ckpt.save(2, *job)
        assert card.bytes_in_flight == 0
        overwrite(job[0]["w"], VALUES)
    assert open_checkpoint(root).read("w").tobytes() == CHANGES[kind].tobytes()


def test_the_words_after_the_last_whole_row_are_copied_at_once(root, card, job):
    card.is_busy = True
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, *job)
        overwrite(job[0]["w"], changed((-1, -1), 7))
        ms.runtime.current_stream().synchronize()
        card.is_busy = False
    assert open_checkpoint(root).read("w").tobytes() == VALUES.tobytes()


def test_storage_that_is_swapped_meanwhile_is_not_reused(root, card, job):
    card.is_busy = True
    with Checkpointer(root, overlap=True) as ckpt:
        ckpt.save(1, *job)
        job[0]["w"].assign_value(on_card(-VALUES))
        _ = [on_card(-VALUES) for _ in range(8)]  # would take freed memory
        ms.runtime.current_stream().synchronize()
        card.is_busy = False
    assert open_checkpoint(root).read("w").tobytes() == VALUES.tobytes()


def test_a_card_that_sums_differently_is_copied_at_once_and_says_so(root, card, job, caplog):
    card.sums_saturate = True
    with Checkpointer(root, overlap=True) as ckpt:
        for step in (1, 2):
            ckpt.save(step, *job)
            assert card.bytes_in_flight == 0
    assert caplog.text.count("copies at once on this card") == 1
    assert open_checkpoint(root).read("w").tobytes() == VALUES.tobytes()
