"""What a rank serves, and to whom."""

import pickle
from contextlib import closing

import msgspec
import pytest
import zmq

from mindformers_ckpt import StorageError
from mindformers_ckpt.engine.tiers.hosts import Offers, replica_peers_of
from mindformers_ckpt.root.local_folder import LocalFolder, place_of_root
from mindformers_ckpt.store.curve import JobKey
from mindformers_ckpt.store.interface import DeniedError, NotFoundError
from mindformers_ckpt.store.location import Location, locate
from mindformers_ckpt.store.peer import PeerClient, PeerServer, PeerStore


@pytest.fixture
def served(site):
    """A server of one saved step: its key, its endpoint, the requests that got through, and one of its files."""
    site.train([0], local=[1])
    folder = LocalFolder.of(locate(site.local(0)), locate(site.root), place_of_root(locate(site.root)))
    key, requests, offers = JobKey.generate(), [], Offers(folder)

    def offer(name):
        requests.append(name)
        return offers(name)

    with closing(PeerServer("127.0.0.1", key, offer, 30)) as server:
        yield key, server.endpoint, requests, site.files(0, name="*model*")[0]


def test_only_files_that_a_parts_record_names_are_served_and_none_can_be_changed(served):
    key, endpoint, _, file = served
    (file.parent / "other").write_text("not in the record")
    with closing(PeerClient(key, 30)) as client:
        top = Location(PeerStore(client, endpoint), "")
        part = top / file.parent.name
        assert (part / file.name).get(1 << 20) == file.read_bytes()
        for absent in (part / "other", part / "../root.txt", top / "root.txt", part / f"../{part.name}/{file.name}"):
            with pytest.raises(NotFoundError):
                absent.get(1 << 20)
        for change in ((part / file.name).create, (part / file.name).delete, lambda: (part / file.name).put(b"")):
            with pytest.raises(DeniedError):
                change()


def test_a_client_without_the_jobs_key_gets_nothing(served):
    key, endpoint, requests, file = served
    name = f"{file.parent.name}/{file.name}"
    with closing(PeerClient(JobKey.generate(), 0.5)) as client, pytest.raises(StorageError, match="no answer"):
        PeerStore(client, endpoint).get(name, 1 << 20)

    def is_answered(own):
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger = 0
            if own:
                socket.curve_serverkey = key.public
                socket.curve_publickey, socket.curve_secretkey = own.public, own.secret
            socket.connect(f"tcp://{endpoint}")
            socket.send(msgspec.msgpack.encode([name, 0, 100]))
            return bool(socket.poll(30_000 if own == key else 500))

    assert not is_answered(None) and not is_answered(JobKey.generate())  # even knowing the server's public key
    assert requests == []
    assert is_answered(key) and requests == [name]


def test_a_request_that_is_not_valid_is_refused_and_the_server_goes_on(served):
    key, endpoint, requests, _ = served
    invalid = [pickle.dumps(["a", 0, 1]), b"", *map(msgspec.msgpack.encode, (["a", -1, 1], ["a", 0, 1 << 40]))]
    with closing(PeerClient(key, 30)) as client:
        for request in invalid:
            assert b"Error" in client.exchange(endpoint, request, lambda: None)
        assert requests == [] and PeerStore(client, endpoint).stat("a") is None


@pytest.mark.parametrize("ranks_on", [[[0], [1]], [[0, 1, 2], [3], [4, 5]], [[0, 2, 4, 5], [1, 3]]])
def test_every_rank_has_one_keeper_on_another_host(ranks_on):
    kept = [(peer, host) for host in ranks_on for rank in host for peer in replica_peers_of(rank, ranks_on)]
    assert sorted(peer for peer, _ in kept) == sorted(rank for host in ranks_on for rank in host)
    assert all(peer not in host for peer, host in kept)
