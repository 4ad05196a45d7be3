"""A job that has never lost its lock does not take the step that it found for another job's work."""

from unittest.mock import patch

import pytest

from mindformers_ckpt import Checkpointer, SaveFailedError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.formats.native.index_writer import IndexWriter
from tests.support.steps import folder, resume, resumed, save, write_steps


def test_saves_go_on_after_a_failure_in_a_root_that_had_to_be_recovered(tmp_path):
    write_steps(tmp_path, 10)
    step = folder(tmp_path, 10)
    step.rename(tmp_path / (paths.REPLACED + step.name))  # as a kill leaves it while the step is saved again
    with Checkpointer(tmp_path) as ckpt:
        assert resume(ckpt).step == 10
        with patch.object(IndexWriter, "write", side_effect=OSError("EIO")), pytest.raises(SaveFailedError):
            save(ckpt, 20, blocking=True)
        save(ckpt, 30, blocking=True)
    assert resumed(tmp_path).step == 30
