from pathlib import Path

import pytest

from tests.support.processes import msrun
from tests.support.steps import steps_in


@pytest.mark.slow
def test_real_ranks_change_their_tp_and_fsdp_split(root, tmp_path):
    for log in msrun(4, Path(__file__).with_name("resharding_job.py"), [root], tmp_path / "logs"):
        assert log.count("verified") == 6
        assert log.count("refused on rank 3: step must be") == 2
        assert "no group: on rank 2, 3: could not make a group of ranks 2, 3" in log
        assert "closed after the shutdown" in log
    assert steps_in(root / "closed") == steps_in(root / "left-open") == [1]
