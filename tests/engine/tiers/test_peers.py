"""What a rank serves, and to whom."""

import pickle
import threading
from contextlib import closing

import pytest
import zmq

from mindformers_ckpt import StorageError
from mindformers_ckpt.engine.tiers.hosts import Offers, replica_peers_of
from mindformers_ckpt.root.local_folder import LocalFolder, place_of_root
from mindformers_ckpt.store.interface import DeniedError, NotFoundError
from mindformers_ckpt.store.location import Location, locate
from mindformers_ckpt.store.peer import JobKey, PeerClient, PeerServer, PeerStore


@pytest.fixture
def served(site):
    """A server of one saved step: its key, its endpoint, the requests that got through, and one of its files."""
    site.train([0], local=[1])
    folder = LocalFolder.of(locate(site.local(0)), locate(site.root), place_of_root(locate(site.root)))
    key, requests, offers = JobKey.generate(), [], Offers(folder)

    def offer(verb, name):
        requests.append(name)
        return offers(verb, name)

    with closing(PeerServer("127.0.0.1", key, offer)) as server:
        yield key, server.endpoint, requests, site.files(0, name="*model*")[0]


def test_only_files_that_a_manifest_names_are_served_and_none_can_be_changed(served):
    key, endpoint, _, file = served
    (file.parent / "other").write_text("not in the manifest")
    with closing(PeerClient(key, 30)) as client:
        top = Location(PeerStore(client, endpoint), "")
        part = top / file.parent.name
        assert (part / file.name).get(1 << 20) == file.read_bytes()
        for absent in (part / "other", part / "../root.txt", top / "root.txt", part / f"../{part.name}/{file.name}"):
            with pytest.raises(NotFoundError):
                absent.get(1 << 20)
        for change in (part.list, (part / file.name).delete, lambda: (part / file.name).put(b"")):
            with pytest.raises(DeniedError):
                change()


def test_a_client_without_the_jobs_key_gets_nothing(served):
    key, endpoint, requests, file = served
    with closing(PeerClient(JobKey.generate(), 0.5)) as client, pytest.raises(StorageError, match="no answer"):
        PeerStore(client, endpoint).get(f"{file.parent.name}/{file.name}", 1 << 20)

    def is_answered(own):
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger = 0
            if own:
                socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = (
                    key.public,
                    own.public,
                    own.secret,
                )
            socket.connect(f"tcp://{endpoint}")
            socket.send_multipart([b"\x92\xa4stat\xa4mail", b""])
            return bool(socket.poll(30_000 if own == key else 500))

    assert not is_answered(None) and not is_answered(JobKey.generate())  # even knowing the server's public key
    assert requests == []
    assert is_answered(key) and requests == ["mail"]


def test_a_request_that_is_not_valid_is_refused_and_the_server_goes_on(served):
    key, endpoint, requests, _ = served
    with closing(PeerClient(key, 30)) as client:
        for frames in ([pickle.dumps(["stat", "mail"]), b""], [b""], [b"\x92\xa4exec\xa1a", b""]):
            assert b"Error" in client.exchange(endpoint, frames, threading.Event())[0].bytes
        assert requests == [] and PeerStore(client, endpoint).stat("mail") is None


@pytest.mark.parametrize("ranks_on", [[[0], [1]], [[0, 1, 2], [3], [4, 5]], [[0, 2, 4, 5], [1, 3]]])
def test_every_rank_has_one_keeper_on_another_host(ranks_on):
    kept = [(peer, host) for host in ranks_on for rank in host for peer in replica_peers_of(rank, ranks_on)]
    assert sorted(peer for peer, _ in kept) == sorted(rank for host in ranks_on for rank in host)
    assert all(peer not in host for peer, host in kept)
