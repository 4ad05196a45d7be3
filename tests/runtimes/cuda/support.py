"""What the tests on CUDA share. All of it also works on real cards."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from tests.runtimes.cuda.stand_in.controls import IS_IN_USE, counters

MB = 1 << 20


def needs_cards(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"this needs {count} cards")


def opened_cards():
    return [number for number in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(number)]


def mistakes():
    return counters().mistakes if IS_IN_USE else 0


def weights(*megabytes, device="cuda"):
    """A model of random weights with these sizes, named 0, 1, 2..., and its optimizer."""
    model = nn.ParameterList(torch.randn(int(size * MB) // 4, device=device) for size in megabytes)
    return model, torch.optim.SGD(model.parameters())


@contextmanager
def only_free(nbytes, device="cuda"):
    """Fill the rest of a card."""
    torch.cuda.empty_cache()
    filler = torch.empty(torch.cuda.mem_get_info(device)[0] - nbytes, dtype=torch.uint8, device=device)
    try:
        yield
    finally:
        del filler
        torch.cuda.empty_cache()
