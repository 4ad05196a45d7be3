import pytest

from mindformers_ckpt import locate
from tests.support.buckets import in_memory


@pytest.fixture(params=["posix", "minio", "versioned", "rclone", "azurite", "gcs", "memory"])
def top(request, tmp_path, servers):
    """An empty folder in each kind of store that can be written to."""
    if request.param in ("posix", "memory"):
        return locate(tmp_path) if request.param == "posix" else in_memory()
    return servers(request.param).fresh_root()
