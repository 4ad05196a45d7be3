import pytest

from mindformers_ckpt.runtimes.pytorch import pinned_memory, transfer
from tests.runtimes.pytorch.models import CARD, needs_card


@pytest.fixture(params=["cpu", "as a card", pytest.param(CARD, marks=needs_card)])
def device(request, monkeypatch):
    """Runs a test on the CPU, on the CPU through the code that a card takes, and on a card or its stand-in."""
    if request.param == "as a card":
        monkeypatch.setattr(transfer, "is_on_host", lambda _: False)
        monkeypatch.setattr(pinned_memory, "is_pinned", lambda _: True)
    return CARD if request.param == CARD else "cpu"
