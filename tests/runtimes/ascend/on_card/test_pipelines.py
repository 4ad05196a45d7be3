"""Copies from and to a card go on side by side with the writes and the reads."""

import threading

import pytest

from mindformers_ckpt import Checkpointer, PosixStore, SaveFailedError, open_checkpoint
from mindformers_ckpt.engine.load import staging
from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer
from tests.runtimes.ascend.tensors import LARGE, noise, on_card
from tests.support.disks import WatchedDisk
from tests.support.steps import steps_in
from tests.support.tensors import raw_bytes

ARRAYS = {f"w{number}": noise(LARGE, seed=number) for number in range(8)}
NBYTES = sum(array.nbytes for array in ARRAYS.values())


class Signalling(WatchedDisk):
    """Counts the transfers of one kind that move tensors' data."""

    limits = PosixStore.limits._replace(part_bytes=256 << 10)

    def __init__(self, call):
        self.call, self.transfers = call, threading.Semaphore(0)

    def around(self, call, path, carry_out, *arguments):
        result = carry_out()
        if call == self.call and path.suffix == ".safetensors" and (call == "write" or result > 64 << 10):
            self.transfers.release()
        return result


def before_each_call(monkeypatch, method, action):
    calls, original = [], getattr(MindSporeTransfer, method)

    def watched(*arguments):
        calls.append(method)
        action(len(calls))
        original(*arguments)

    monkeypatch.setattr(MindSporeTransfer, method, watched)
    return calls


def weights(arrays=ARRAYS):
    return {name: on_card(array, name) for name, array in arrays.items()}


@pytest.mark.parametrize(("blocking", "method"), [(False, "copy_out"), (True, "copy_ranges_out")])
def test_the_first_bytes_are_written_before_the_last_leave_the_card(root, card, monkeypatch, blocking, method):
    def await_a_write(call):
        if call == 2:
            assert card.bytes_to_host < NBYTES and disk.transfers.acquire(timeout=30)

    saved, disk = weights(), Signalling("write")
    calls = before_each_call(monkeypatch, method, await_a_write)
    card.reset()
    with Checkpointer(root, store=disk) as ckpt:
        ckpt.save(1, saved, blocking=blocking)
    assert len(calls) > 2
    assert all(open_checkpoint(root).read(name).tobytes() == array.tobytes() for name, array in ARRAYS.items())


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_copy_that_ends_after_the_writing_has_begun_commits_nothing(root, monkeypatch, error):
    def fail(call):
        if call == 3:
            raise error

    saved = weights()
    before_each_call(monkeypatch, "copy_out", fail)
    with Checkpointer(root, store=Signalling("write")) as ckpt:
        with pytest.raises(SaveFailedError if error is RuntimeError else error):
            ckpt.save(1, saved).wait()
        ckpt.save(2, saved)
    assert steps_in(root) == [2]


def test_later_bytes_are_read_while_earlier_ones_go_up(root, monkeypatch):
    def await_another_read(call):
        if call == 1:
            assert all(disk.transfers.acquire(timeout=30) for _ in range(3))

    with Checkpointer(root) as ckpt:
        ckpt.save(1, ARRAYS)
    fresh, disk = weights({name: 0 * array for name, array in ARRAYS.items()}), Signalling("read_into")
    monkeypatch.setattr(staging, "_SMALLEST_SLOT", 1 << 20)
    calls = before_each_call(monkeypatch, "copy_ranges_in", await_another_read)
    with Checkpointer(root, store=disk) as ckpt:
        ckpt.resume(fresh, memory_budget=8 << 20)
    assert len(calls) > len(ARRAYS)
    assert all(raw_bytes(fresh[name]) == array.tobytes() for name, array in ARRAYS.items())
