import pytest

from mindformers_ckpt import locate
from tests.support.buckets import in_memory
from tests.support.servers import fresh_url


@pytest.fixture(params=["posix", "memory"])
def root(request, tmp_path):
    """A root of each kind of store, within this process."""
    return in_memory() if request.param == "memory" else locate(tmp_path / "ckpt")


@pytest.fixture(params=["posix", "minio"])
def shared_root(request, tmp_path, servers, monkeypatch):
    """A root that other processes can reach too."""
    if request.param == "posix":
        return locate(tmp_path / "ckpt")
    monkeypatch.setenv("AWS_ENDPOINT_URL", servers("minio").endpoint)
    return locate(fresh_url())
