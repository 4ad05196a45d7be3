"""Full disks, steps that cannot be removed, and roots that cannot take a save."""

import errno
import os

import numpy as np
import pytest

from mindformers_ckpt import Checkpointer, InvalidArgumentError, SaveFailedError, StorageError, offline
from mindformers_ckpt.cli.main import run
from mindformers_ckpt.formats.tensor_file import header
from mindformers_ckpt.store import posix
from tests.support.disks import FailingDisk, WatchedDisk
from tests.support.ranks import raises_everywhere, run_ranks
from tests.support.steps import folder, resume, resumed, save, state, steps_in, write_steps


class FullDisk(WatchedDisk):
    """Has no byte free for as long as the root holds more than `room` steps."""

    def __init__(self, root, room):
        self.root, self.room = root, room

    def free_bytes(self, key):
        return 0 if len(steps_in(self.root)) > self.room else 1 << 30

    def around(self, call, path, carry_out, *arguments):
        takes_space = call in ("write", "create") or (call == "make_folder" and not path.exists())
        if takes_space and not self.free_bytes(path) and "data" not in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        return carry_out()


def test_prune_needs_no_room(root, monkeypatch):
    write_steps(root, 1, 2, 3)
    FullDisk(root, 0).use_everywhere(monkeypatch)
    assert offline.prune(root, keep_last=1, delete=True).kept == [3]
    assert sorted(os.listdir(root)) == ["iteration_00000003", "latest_checkpointed_iteration.txt"]


def test_rollback_gets_its_room_from_leftovers(root, monkeypatch):
    write_steps(root, 1, 2)
    (leftover := root / ".mindformers_ckpt/0123456789abcdef").mkdir(parents=True)
    monkeypatch.setattr(FullDisk, "free_bytes", lambda disk, key: 0 if leftover.exists() else 1 << 30)
    FullDisk(root, 0).use_everywhere(monkeypatch)
    assert offline.rollback(root, 1).step == resumed(root).step == 1


@pytest.mark.parametrize("prepares", [False, True])
def test_a_restart_resumes_on_a_full_disk_and_makes_its_own_room(root, prepares):
    def body(group):
        with Checkpointer(root, group=group) as ckpt:
            for step in (1, 2, 3, 4):
                save(ckpt, step)
        group.all_reduce(np.zeros(1, np.int32))
        with Checkpointer(root, keep_last=2, group=group, store=FullDisk(root, 3)) as ckpt:
            assert resume(ckpt).step == 4
            if prepares:
                ckpt.prepare(*state(0, group.rank))
            save(ckpt, 5)

    run_ranks(2, body)
    assert steps_in(root) == [4, 5]


def test_a_full_disk_with_nothing_to_let_go_shows_at_prepare_and_loses_nothing(root):
    write_steps(root, 1, 2)
    with Checkpointer(root, keep_last=2, store=FullDisk(root, 1)) as ckpt:
        assert resume(ckpt).step == 2
        with pytest.raises(StorageError, match="No space left"):
            ckpt.prepare(*state(0))
        with pytest.raises(StorageError, match="No space left"):
            save(ckpt, 3)
    assert steps_in(root) == [1, 2]


@pytest.mark.parametrize("full", [{0}, {1}, {0, 1, 2}], ids=str)
def test_ranks_with_no_room_for_a_message_keep_no_other_waiting(root, full):
    def takes_room(call, path):
        return call == "write" or (call == "make_folder" and not path.exists())

    def body(group):
        disk = FailingDisk(takes_room, errno.ENOSPC)
        with Checkpointer(root, timeout=30, group=group, store=disk) as ckpt:
            save(ckpt, 1).wait()
            if group.rank in full:
                disk.arm()
            with pytest.raises(SaveFailedError, match="No space left") as raised:
                save(ckpt, 2).wait()
            assert "gave no word" not in str(raised.value)
            disk.heal()
            save(ckpt, 3)

    run_ranks(3, body)
    assert steps_in(root) == [1, 3]


@pytest.mark.parametrize("call", ["rename", "remove"])
def test_one_stuck_step_does_not_stop_the_rest(root, call, caplog, monkeypatch, capsys):
    write_steps(root, 1, 2)
    (folder(root, 1) / "stuck").touch()
    disk = FailingDisk(lambda c, path: c == call and path.name in ("iteration_00000001", "stuck"), errno.EACCES)
    disk.arm()
    write_steps(root, 3, 4, 5, 6, keep_last=2, store=disk)
    assert steps_in(root) == [1] * (call == "rename") + [5, 6]
    assert caplog.text.count("cannot be removed") == 1
    disk.use_everywhere(monkeypatch)
    assert run(["prune", str(root), "--keep-last", "1", "--yes"]) != 0
    assert "could not be removed" in capsys.readouterr().out
    assert steps_in(root) == [1] * (call == "rename") + [6]


def test_a_stuck_step_that_is_saved_again_is_kept_aside(root):
    disk = FailingDisk(lambda call, path: call == "rename" and path.name.startswith(".replaced-"), errno.EACCES)
    with Checkpointer(root, keep_last=1, store=disk) as ckpt:
        save(ckpt, 1, 1).wait()
        disk.arm(persistent=False)
        save(ckpt, 1, 2)
        save(ckpt, 2, 3)
    assert resumed(root).extra["value"] == 3 and steps_in(root) == [2]


@pytest.mark.parametrize(("call", "code"), [("resize", errno.ENOSYS), ("write", errno.ESPIPE), ("rename", errno.EXDEV)])
def test_a_file_system_that_lacks_a_call_is_refused_at_once(root, call, code):
    def body(group):
        disk = FailingDisk(lambda c, path: c == call, code)
        disk.arm()
        Checkpointer(root, group=group, store=disk)

    raises_everywhere(2, body, StorageError, "cannot write to", os.strerror(code))


def test_so_is_a_mount_of_a_bucket(tmp_path, monkeypatch):
    mounts = f"/dev/sda / ext4 rw 0 0\nremote: {tmp_path}/my\\040bucket fuse.rclone rw 0 0\n"
    (tmp_path / "mounts").write_text(mounts)
    monkeypatch.setattr(posix, "MOUNTS", tmp_path / "mounts")
    with pytest.raises(StorageError, match=r"mount of a bucket.*URL instead"):
        Checkpointer(tmp_path / "my bucket" / "run")
    write_steps(tmp_path / "my bucket 2", 1)


def test_prepare_finds_a_state_that_cannot_be_saved(root, monkeypatch):
    class SmallDisk(WatchedDisk):
        def free_bytes(self, key):
            return 100

    with Checkpointer(root, store=SmallDisk()) as ckpt, pytest.raises(StorageError, match="MB free"):
        ckpt.prepare(*state(0))
    monkeypatch.setattr(header, "MAX_HEADER_BYTES", 8192)
    with Checkpointer(root) as ckpt, pytest.raises(InvalidArgumentError, match="need a header"):
        ckpt.prepare({f"w{number}": np.ones(1) for number in range(200)})
