"""After a card's error under torch_npu, a save raises it. It neither hangs nor commits old bytes.

A failed operator stops torch_npu's task queue for good, so each case has a process of its own.
"""

from contextlib import suppress

import pytest
import torch

from mindformers_ckpt import Checkpointer, CheckpointError
from tests.runtimes.ascend.stand_in.controls import card, wait_until
from tests.runtimes.pytorch.processes import in_fresh_process
from tests.support.steps import steps_in


def save_after(fault, manner, root):
    weight, update = (torch.nn.Parameter(torch.full((1 << 19,), value).to("npu")) for value in (1.0, 2.0))
    job = {"w": weight}, torch.optim.SGD([weight])
    with Checkpointer(root, overlap=manner == "overlap") as ckpt:
        ckpt.save(1, *job).wait()
        if fault == "a kernel's fault":
            weight.data.copy_(update.data)
            card.has_failed = True
        else:
            card.failing_launches = 1
            weight.data.clone()  # the step's last operator
            assert wait_until(lambda: not card.failing_launches)
        if fault == "a refused operator that the job has seen":
            with suppress(RuntimeError):
                torch.npu.synchronize()
        with pytest.raises(CheckpointError):
            ckpt.save(2, *job, blocking=manner == "blocking").wait()


@pytest.mark.parametrize("manner", ["background", "overlap", "blocking"])
@pytest.mark.parametrize(
    "fault", ["a kernel's fault", "a refused operator", "a refused operator that the job has seen"]
)
def test_a_save_raises(root, fault, manner):
    in_fresh_process(save_after, fault, manner, root)
    assert steps_in(root) == [1]
