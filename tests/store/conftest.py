from contextlib import closing

import pytest

from mindformers_ckpt import Location, locate
from mindformers_ckpt.store.memory import MemoryStore
from mindformers_ckpt.store.peer import JobKey, PeerClient, PeerServer, PeerStore
from tests.support.buckets import in_memory


@pytest.fixture
def peer():
    """A folder in the memory of a peer, which offers everything in it."""
    key, store = JobKey.generate(), MemoryStore()
    server = PeerServer("127.0.0.1", key, lambda _, name: Location(store, name))
    with closing(server), closing(PeerClient(key, 60)) as client:
        yield Location(PeerStore(client, server.endpoint), "top")


@pytest.fixture(params=["posix", "minio", "versioned", "rclone", "azurite", "gcs", "memory", "peer"])
def top(request, tmp_path, servers):
    """An empty folder in each kind of store."""
    if request.param == "peer":
        return request.getfixturevalue("peer")
    if request.param in ("posix", "memory"):
        return locate(tmp_path) if request.param == "posix" else in_memory()
    return servers(request.param).fresh_root()
