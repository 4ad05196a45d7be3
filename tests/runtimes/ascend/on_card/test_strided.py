"""A strided tensor takes little card memory, and each of its bytes is copied once."""

import mindspore as ms
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindformers_ckpt import Checkpointer, PosixStore, load_checkpoint, open_checkpoint
from mindformers_ckpt.runtimes.host import blocks
from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer
from tests.runtimes.ascend.tensors import noise, on_card
from tests.support.tensors import raw_bytes

BLOCK_BYTES, SLACK = 128 << 10, 32 << 10
VIEWS = {
    "transposed": ((700, 600), lambda whole: whole.T),
    "two long rows": ((200_000, 2), lambda whole: whole.T),
    "channels last": ((2, 60, 70, 48), lambda whole: whole.transpose((0, 3, 1, 2))),
    "some columns": ((600, 800), lambda whole: whole[:, 50:750]),
}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", BLOCK_BYTES)
    monkeypatch.setattr(PosixStore, "limits", PosixStore.limits._replace(part_bytes=256 << 10))


def card_memory_taken_by(action):
    ms.runtime.synchronize()
    ms.runtime.reset_max_memory_allocated()
    before = ms.runtime.memory_allocated()
    action()
    return ms.runtime.max_memory_allocated() - before


@pytest.mark.parametrize("manner", ["background", "overlap", "blocking"])
@pytest.mark.parametrize("kind", VIEWS)
def test_a_save_and_a_load_pass_it_in_blocks(root, card, kind, manner):
    shape, view = VIEWS[kind]
    values, expected = noise(shape), noise(shape, seed=1)
    saved, fresh, nbytes = on_card(values), on_card(expected.copy()), view(values).nbytes
    view(expected)[:] = view(values)

    def save():
        with Checkpointer(root, overlap=manner == "overlap") as ckpt:
            ckpt.save(1, {"w": view(saved)}, {"global_step": np.ones(1, np.int32)}, blocking=manner == "blocking")

    for action in (save, lambda: load_checkpoint(root, {"w": view(fresh)}, memory_budget=1 << 20)):
        card.reset()
        assert card_memory_taken_by(action) <= BLOCK_BYTES + SLACK
        assert card.bytes_within_card <= nbytes + SLACK and card.bytes_to_host + card.bytes_to_card <= nbytes + SLACK
    assert open_checkpoint(root).read("w").tobytes() == view(values).tobytes()
    assert raw_bytes(fresh) == expected.tobytes()


@settings(max_examples=40)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(1, 20), st.data())
def test_any_range_of_any_permutation_goes_out_and_in(shape, block_size, data):
    blocks.BLOCK_BYTES = 4 * block_size
    order, values = tuple(data.draw(st.permutations(range(len(shape))))), noise(shape, "int32")
    first = data.draw(st.integers(0, values.size - 1))
    end = data.draw(st.integers(first + 1, values.size))
    whole, buffer, transfer = on_card(values.copy()), np.empty(4 * (end - first), np.uint8), MindSporeTransfer()
    transfer.copy_ranges_out([whole.transpose(order)], [4 * first], [buffer])
    assert buffer.tobytes() == values.transpose(order).flat[first:end].tobytes()
    transfer.copy_ranges_in([whole.transpose(order)], [4 * first], [~buffer])
    values.transpose(order).flat[first:end] = (~buffer).view(np.int32)
    assert raw_bytes(whole) == values.tobytes()
