import gc
import time

import mindspore as ms
import pytest

from mindformers_ckpt.runtimes.host.transfer import warn_unpinned
from mindformers_ckpt.runtimes.mindspore import device_overlap
from tests.runtimes.ascend.stand_in import controls

CARD = 3  # a thread that has set no device would be on card 0
ms.set_device("Ascend", CARD)


@pytest.fixture(autouse=True)
def card():
    """The stand-in's counters and switches.

    Every test must leave no copy in flight and no memory pinned, and touch only its own card.
    """
    ms.runtime.current_stream()  # opens the card
    controls.card.reset()
    warn_unpinned.cache_clear()
    device_overlap._sums_agree_with_the_host.cache_clear()
    yield controls.card
    controls.card.has_failed = controls.card.is_busy = False
    assert controls.card.bytes_in_flight == 0
    assert controls.card.opened() == [CARD] and not controls.card.calls_without_device
    deadline = time.monotonic() + 5
    while controls.card.pinned_bytes and time.monotonic() < deadline:
        gc.collect()
    assert controls.card.pinned_bytes == 0
