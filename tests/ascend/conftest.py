import os

import pytest

from tests.ascend.stand_in.building import build

# MindSpore chooses its device once in a process, so `test_on_card.py` runs these in another.
collect_ignore = [] if os.environ.get("STAND_IN_CARD") else ["on_card"]


@pytest.fixture(scope="session")
def card_variables(tmp_path_factory):
    """The environment variables that put a new process on the stand-in card."""
    return build(tmp_path_factory.mktemp("cann"))
