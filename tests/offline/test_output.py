import errno
import signal
from itertools import count

import pytest

from mindformers_ckpt import InvalidArgumentError, StorageError, offline
from mindformers_ckpt.offline import TargetLayout
from tests.support.disks import FailingDisk
from tests.support.steps import contents, folder


def test_a_full_disk_at_any_call_leaves_nothing(saved, tmp_path):
    for at in count():
        disk = FailingDisk(
            lambda call, path: call in ("create", "write", "resize", "sync", "make_folder", "sync_folder", "rename"),
            errno.ENOSPC,
        )
        disk.arm(at, persistent=False)
        try:
            offline.reshard(saved, tmp_path / "new" / "out", layout=TargetLayout(tp=2), store=disk)
        except StorageError as error:
            assert "No space left" in str(error)
            assert list(tmp_path.iterdir()) == [saved]
        else:
            break
    assert at > 30 and not disk.failures
    assert offline.diff(saved, tmp_path / "new" / "out").same


@pytest.mark.parametrize(
    ("number", "raised"),
    [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit), (signal.SIGHUP, SystemExit)],
)
def test_a_signal_leaves_nothing(saved, out, number, raised):
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, usual)
    try:
        with pytest.raises(raised):
            offline.reshard(saved, out, progress=lambda done, total: done > total / 2 and signal.raise_signal(number))
    finally:
        assert signal.signal(number, before) == usual
    assert list(out.parent.iterdir()) == [saved]


def test_no_output_overwrites_or_enters_its_source(saved, tmp_path):
    (tmp_path / "link").symlink_to(saved)
    (tmp_path / "file").write_text("mine")
    before = contents(tmp_path)
    for source in (saved, folder(saved, 7)):
        for out in (saved, folder(saved, 7), folder(saved, 8), tmp_path / "link" / "new", tmp_path, tmp_path / "file"):
            with pytest.raises(InvalidArgumentError, match="choose another"):
                offline.reshard(source, out)
    assert contents(tmp_path) == before


def test_an_empty_folder_or_a_link_to_one_is_filled(saved, out, tmp_path):
    out.mkdir()
    (tmp_path / "link").symlink_to(out)
    offline.reshard(saved, tmp_path / "link")
    assert offline.diff(saved, out).same
