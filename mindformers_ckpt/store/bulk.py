"""Large ranges of files between two ranks, encrypted with AES-GCM on plain TCP connections.

This module has no handshake. Both ranks already share a CURVE connection (`store/peer.py`), on which each has proved
that it holds the job's key. Over that, the sender hands out a `Grant` for one range: a fresh random key, and a ticket.
The receiver sends the ticket in the clear, and gets the range in pieces, each with its tag and nothing else.

- A key encrypts one range once, since its ticket is void after the first use. So a recorded stream fits no other grant.
- A piece's nonce is its number, as with TLS's records. So pieces cannot change places.
- The length comes with the grant. So a stream that ends early is an error.

An eavesdropper who is first with a ticket gets ciphertext, and makes the read fail, as cutting the connection would.

The alternatives cost more, as `python -m benchmarks.tiers.ciphers` shows. CURVE itself and TLS 1.3 through `ssl` take
about three times the processor time, and TLS needs the GIL again after each 16 KB, for which a busy trainer makes it
wait 5 ms. Cobblestone, the streaming AEAD of `cryptography`, takes up to half more, and needs spare room behind its
output. AES-GCM reads the snapshot and fills its target in place, without the GIL.
"""

import secrets
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct

from mindformers_ckpt.errors import CheckpointError, StorageError
from mindformers_ckpt.store.host_files import mapping_of
from mindformers_ckpt.store.location import Location

PIECE_BYTES = 2 << 20  # larger ones fall out of the cache, and each one waits twice for the GIL at both ends
TAG_BYTES, TICKET_BYTES = 16, 16
SENDERS = 4  # threads
_GLANCE_SECONDS = 0.05  # how long a call blocks before its thread looks whether it should give up
_LONGEST_IDLE = 5.0  # seconds; a connection is not used again after that, since a firewall may have forgotten it
_ONE_EVENT = select.EPOLLIN | select.EPOLLONESHOT

# Is called whenever a socket has kept its caller waiting, and raises to end the wait.
Watch = Callable[[], None]


class Grant(Struct, frozen=True, array_like=True):
    """The right to receive one range of a file once."""

    port: int
    ticket: bytes
    key: bytes
    nbytes: int

    def __repr__(self) -> str:
        return "Grant(...)"


class _Range(NamedTuple):
    path: Location
    offset: int
    grant: Grant
    expires: float


