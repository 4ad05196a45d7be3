import tempfile

import pytest
import torch

from mindformers_ckpt import Checkpointer
from mindformers_ckpt.runtimes.pytorch import pinned_memory
from tests.runtimes.pytorch.launching import torchrun
from tests.runtimes.pytorch.models import assert_same, network, train


@pytest.fixture
def local():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


@pytest.mark.parametrize("overlap", [False, True])
def test_training_carries_on_exactly_from_a_local_step(root, local, device, overlap):
    model, fresh = network(device, 768), network(device, 768)
    optimizer, fresh_optimizer = (torch.optim.AdamW(one.parameters()) for one in (model, fresh))
    with Checkpointer(root, local=local, overlap=overlap) as ckpt:
        train(model, optimizer)
        ckpt.prepare(model, optimizer)
        for step in range(1, 6):
            ckpt.save(step, model, optimizer, local_only=step != 2)
            losses = train(model, optimizer, 2)
        if device == "cuda":
            assert pinned_memory.is_pinned(ckpt._saver._stager._last[0].snapshot.bytes_of("0.weight"))
    with Checkpointer(root, local=local) as ckpt:
        report = ckpt.resume(fresh, fresh_optimizer)
    assert (report.step, report.tier) == (5, "local")
    assert train(fresh, fresh_optimizer, 2) == losses
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.slow
def test_real_ranks_resume_from_their_own_memory_and_from_a_peer(tmp_path):
    assert torchrun(2, "-m", "tests.runtimes.pytorch.tiered_job", tmp_path).count("verified") == 6
