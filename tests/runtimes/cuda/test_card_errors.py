"""After a card's error, a save raises that error. It neither hangs nor commits old bytes."""

import threading
from unittest.mock import patch

import pytest
import torch

from mindformers_ckpt import Checkpointer, CheckpointError, open_checkpoint
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.runtimes.pytorch import spare_memory
from tests.runtimes.cuda.stand_in.controls import IS_IN_USE, counters
from tests.runtimes.cuda.support import MB, weights
from tests.runtimes.pytorch.processes import in_fresh_process

# The options of the Checkpointer, whether the save blocks, and the card's spare memory.
WAYS = {
    "background": ({}, False, 0),
    "blocking": ({}, True, 0),
    "in place": ({"overlap": True}, False, 0),
    "set aside": ({"overlap": True}, False, 4 * MB),
    "local": ({"overlap": True, "local": True}, False, 2 * MB),
}


def break_the_card():
    if IS_IN_USE:
        counters().has_failed = 1
    else:
        torch._assert_async(torch.zeros(1, dtype=torch.bool, device="cuda"))


def save_on_a_failing_card(folder, way, method):
    """The card fails before the second save, or before that calls a `method` of its snapshot. Return the error."""
    options, blocking, spare = WAYS[way]
    options = options | ({"local": folder / "local"} if "local" in options else {})
    model, optimizer = weights(2, 2)
    has_failed, original = threading.Event(), getattr(Snapshot, method or "feed")

    def fail_first(*arguments):
        if not has_failed.is_set():
            break_the_card()
        has_failed.set()
        return original(*arguments)

    with (
        pytest.raises(CheckpointError) as caught,
        patch.object(spare_memory, "spare_bytes", lambda _: spare),
        Checkpointer(folder / "root", **options) as ckpt,
    ):
        ckpt.save(1, model, optimizer).wait()
        ckpt.wait()
        model[0].data.add_(1)
        if not method:
            break_the_card()
        with patch.object(Snapshot, method or "feed", fail_first):
            ckpt.save(2, model, optimizer, blocking=blocking).wait()
    return str(caught.value)


@pytest.mark.parametrize("way", WAYS)
def test_an_error_before_the_save_is_raised(tmp_path, way):
    assert "CUDA error" in in_fresh_process(save_on_a_failing_card, tmp_path, way, None)
    assert open_checkpoint(tmp_path / "root").step == 1


@pytest.mark.usefixtures("card")  # a real one may have ended the copy by then
@pytest.mark.parametrize(("way", "method"), [("in place", "complete"), ("set aside", "feed"), ("local", "complete")])
def test_an_error_during_an_overlapped_copy_is_raised(tmp_path, way, method):
    assert "illegal memory access" in in_fresh_process(save_on_a_failing_card, tmp_path, way, method)
    assert open_checkpoint(tmp_path / "root").step == 1
