import os
import shutil

import pytest

from tests.runtimes.ascend.stand_in.building import build

# A framework finds CANN as it is imported, so `test_on_card.py` and `test_torch_npu.py` run these in other processes.
collect_ignore = [] if os.environ.get("STAND_IN_CARD") else ["on_card", "on_torch_npu"]


@pytest.fixture(scope="session")
def card_variables(tmp_path_factory):
    """The environment variables that put a new process on the stand-in card."""
    if not (shutil.which("g++") or os.environ.get("CI")):
        pytest.skip("the stand-in for CANN needs g++")
    return build(tmp_path_factory.mktemp("cann"))
