import shutil

import pytest

from tests.formats.mindspore.values import JOBS


@pytest.fixture
def job(tmp_path):
    """Gives the `checkpoint` folder of a copy of a job's output, which a test may change."""

    def copy(kind="dp2_tp2"):
        return shutil.copytree(JOBS / kind, tmp_path / kind, copy_function=shutil.copyfile) / "checkpoint"

    return copy
