import pytest
import torch

from mindformers_ckpt.runtimes.host.transfer import warn_unpinned
from tests.runtimes.ascend.stand_in import controls

CARD = 3  # a thread that has set no device would be on card 0


@pytest.fixture
def card():
    """The stand-in's counters and switches, for a test in this process, which must touch only its own card."""
    torch.npu.set_device(CARD)
    torch.manual_seed(0)
    controls.card.reset()
    warn_unpinned.cache_clear()
    yield controls.card
    assert controls.card.opened() == [CARD] and not controls.card.calls_without_device
