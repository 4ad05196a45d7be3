"""Wherever an interrupt falls, it leaves no copy in flight, and training on its own stream."""

import mindspore as ms
import pytest

from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer
from tests.runtimes.ascend.tensors import LARGE, noise, on_card
from tests.support.snapshots import interrupted_at_each_line, snapshot_of


def check_nothing_is_in_flight(card):
    ms.runtime.Stream().synchronize()  # launches all queued operators, but forces no copy
    assert card.bytes_in_flight == 0


@pytest.mark.parametrize("method", ["take", "start"])
def test_a_snapshot_stays_usable(card, method):
    arrays = {"large": noise(LARGE), "small": noise((3,))}
    training = ms.runtime.current_stream()
    with snapshot_of({name: on_card(array, name) for name, array in arrays.items()}) as (snapshot, state):
        fill = getattr(snapshot, method)
        fill(state)
        snapshot.complete()
        for _ in interrupted_at_each_line(lambda: fill(state)):
            check_nothing_is_in_flight(card)
            assert ms.runtime.current_stream() == training
            snapshot.wait_until_copied()
            for name in arrays:
                snapshot.bytes_of(name)[:] = 0
            fill(state)
            snapshot.complete()
            assert all(snapshot.bytes_of(name).tobytes() == array.tobytes() for name, array in arrays.items())
        snapshot.complete()


def test_an_upload_has_ended_when_its_call_is_left(card):
    arrays = [noise((100,), seed=n) for n in range(2)]
    tensors = [on_card(array) for array in arrays]
    for _ in interrupted_at_each_line(lambda: MindSporeTransfer().copy_in(tensors, arrays)):
        check_nothing_is_in_flight(card)
