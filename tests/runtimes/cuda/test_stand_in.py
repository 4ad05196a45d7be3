"""The stand-in can fail: it is as strict as the other tests need, and notices each wait that the library drops."""

import ctypes
import resource
import signal
import sys
import threading
from unittest.mock import patch

import pytest
import torch

from mindformers_ckpt import Checkpointer, CheckpointError, open_checkpoint
from mindformers_ckpt.engine.save.snapshot import Snapshot
from mindformers_ckpt.runtimes.pytorch import device_copies, spare_memory
from tests.runtimes.cuda.support import MB, mistakes, weights
from tests.runtimes.pytorch.processes import in_fresh_process

pytestmark = pytest.mark.usefixtures("card")


def test_a_pinned_copy_happens_only_when_something_waits_for_it():
    host, source = torch.zeros(4).pin_memory(), torch.ones(4, device="cuda") * 2
    host.copy_(source, non_blocking=True)
    torch.ones(1000, device="cuda")
    assert host.tolist() == [0] * 4
    torch.cuda.synchronize()
    assert host.tolist() == [2] * 4


def read_card_memory():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(torch.ones(1, device="cuda").data_ptr(), 4)


def test_host_code_that_touches_card_memory_faults():
    with pytest.raises(AssertionError, match=f"exit code {-signal.SIGSEGV}"):
        in_fresh_process(read_card_memory)


def trouble_in_a_save(root, overlap, spare):
    """Save weights that a kernel has just written, and let the next step write them again."""
    (model, optimizer), before = weights(2, 2), mistakes()
    is_training, complete = threading.Event(), Snapshot.complete
    try:
        with (
            patch.object(spare_memory, "spare_bytes", lambda _: spare),
            patch.object(Snapshot, "complete", lambda snapshot: (is_training.wait(60), complete(snapshot))),
            Checkpointer(root, overlap=overlap) as ckpt,
        ):
            ckpt.prepare(model, optimizer)
            for weight in model:
                weight.data.fill_(1)
            ckpt.save(1, model, optimizer)
            if spare:
                model[1].data.add_(1)  # it was set aside
            is_training.set()
            optimizer.step()
            model[0].data.add_(1)
        if not all((open_checkpoint(root).read(name) == 1).all() for name in "01"):
            return "stale bytes"
    except CheckpointError:
        return "a failed save"
    return "a race" if mistakes() > before else None


def drop_each_wait_between_streams(folder):
    """Return the trouble that shows without each one, by the function that it is in and its line."""
    wait_stream, found, dropped = torch.cuda.Stream.wait_stream, {}, None

    def maybe_wait(stream, other):
        caller = sys._getframe(1)
        found.setdefault(place := (caller.f_code.co_name, caller.f_lineno))
        if place != dropped:
            wait_stream(stream, other)

    with patch.object(torch.cuda.Stream, "wait_stream", maybe_wait):
        assert not trouble_in_a_save(folder / "all", True, 2 * MB)
        for dropped in list(found):
            found[dropped] = trouble_in_a_save(folder / f"{dropped}", True, 2 * MB)
    return found


def test_each_wait_between_streams_is_needed(tmp_path):
    found = in_fresh_process(drop_each_wait_between_streams, tmp_path)
    # The one in `send` only decides which copies go first.
    assert len(found) == 5 and [function for (function, _), trouble in found.items() if not trouble] == ["send"]


def drop_a_wait_of_the_host(root, overlap):
    with patch.object(spare_memory.SetAside if overlap else device_copies, "wait_for", lambda *_: None):
        return trouble_in_a_save(root, overlap, 4 * MB * overlap)


@pytest.mark.parametrize("overlap", [False, True])
def test_each_wait_of_the_host_is_needed(root, overlap):
    assert in_fresh_process(drop_a_wait_of_the_host, root, overlap)
