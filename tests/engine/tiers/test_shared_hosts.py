"""Two users on one host, with one `local` folder in a place like /dev/shm."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from mindformers_ckpt import Checkpointer, StorageError
from tests.support.steps import resume, save

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
ONE, OTHER = 60001, 60002


@contextmanager
def acting_as(user):
    os.setegid(user)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


def run_job(root, local, step):
    """Return the step that it resumed from. It leaves its local step behind, as a job that crashes does."""
    ckpt = Checkpointer(root, local=local)
    try:
        report = resume(ckpt)
        save(ckpt, step, local_only=True).wait()
    finally:
        ckpt.close(after_error=True)
    return report and report.step


@pytest.fixture
def shm(tmp_path):
    for step in (1, 2):  # other users may not be able to read the modules that this imports
        run_job(tmp_path / "root", tmp_path / "local", step)
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o1777)
        yield Path(name)


def test_each_user_resumes_their_own_step_and_cannot_read_the_others(shm):
    for expected in (None, 0):
        for user in (ONE, OTHER):
            with acting_as(user):
                found = run_job(shm / f"root-of-{user}", shm / "tier/run", user)
            assert found == (expected if expected is None else user)
    for file in (files := list((shm / "tier").rglob("*.safetensors"))):
        with acting_as(ONE + OTHER - file.stat().st_uid), pytest.raises(PermissionError):
            file.read_bytes()
    assert {file.stat().st_uid for file in files} == {ONE, OTHER}


@pytest.mark.parametrize("trap", ["folder", "link"])
def test_no_weights_go_into_what_another_user_has_put_in_the_jobs_place(shm, trap):
    with acting_as(ONE):
        run_job(shm / "root", shm / "tier", 1)
    (own,) = (shm / "tier").iterdir()
    own.rename(shm / "gone")
    with acting_as(OTHER):
        (theirs := shm / "theirs" if trap == "link" else own).mkdir()
        theirs.chmod(0o2777)
        if trap == "link":
            own.symlink_to(theirs)
    with acting_as(ONE), pytest.raises(StorageError, match="not a folder of this user"):
        run_job(shm / "root", shm / "tier", 2)
    assert not list(theirs.iterdir())
