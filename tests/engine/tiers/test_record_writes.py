"""A write of the root's record that fails neither costs a local step nor revives one."""

from unittest.mock import patch

import pytest

from mindformers_ckpt import Checkpointer, StorageError
from mindformers_ckpt.formats import paths
from mindformers_ckpt.root.publish_rename import RenamePublisher
from mindformers_ckpt.store.location import locate
from tests.engine.tiers.test_folders import killed_after_local_step, resumed_step
from tests.engine.tiers.test_upgrade import as_the_previous_release_left_it
from tests.support.steps import folder, resume, save, write_steps


def failing(name, error=StorageError):
    put = RenamePublisher.put

    def unless_named(self, file, data):
        if file == name:
            raise error("the write has failed")
        put(self, file, data)

    return patch.object(RenamePublisher, "put", unless_named)


@pytest.mark.parametrize("name", [paths.LOCAL_NOTICE, paths.LOCAL_RECORD])
def test_a_record_of_the_previous_release_stays_until_it_is_replaced(tmp_path, name):
    root, local = tmp_path / "root", tmp_path / "local"
    killed_after_local_step(root, local, 5)
    as_the_previous_release_left_it(locate(root), local)
    (root / paths.LOCAL_NOTICE).unlink()
    with failing(name):
        assert resumed_step(root, local) == 5
    assert resumed_step(root, local) == 5


def test_local_steps_count_again_after_a_commit_that_the_record_has_missed(tmp_path):
    root, local = tmp_path / "root", tmp_path / "local"
    with Checkpointer(root, local=local) as ckpt:
        save(ckpt, 10).wait()
        with failing(paths.LOCAL_RECORD):
            save(ckpt, 20).wait()
        save(ckpt, 21, local_only=True).wait()
    assert resumed_step(root, local) == 21


def test_going_back_does_not_revive_an_earlier_jobs_local_step(tmp_path):
    root, local = tmp_path / "root", tmp_path / "local"
    write_steps(root, 10)
    killed_after_local_step(root, local, 12)
    write_steps(root, 20)
    ckpt = Checkpointer(root, local=local)
    resume(ckpt, path=folder(root, 10))
    with failing(paths.LOCAL_RECORD, KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        save(ckpt, 11, local_only=True)
    ckpt.close(after_error=True)
    assert resumed_step(root, local) == 10
