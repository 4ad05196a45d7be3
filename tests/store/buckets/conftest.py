import pytest

from tests.support.buckets import MemoryBucket, in_memory
from tests.support.proxy import Proxy
from tests.support.servers import fresh_url


@pytest.fixture
def minio(servers):
    return servers("minio")


@pytest.fixture
def proxy(minio):
    with Proxy(minio.endpoint) as proxy:
        yield proxy


@pytest.fixture
def root(request, servers):
    """A root in MinIO, or in the store that a test names by indirect parametrisation."""
    name = getattr(request, "param", "minio")
    return in_memory() if name == "memory" else servers(name).fresh_root()


@pytest.fixture
def url(minio, monkeypatch):
    """A root that is reached through the environment alone."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    return fresh_url()


@pytest.fixture(params=["forwards", "backwards"])
def either_order(request, monkeypatch):
    """A real store may carry out the requests that are made at once in any order. The one in memory gets two."""

    def each(store, make, items):
        return [make(item) for item in reversed(list(items))][::-1]

    if request.param == "backwards":
        monkeypatch.setattr(MemoryBucket, "each", each)
        monkeypatch.setattr(MemoryBucket, "at_once", lambda store, *calls: each(store, lambda call: call(), calls))
