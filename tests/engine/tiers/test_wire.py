"""What crosses between two ranks, as a relay on loopback sees it, and what happens if the relay meddles."""

import random
import select
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from mindformers_ckpt import StorageError
from mindformers_ckpt.store import bulk, peer
from mindformers_ckpt.store.bulk import TAG_BYTES, TICKET_BYTES
from mindformers_ckpt.store.curve import JobKey
from mindformers_ckpt.store.host_files import map_file
from mindformers_ckpt.store.location import locate
from mindformers_ckpt.store.peer import PeerClient, PeerServer, PeerStore
from tests.engine.tiers.cluster import wait_until

PIECE = 64 << 10
SEALED = PIECE + TAG_BYTES
DATA = random.Random(1).randbytes(4 * PIECE)


class Wire(ExitStack):
    """A server of one file, and a client of it."""

    def __init__(self, folder, patience=30, address="127.0.0.1"):
        super().__init__()
        (folder / "file").write_bytes(DATA)
        self.path, key = locate(folder / "file"), JobKey.generate()
        self.server = self.enter_context(closing(PeerServer(address, key, lambda _: self.path, patience)))
        self.client = self.enter_context(closing(PeerClient(key, patience)))
        self.stop = threading.Event()
        self.store = PeerStore(self.client, self.server.endpoint, self.stop)

    def read(self):
        return self.store.open("file").read(0, len(DATA))

    def relay(self, forward):
        """Return a port whose first connection is handed to `forward`."""
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(30)

        def run():
            with suppress(OSError), listener.accept()[0] as near:
                forward(near)

        (thread := threading.Thread(target=run)).start()
        self.callback(thread.join)
        self.callback(self.client.hang_up)
        return listener.getsockname()[1]

    def divert_ranges(self, forward):
        """The next range goes to `forward(connection, port)`, with the port that it was meant for."""
        receive = partial(bulk.BulkClient.receive, self.client.bulk)

        def diverted(host, grant, *more):
            del self.client.bulk.receive
            receive(host, replace(grant, port=self.relay(lambda near: forward(near, grant.port))), *more)

        self.client.bulk.receive = diverted

    def meddle(self, change):
        """The next range reaches the client as `change` returns it."""

        def forward(near, port):
            near.sendall(change(ask(port, near.recv(TICKET_BYTES, socket.MSG_WAITALL))))

        self.divert_ranges(forward)


def ask(port, ticket):
    with socket.create_connection(("127.0.0.1", port)) as far, suppress(ConnectionResetError):
        far.sendall(ticket)
        return far.recv(4 * SEALED, socket.MSG_WAITALL)
    return b""


def record(seen, near, port):
    with socket.create_connection(("127.0.0.1", port)) as far:
        while ready := select.select([near, far], [], [], 30)[0]:
            if not (data := ready[0].recv(1 << 16)):
                return
            seen += data
            (far if ready[0] is near else near).sendall(data)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(bulk, "PIECE_BYTES", PIECE)


@pytest.fixture
def wire(tmp_path):
    with Wire(tmp_path) as made:
        yield made


@pytest.mark.parametrize("is_mapped", [False, True])
def test_any_range_arrives_in_any_buffers_and_ends_with_the_file(wire, monkeypatch, is_mapped):
    monkeypatch.setattr(peer, "LARGEST_READ", 3 * PIECE)
    mapping = map_file(wire.path, len(DATA)) if is_mapped else None
    chance = random.Random(2)
    for _ in range(100):
        offset = chance.choice([0, PIECE, len(DATA), chance.randrange(len(DATA) + 9)])
        sizes = [chance.choice([0, 7, PIECE, chance.randrange(5 * PIECE)]) for _ in range(chance.randrange(1, 4))]
        buffers = [chance.choice([bytearray, partial(np.zeros, dtype=np.uint8)])(size) for size in sizes]
        count = wire.store.open("file").read_into(buffers, offset)
        assert b"".join(buffers)[:count] == DATA[offset : offset + sum(sizes)]
    assert wire.store.get("file", len(DATA)) == DATA
    del mapping


def test_neither_plaintext_nor_a_key_crosses(wire):
    control, ranges, grants = bytearray(), bytearray(), []
    grant = wire.server._bulk.grant
    wire.server._bulk.grant = lambda *arguments: grants.append(grant(*arguments)) or grants[-1]
    port = wire.relay(lambda near: record(control, near, int(wire.server.endpoint.rpartition(":")[2])))
    wire.store = PeerStore(wire.client, f"127.0.0.1:{port}")
    wire.divert_ranges(partial(record, ranges))
    assert wire.read() == DATA and wire.store.open("private name").read(0, PIECE) == DATA[:PIECE]
    assert len(control) > PIECE and len(ranges) == TICKET_BYTES + 4 * SEALED
    for secret in (grants[0].key, b"private name", *(DATA[start : start + 16] for start in range(0, len(DATA), 4096))):
        assert secret not in control and secret not in ranges


