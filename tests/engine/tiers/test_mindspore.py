from pathlib import Path

import pytest

from tests.support.processes import msrun


@pytest.mark.slow
def test_real_ranks_resume_from_their_own_memory_and_from_a_peer(tmp_path):
    for log in msrun(2, Path(__file__).with_name("mindspore_job.py"), [tmp_path], tmp_path / "logs"):
        assert log.count("verified") == 3
