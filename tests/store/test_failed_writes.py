"""A write that fails leaves nothing behind, and an outage takes no longer than the manual says."""

import errno
import fcntl
from itertools import count
from types import SimpleNamespace

import pytest

from mindformers_ckpt import Checkpointer, StorageError, locate
from mindformers_ckpt.formats.file_copy import FileCopy, copy_files
from mindformers_ckpt.root.publish_rename import RenamePublisher
from mindformers_ckpt.store import bucket, posix
from mindformers_ckpt.store.bucket import NoAnswerError
from tests.support.buckets import MemoryBucket
from tests.support.disks import FailingDisk
from tests.support.steps import resumed, write_steps


@pytest.mark.parametrize("options", [{}, {"durable": False}, {"only_if_absent": True}], ids=str)
def test_a_put_leaves_no_draft_whichever_call_fails(tmp_path, options):
    for at in count():
        disk = FailingDisk(code=errno.ENOSPC)
        disk.arm(at, persistent=False)
        try:
            locate(tmp_path / "file", store=disk).put(b"data", **options)
            break
        except StorageError as error:
            assert "No space left" in str(error)
        assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} in ({}, {"file": b"data"})
    assert at >= 2


@pytest.mark.parametrize("failing", ["write", "sync", "rename"])
def test_a_copy_leaves_no_draft(tmp_path, failing):
    (tmp_path / "source").write_bytes(b"data")
    disk = FailingDisk(lambda call, _: call == failing)
    disk.arm()
    top = locate(tmp_path, store=disk)
    create = RenamePublisher(top, lambda: None).create
    with pytest.raises(StorageError):
        copy_files(
            [FileCopy(top / "source", top / "target", 4)],
            lambda file, *sizes: create(file, top, *sizes),
            lambda _: None,
        )
    assert top.list() == ["source"]


def test_a_store_that_hangs_is_tried_for_a_minute_and_then_only_briefly(monkeypatch):
    store, tries = MemoryBucket(), []
    monkeypatch.setattr(bucket, "time", SimpleNamespace(monotonic=lambda: 20.0 * len(tries)))

    def hang():
        tries.append(None)
        raise NoAnswerError("timed out")

    def tries_of_one_request():
        tries.clear()
        with pytest.raises(NoAnswerError):
            store.request("read", "key", hang)
        return len(tries)

    for _ in range(2):
        store.put("key", b"")
        assert [tries_of_one_request(), tries_of_one_request()] == [4, 3]


@pytest.mark.parametrize("mount", ["bucket {} fuse.gcsfuse", "mountpoint-s3 {} fuse", "blobfuse2 {} fuse"])
def test_a_mount_of_a_bucket_is_refused(tmp_path, monkeypatch, mount):
    monkeypatch.setattr(posix, "MOUNTS", tmp_path / "mounts")
    posix.MOUNTS.write_text(f"disk / ext4 rw 0 0\n{mount.format(tmp_path.resolve())} rw 0 0\n")
    with pytest.raises(StorageError, match="mount of a bucket"):
        Checkpointer(tmp_path / "run")


def test_a_python_from_conda_can_save(root, monkeypatch):
    monkeypatch.delattr(fcntl, "F_GET_SEALS", raising=False)
    write_steps(root, 1)
    assert resumed(root).step == 1
