from pathlib import Path

import pytest

from tests.support.processes import msrun


@pytest.mark.slow
def test_real_ranks_change_their_tp_and_fsdp_split(root, tmp_path):
    for log in msrun(4, Path(__file__).with_name("resharding_job.py"), [root], tmp_path / "logs"):
        assert log.count("verified") == 6
        assert log.count("refused on rank 3: step must be") == 2
