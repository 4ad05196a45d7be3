from contextlib import closing

import pytest

from mindformers_ckpt import Location, locate
from mindformers_ckpt.store.gcs_azure import ObstoreBucket
from mindformers_ckpt.store.memory import MemoryStore
from mindformers_ckpt.store.peer import JobKey, PeerClient, PeerServer, PeerStore
from tests.support.buckets import in_memory
from tests.support.servers import BUCKET, KEY, SECRET, fresh_url, storage_options


@pytest.fixture
def peer():
    """A folder in the memory of a peer, which offers everything in it."""
    key, store = JobKey.generate(), MemoryStore()
    server = PeerServer("127.0.0.1", key, lambda _, name: Location(store, name))
    with closing(server), closing(PeerClient(key, 60)) as client:
        yield Location(PeerStore(client, server.endpoint), "top")


@pytest.fixture(params=["posix", "minio", "rclone", "obstore", "memory", "peer"])
def top(request, tmp_path, servers):
    """An empty folder in each kind of store. The client of gs:// and az:// can speak to an S3 server too."""
    if request.param == "peer":
        return request.getfixturevalue("peer")
    if request.param in ("posix", "memory"):
        return locate(tmp_path) if request.param == "posix" else in_memory()
    endpoint = servers("rclone" if request.param == "rclone" else "minio").endpoint
    top = locate(fresh_url(), storage_options=storage_options(endpoint))
    if request.param != "obstore":
        return top
    options = {"endpoint": endpoint, "access_key_id": KEY, "secret_access_key": SECRET}
    store = ObstoreBucket("s3", BUCKET, {**options, "client_options": {"allow_http": True}})
    return Location(store, top.key, None, top.storage_options)
