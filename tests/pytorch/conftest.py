import pytest
import torch

from mindformers_ckpt.runtimes.pytorch import pinned_memory, transfer
from tests.pytorch.models import needs_cuda


@pytest.fixture(params=["cpu", "as a card", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    """Runs a test on the CPU, on the CPU through the code that a card takes, and on a card."""
    if request.param == "as a card":
        monkeypatch.setattr(transfer, "is_on_host", lambda _: False)
        monkeypatch.setattr(pinned_memory, "is_pinned", lambda _: True)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
