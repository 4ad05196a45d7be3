"""PyTorch's own checkpoints are read straight from a bucket."""

import pytest

from tests.formats.pytorch.writing import Run, save_dcp, save_file


@pytest.mark.parametrize("write", [save_dcp, save_file])
def test_a_run_carries_on_from_minio(write, servers, root, tmp_path):
    saved, fresh, minio = Run(steps=3), Run(), servers("minio")
    (tmp_path / "theirs").mkdir()
    written = write(saved.state(step=3), tmp_path / "theirs" / "last")
    bucket = minio.fresh_root()
    minio.upload(written.parent, bucket.key)
    report = fresh.resume(root, bucket / written.name)
    assert (report.step, report.missing, report.unexpected) == (3, [], [])
    assert str(report.path).startswith("s3://")
    fresh.assert_trains_like(saved)
