"""A host's table of mounts never keeps an ordinary folder from being read."""

import pytest

from mindformers_ckpt import open_checkpoint
from mindformers_ckpt.store import mounts
from tests.support.steps import write_steps


@pytest.mark.parametrize("table", [None, "disk / ext4 rw 0 0\nstick /media/a\u2028b\rc vfat rw 0 0\n"])
def test_a_step_is_read_with_no_table_or_an_odd_one(tmp_path, monkeypatch, table):
    write_steps(tmp_path / "root", 1)
    if table:
        (tmp_path / "mounts").write_bytes(table.encode())
    monkeypatch.setattr(mounts, "_OWN_TABLE", tmp_path / "mounts")
    monkeypatch.setattr(mounts, "_mounts_if_any_caches", mounts._mounts_if_any_caches.__wrapped__)
    assert (open_checkpoint(tmp_path / "root").read("shared") == 1).all()
