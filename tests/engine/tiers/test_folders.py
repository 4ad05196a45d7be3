"""A local folder belongs to one root and one user, and holds no more than the manual says."""

import os
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, StorageError, offline
from mindformers_ckpt.root import local_folder
from tests.support.buckets import in_memory
from tests.support.steps import resume, save

needs_two_users = pytest.mark.skipif(os.geteuid() != 0, reason="only the superuser can act as other users")


def killed_after_local_step(root, local, step):
    ckpt = Checkpointer(root, local=local)
    resume(ckpt)
    save(ckpt, step, local_only=True).wait()
    ckpt.close(after_error=True)


def resumed_step(root, local):
    with Checkpointer(root, local=local) as ckpt:
        return (report := resume(ckpt)) and report.step


def test_roots_of_one_name_on_two_servers_keep_their_own_local_steps(tmp_path):
    roots = [in_memory(), in_memory()]
    for step, root in enumerate(roots, 1):
        root.store.endpoint = f"https://server{step}"
        killed_after_local_step(root, tmp_path, step)
    assert [resumed_step(root, tmp_path) for root in roots] == [1, 2]


def test_so_do_two_volumes_on_one_path_and_a_volume_may_change_its_name(tmp_path, monkeypatch):
    root, local = tmp_path / "root", tmp_path / "local"
    for step, volume in enumerate(["first", "second"], 1):
        monkeypatch.setattr(local_folder, "_volume_of", lambda _, volume=volume: volume)
        killed_after_local_step(root, local, step)
        root.rename(tmp_path / volume)
    (tmp_path / "first").rename(root)
    assert sorted(step.status for run in offline.list_local(local) for step in run.steps) == ["newer", "unknown"]
    assert resumed_step(root, local) == 1


def test_a_root_that_was_emptied_but_for_its_hidden_files_starts_afresh(tmp_path):
    root, local = tmp_path / "root", tmp_path / "local"
    killed_after_local_step(root, local, 1)
    for path in root.glob("[!.]*"):
        path.unlink()
    assert resumed_step(root, local) is None


def test_pruning_keeps_the_base_of_a_local_step(tmp_path):
    root, local, frozen = tmp_path / "root", tmp_path / "local", {"frozen": np.arange(9.0)}
    with Checkpointer(root) as ckpt:
        base = ckpt.save(0, frozen, {"m": np.zeros(2)}).wait()
    with Checkpointer(root, local=local, base=base, keep_last=1) as ckpt:
        ckpt.resume(frozen, {"m": np.zeros(2)})
        ckpt.save(1, frozen, {"m": np.ones(2)}, trainable_only=True, local_only=True)
        ckpt.save(2, {"frozen": np.zeros(9)})
    offline.prune(root, keep_last=1, delete=True)
    with Checkpointer(root, local=local) as ckpt:
        assert ckpt.resume(model := {"frozen": np.zeros(9)}, {"m": np.zeros(2)}).step == 1
    assert model["frozen"][-1] == 8


@pytest.mark.parametrize("hosts", [[1, 0, 2], [1, 2, 0], [2, 0, 1]])
def test_a_restart_on_other_hosts_never_holds_more_than_four_shares(site, hosts):
    def count():
        return max(len(list(site.local(host).glob("*/[sd]*-*"))) for host in hosts)

    def job(ckpt, model):
        report, most = ckpt.resume(*model.state), 0
        ckpt.prepare(*model.state)
        first = report.step + 1 if report else 1
        for step in range(first, first + 4):
            ckpt.wait()
            ckpt.group.all_reduce(np.zeros(1, np.int32))
            most = max(most, count())
            ckpt.group.all_reduce(np.zeros(1, np.int32))
            ckpt.save(step, *model.become(step), local_only=True)
        return most

    assert max(site.run([0, 1, 2], job) + site.run(hosts, job)) == 4


@needs_two_users
def test_two_users_share_a_local_folder_and_cannot_look_into_each_others(tmp_path):
    killed_after_local_step(root := in_memory(), tmp_path, 1)  # also imports what other users may not read
    assert resumed_step(root, tmp_path) == offline.list_local(tmp_path)[0].steps[0].step
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        os.chmod(shared, 0o1777)
        local = Path(shared, "run")
        for user in (1001, 1002):
            os.seteuid(user)
            try:
                killed_after_local_step(root := in_memory(), local, user)
                assert resumed_step(root, local) == user and len(offline.list_local(local)) == 1
            finally:
                os.seteuid(0)
        found = sorted((status.st_uid, stat.S_IMODE(status.st_mode)) for status in map(Path.stat, local.iterdir()))
    assert found == [(1001, 0o700), (1002, 0o700)]


@pytest.mark.parametrize("trap", ["link", pytest.param("another user's", marks=needs_two_users)])
def test_no_weights_go_into_a_folder_that_is_not_the_jobs_own(tmp_path, trap):
    root, local, elsewhere = tmp_path / "root", tmp_path / "local", tmp_path / "elsewhere"
    with Checkpointer(root, local=local):
        (folder,) = local.iterdir()
    elsewhere.mkdir()
    if trap == "link":
        folder.symlink_to(elsewhere)
    else:
        os.chown(elsewhere.rename(folder), 1003, 1003)
    with pytest.raises(StorageError, match="not a folder of this user"):
        Checkpointer(root, local=local)
    assert not list(folder.iterdir())
