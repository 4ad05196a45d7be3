"""Hosts whose C library has no `statx` still read from NFS."""

import errno
from types import SimpleNamespace

from mindformers_ckpt.store import mounts


def test_names_are_still_confirmed(tmp_path, monkeypatch):
    monkeypatch.setattr(mounts, "_libc", SimpleNamespace())
    (tmp_path / "file").touch()
    assert [mounts.ask_server(tmp_path / name) for name in (".", "file", "absent")] == [0, 0, errno.ENOENT]
