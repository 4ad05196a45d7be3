"""Under torch_npu, just so much memory is pinned as the manual says, and a copy overlaps whether it is or not."""

import gc
import os

import numpy as np
import pytest
import torch
from torch import nn

from mindformers_ckpt import Checkpointer, open_checkpoint
from mindformers_ckpt.runtimes.host import cann_overlap
from mindformers_ckpt.runtimes.pytorch.transfer import PyTorchTransfer
from tests.runtimes.ascend.stand_in import controls, cpu_kernels  # noqa: F401
from tests.runtimes.ascend.stand_in.controls import wait_until
from tests.runtimes.pytorch.models import assert_same, raw_bytes
from tests.runtimes.pytorch.processes import in_fresh_process

MB, SLACK = 1 << 20, 256 << 10


def weights(count=4):
    """Of 2 MB each."""
    model = nn.ParameterList(torch.randn(MB // 2).to("npu") for _ in range(count))
    return model, torch.optim.SGD(model.parameters())


def pinned_bytes():
    gc.collect()
    return controls.card.pinned_bytes


def test_a_save_pins_its_snapshot_until_close_and_a_load_half_its_budget(root, card):
    job, before = weights(), pinned_bytes()
    card.reset()
    with Checkpointer(root) as ckpt:
        ckpt.save(1, *job)
    assert 8 * MB <= card.peak_pinned_bytes - before < 8 * MB + SLACK and card.pageable_bytes < SLACK
    assert pinned_bytes() == before
    card.reset()
    with Checkpointer(root) as ckpt:
        ckpt.resume(*job, memory_budget=8 * MB)
        assert 0 < card.peak_pinned_bytes - before < 4 * MB + SLACK and pinned_bytes() == before


@pytest.mark.parametrize("refusal", [None, "refuses_pinning", "feigns_pinning"])
@pytest.mark.parametrize("is_tiered", [False, True])
def test_a_copy_overlaps_in_bounded_pieces_and_a_refusal_to_pin_is_seen(
    root, card, caplog, monkeypatch, refusal, is_tiered
):
    monkeypatch.setattr(cann_overlap, "PIECE_BYTES", MB // 2)
    job, fresh, local = weights(), weights(), root.with_name("memory") if is_tiered else None
    if refusal:
        setattr(card, refusal, True)
    with Checkpointer(root, local=local, overlap=True) as ckpt:
        ckpt.prepare(*job)
        with card.busy():
            ckpt.save(1, *job, local_only=is_tiered)
            torch.npu.current_stream().synchronize()  # the sums are done, and the next forward pass runs
            assert wait_until(lambda: card.bytes_in_flight > MB)
            assert torch.ones(1).to("npu").item() == 1  # as a job reads its loss
    assert card.peak_bytes_in_flight < 2 * MB and 8 * MB <= card.bytes_to_host < 8 * MB + SLACK
    assert (card.pageable_bytes > SLACK) == ("could not be pinned" in caplog.text) == bool(refusal)
    with Checkpointer(root, local=local) as ckpt:
        assert ckpt.resume(*fresh).tier == ("local" if is_tiered else "root")
    assert_same(fresh[0].state_dict(), job[0].state_dict())


def overlap_on_an_older_driver():
    os.environ.update(STAND_IN_DRIVER="25.2.0", STAND_IN_SOC="Ascend910_9391")
    tensors = [torch.randn(MB // 4).to("npu") for _ in range(4)]
    transfer = PyTorchTransfer(tensors)
    buffers = np.split(transfer.allocate(4 * MB), 4)
    assert not torch.from_numpy(buffers[1]).is_pinned()  # so each of torch_npu's own copies would wait
    for _ in range(2):  # only the first round tries the card's sums
        copy = transfer.overlapped_copy()
        controls.card.reset()
        copy.begin(tensors, buffers)
        waited = controls.card.stream_waits, controls.card.bytes_to_host
        copy.finish()
    assert waited == (0, 0)
    assert [buffer.tobytes() for buffer in buffers] == list(map(raw_bytes, tensors))


def test_a_copy_overlaps_on_a_driver_that_hides_pinned_memory_from_torch_npu():
    in_fresh_process(overlap_on_an_older_driver)


def save_from_a_card_that_is_not_the_current_one(root):
    model = nn.ParameterList([torch.randn(MB // 2).to("npu:5")])
    opened = controls.card.opened()
    for step, options in enumerate([{}, {"overlap": True}, {"overlap": True, "local": root.with_name("memory")}]):
        with Checkpointer(root, **options) as ckpt:
            ckpt.resume(model, optimizer := torch.optim.SGD(model.parameters()))
            ckpt.save(step, model, optimizer)
    assert controls.card.opened() == opened
    assert open_checkpoint(root).read("0").tobytes() == raw_bytes(model[0])


def test_the_card_is_found_from_the_tensors(root):
    in_fresh_process(save_from_a_card_that_is_not_the_current_one, root)