def flipped(offset):
    return lambda stream: stream[:offset] + bytes([stream[offset] ^ 1]) + stream[offset + 1 :]


HARMS = {
    "first byte": flipped(0),
    "last byte of data": flipped(4 * SEALED - TAG_BYTES - 1),
    "last tag": flipped(4 * SEALED - 1),
    "cut at once": lambda stream: b"",
    "cut between pieces": lambda stream: stream[: 3 * SEALED],
    "cut in the last tag": lambda stream: stream[:-1],
    "swapped": lambda stream: stream[SEALED : 2 * SEALED] + stream[:SEALED] + stream[2 * SEALED :],
    "repeated": lambda stream: stream[:SEALED] + stream[: 3 * SEALED],
    "plain": lambda stream: DATA + bytes(4 * TAG_BYTES),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_stream_that_was_changed_cut_or_reordered_is_refused(wire, harm):
    wire.meddle(lambda stream: stream)
    assert wire.read() == DATA
    wire.meddle(HARMS[harm])
    with pytest.raises(StorageError, match="ended too early" if "cut" in harm else "changed on their way"):
        wire.read()
    assert wire.read() == DATA


def test_a_recording_of_the_same_range_is_refused(wire):
    streams = []
    wire.meddle(lambda stream: streams.append(stream) or stream)
    assert wire.read() == DATA
    wire.meddle(lambda _: streams[0])
    with pytest.raises(StorageError, match="changed on their way"):
        wire.read()


def test_only_a_ticket_that_is_new_gets_any_bytes(wire):
    grant = wire.server._bulk.grant(wire.path, 0, len(DATA))
    assert ask(grant.port, bytes(TICKET_BYTES)) == b""
    assert len(ask(grant.port, grant.ticket)) == 4 * SEALED
    assert ask(grant.port, grant.ticket) == b""  # a second stream would use the key's nonces again
    wire.server._bulk._patience = -1
    assert ask(grant.port, wire.server._bulk.grant(wire.path, 0, len(DATA)).ticket) == b""


def test_connections_that_show_no_ticket_hold_no_thread_and_are_dropped(wire):
    server, address = wire.server._bulk, ("127.0.0.1", wire.server._bulk._port)
    idle = [wire.enter_context(socket.create_connection(address, 30)) for _ in range(2 * bulk.SENDERS)]
    for connection in idle:
        connection.send(b"!")
    assert wire.read() == DATA
    wait_until(lambda: len(server._strangers) == len(idle))
    server._strangers = dict.fromkeys(server._strangers, 0.0)  # their time is up
    assert ask(address[1], bytes(TICKET_BYTES)) == b""
    for connection in idle:
        with suppress(ConnectionResetError):
            assert connection.recv(1) == b""


@pytest.mark.parametrize("end", ["no answer within 0.2 s", "the job is ending"])
def test_the_wait_for_a_stream_that_stalls_ends(wire, end):
    def stall(near, _):
        near.recv(TICKET_BYTES, socket.MSG_WAITALL)
        if "ending" in end:
            wire.stop.set()
        near.recv(1)

    wire.client.bulk._patience = 30 if "ending" in end else 0.2
    wire.divert_ranges(stall)
    with pytest.raises(StorageError, match=end):
        wire.read()


@pytest.mark.parametrize("end", ["patience", "close"])
def test_the_wait_for_a_receiver_that_stalls_ends(wire, end):
    server, mapping = wire.server._bulk, map_file(wire.path, 32 << 20)
    grant = server.grant(wire.path, 0, len(mapping))
    server._patience = 0.2 if end == "patience" else 600
    with socket.create_connection(("127.0.0.1", grant.port), 30) as connection:
        connection.sendall(grant.ticket)
        assert connection.recv(1)
        started = time.monotonic()
        server.close() if end == "close" else wait_until(lambda: not server._connections)
        assert time.monotonic() - started < 60


def test_a_file_that_shrinks_after_its_grant_ends_no_process(wire):
    mapping = map_file(wire.path, len(DATA))
    grant = wire.server._bulk.grant(wire.path, 0, len(mapping))
    with open(str(wire.path), "w"):
        pass
    assert ask(grant.port, grant.ticket) == b""


def test_ranges_cross_over_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("there is no IPv6")
    with Wire(tmp_path, address="::1") as wire:
        assert wire.read() == DATA