class BulkServer:
    """Sends the ranges that it has granted, from a few threads of its own, until it is closed."""

    def __init__(self, address: str, patience: float) -> None:
        """A grant that is not used within `patience` seconds is void, and a receiver may stall for as long."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            self._listener = socket.create_server((address, 0), family=family, backlog=4096)
        except OSError as error:
            raise StorageError(f"cannot listen on {address}: {error}") from None
        self._listener.setblocking(False)
        self._port, self._patience = self._listener.getsockname()[1], patience
        self._lock = threading.Lock()
        self._granted: dict[bytes, _Range] = {}  # by ticket, oldest first
        self._connections: dict[int, socket.socket] = {}
        self._strangers: dict[socket.socket, float] = {}  # when each has to have shown a ticket, oldest first
        self._is_closed = False
        self._wake, self._woken = socket.socketpair()
        self._events = select.epoll()
        self._events.register(self._woken, select.EPOLLIN)
        self._events.register(self._listener, _ONE_EVENT)
        self._threads = [threading.Thread(target=self._serve, name="mfckpt-bulk", daemon=True) for _ in range(SENDERS)]
        for thread in self._threads:
            thread.start()

    def grant(self, path: Location, offset: int, nbytes: int) -> Grant:
        grant = Grant(self._port, secrets.token_bytes(TICKET_BYTES), AESGCM.generate_key(128), nbytes)
        now = time.monotonic()
        with self._lock:
            while self._granted and (oldest := next(iter(self._granted.values()))).expires < now:
                del self._granted[oldest.grant.ticket]
            self._granted[grant.ticket] = _Range(path, offset, grant, now + self._patience)
        return grant

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._wake.send(b"!")
        for thread in self._threads:
            thread.join()
        for connection in (self._listener, *self._connections.values()):
            _hang_up(connection)
        for end in (self._events, self._wake, self._woken):
            end.close()

    def _serve(self) -> None:
        """An idle connection takes no thread, and each event goes to one thread alone."""
        plain, sealed = _piece_buffer(), _piece_buffer()
        while not self._is_closed:
            for descriptor, _ in self._events.poll(maxevents=1):
                if descriptor == self._listener.fileno():
                    self._accept()
                elif connection := self._connections.get(descriptor):
                    self._answer(connection, plain, sealed)

    def _accept(self) -> None:
        now = time.monotonic()
        with self._lock:
            while self._strangers and self._strangers[oldest := next(iter(self._strangers))] < now:
                del self._strangers[oldest]
                with suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)  # the thread that sees it end closes it
        try:
            connection, _ = self._listener.accept()
            _configure(connection)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, TICKET_BYTES)
            with self._lock:
                self._connections[connection.fileno()], self._strangers[connection] = connection, now + self._patience
            self._events.register(connection, _ONE_EVENT)
        except OSError:
            time.sleep(_GLANCE_SECONDS)  # the process may be out of descriptors
        self._events.modify(self._listener, _ONE_EVENT)

    def _answer(self, connection: socket.socket, plain: memoryview, sealed: memoryview) -> None:
        with suppress(OSError, CheckpointError):
            ticket = connection.recv(TICKET_BYTES, socket.MSG_DONTWAIT)
            with self._lock:
                self._strangers.pop(connection, None)
                wanted = self._granted.pop(ticket, None)
            if wanted and wanted.expires > time.monotonic():
                cipher = AESGCM(wanted.grant.key)
                for number, piece in enumerate(_pieces_of(wanted, plain)):
                    message = sealed[: len(piece) + TAG_BYTES]
                    cipher.encrypt_into(_nonce(number), piece, None, message)
                    self._send(connection, message)
                self._events.modify(connection, _ONE_EVENT)
                return
        with self._lock:
            self._strangers.pop(connection, None)
            del self._connections[connection.fileno()]
            self._events.unregister(connection)
            _hang_up(connection)

    def _send(self, connection: socket.socket, message: memoryview) -> None:
        deadline = time.monotonic() + self._patience
        while message:
            if self._is_closed or time.monotonic() > deadline:
                raise TimeoutError
            with suppress(BlockingIOError):
                message = message[connection.send(message, socket.MSG_NOSIGNAL) :]


class BulkClient:
    """This process's connections for ranges. Any thread may use it."""

    def __init__(self, patience: float) -> None:
        """Each piece has to arrive within `patience` seconds."""
        self._patience = patience
        self._idle: dict[tuple[str, int], deque[tuple[socket.socket, float]]] = {}
        self._buffers: deque[memoryview] = deque()

    def receive(self, host: str, grant: Grant, target: memoryview, watch: Watch) -> None:
        """Fill `target`, which has the grant's size. If this raises OSError, the target may hold anything."""
        address, cipher = (host, grant.port), AESGCM(grant.key)
        try:
            sealed = self._buffers.pop()
        except IndexError:
            sealed = _piece_buffer()
        connection = self._connection_to(address, watch)
        try:
            connection.sendall(grant.ticket, socket.MSG_NOSIGNAL)
            for number, start in enumerate(range(0, grant.nbytes, PIECE_BYTES)):
                piece = target[start : start + PIECE_BYTES]
                message = sealed[: len(piece) + TAG_BYTES]
                self._fill(message, connection, watch)
                try:
                    cipher.decrypt_into(_nonce(number), message, None, piece)
                except InvalidTag:
                    raise ConnectionError("the bytes were changed on their way") from None
        except BaseException:
            _hang_up(connection)
            raise
        self._buffers.append(sealed)
        self._idle.setdefault(address, deque()).append((connection, time.monotonic()))

    def hang_up(self) -> None:
        """Close the connections that are not in use, and free the buffers."""
        self._buffers.clear()
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    _hang_up(idle.pop()[0])

    def _connection_to(self, address: tuple[str, int], watch: Watch) -> socket.socket:
        with suppress(KeyError, IndexError):
            while True:
                connection, last_used = self._idle[address].pop()
                if time.monotonic() - last_used < _LONGEST_IDLE:
                    return connection
                _hang_up(connection)
        connection = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        try:
            _configure(connection)
            for _ in self._tries(watch):
                with suppress(BlockingIOError):  # the kernel carries on with it meanwhile
                    connection.connect(address)
                    break
        except BaseException:
            connection.close()
            raise
        return connection

    def _fill(self, message: memoryview, connection: socket.socket, watch: Watch) -> None:
        for _ in self._tries(watch):
            with suppress(BlockingIOError):
                if not (count := connection.recv_into(message, 0, socket.MSG_WAITALL)):
                    raise ConnectionError("the connection ended too early")
                message = message[count:]
            if not message:
                return

    def _tries(self, watch: Watch) -> Iterator[None]:
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline:
            watch()
            yield
        raise TimeoutError(f"no answer within {self._patience:g} s")


def _pieces_of(wanted: _Range, buffer: memoryview) -> Iterator[memoryview]:
    """A file that this process has mapped is not read first."""
    end, mapped = wanted.offset + wanted.grant.nbytes, mapping_of(wanted.path)
    starts = range(wanted.offset, end, PIECE_BYTES)
    if mapped is not None and len(mapped) >= end:
        yield from (mapped[start : min(start + PIECE_BYTES, end)].data for start in starts)
        return
    with closing(wanted.path.open()) as file:
        for start in starts:
            piece = buffer[: min(PIECE_BYTES, end - start)]
            if file.read_into([piece], start) < len(piece):
                raise StorageError(f"{wanted.path} has shrunk", file=wanted.path)
            yield piece


def _piece_buffer() -> memoryview:
    return np.empty(PIECE_BYTES + TAG_BYTES, np.uint8).data  # which takes no memory until it is used


def _nonce(number: int) -> bytes:
    return number.to_bytes(12, "big")


def _configure(connection: socket.socket) -> None:
    """The kernel bounds each call. With a time-out of Python's, a call would move only what is ready at once."""
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(_GLANCE_SECONDS * 1e6)))


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # a forked data worker may hold the descriptor too
    connection.close()
