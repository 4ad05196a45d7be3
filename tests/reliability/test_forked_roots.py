"""Two roots that were trained on from one copy give their steps the same lineage. A root may come to hold both."""

import shutil

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, offline
from tests.support.steps import folder, resume, resumed, save, write_steps


@pytest.fixture
def merged(tmp_path):
    """A root with steps 30 and 35, each of which is its run's second commit. The tracker names step 35."""
    root, fork = tmp_path / "root", tmp_path / "fork"
    write_steps(root, 10)
    offline.copy(root, fork)
    write_steps(root, 35)
    write_steps(fork, 30)
    offline.copy(fork, root, overwrite=True)
    return root


def test_a_rollback_goes_to_the_step_that_it_was_given(merged):
    for step in (10, 35, 30, 35):
        assert offline.rollback(merged, step).step == step
        assert resumed(merged).step == step


@pytest.mark.parametrize("step", [30, 35])
def test_a_diverged_save_leaves_the_run_on_the_step_that_it_resumed(merged, step):
    with Checkpointer(merged) as ckpt:
        resume(ckpt, path=folder(merged, step))
        save(ckpt, 40, np.nan)
    assert resumed(merged).step == step


@pytest.mark.parametrize("step", [30, 35])
def test_so_do_local_steps_that_are_lost(merged, tmp_path, step):
    with Checkpointer(merged, local=tmp_path / "local") as ckpt:
        resume(ckpt, path=folder(merged, step))
        save(ckpt, 40, local_only=True)
    shutil.rmtree(tmp_path / "local")
    assert resumed(merged).step == step
