from importlib.util import find_spec

import pytest

from tests.runtimes.cuda.stand_in.controls import IS_IN_USE, counters

# `python -m tests.runtimes.cuda` runs these, in an environment that has PyTorch's CUDA build.
collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _card():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA card; `make test-cuda` runs this on a stand-in")
    torch.manual_seed(0)


@pytest.fixture
def card():
    """The stand-in's counters, with all that is not a level set back to zero."""
    if not IS_IN_USE:
        pytest.skip("only the stand-in card can show this")
    own = counters()
    own.bytes_to_host = own.bytes_to_card = own.pageable_bytes = own.most_bytes_in_a_row = 0
    own.peak_pinned = own.pinned
    return own
