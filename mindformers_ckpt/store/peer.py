"""Another rank's files as a store, over ZeroMQ.

CURVE encrypts every connection, and a server admits only clients that hold the job's key. Requests and replies are
typed MessagePack with the bytes in a frame of their own, so nothing that arrives is ever run or unpickled.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import zmq
from msgspec import Meta, Struct
from zmq.utils import z85

from mindformers_ckpt import interrupts
from mindformers_ckpt.errors import CheckpointError, StorageError
from mindformers_ckpt.store.interface import (
    Buffer,
    ConflictError,
    DeniedError,
    Info,
    IOLimits,
    NotFoundError,
    RangeReader,
    Store,
    Upload,
)
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.memory import GatheredUpload, scatter

_LARGEST_READ = 64 << 20
_GLANCE_MILLISECONDS = 50  # how long a thread waits before it looks whether it should stop
_KINDS = {kind.__name__: kind for kind in (NotFoundError, ConflictError, DeniedError)}
_AUTHENTICATION = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether to admit a client
_STOP = "inproc://stop"

Verb = Literal["read", "stat", "list", "put", "claim", "delete"]
# Where a key leads for a verb. It raises `NotFoundError` or `DeniedError` for whatever is not offered.
Offer = Callable[[Verb, str], Location]
Handlers = dict["zmq.Socket[bytes]", Callable[[], None]]


class JobKey(Struct, frozen=True):
    """The key pair that all of one job's ranks use, as servers and as clients."""

    public: bytes
    secret: bytes

    @staticmethod
    def generate() -> "JobKey":
        return JobKey(*zmq.curve_keypair())

    def __repr__(self) -> str:
        return "JobKey(...)"


class _Request(Struct, array_like=True):
    verb: Verb
    key: str
    offset: Annotated[int, Meta(ge=0)] = 0
    nbytes: Annotated[int, Meta(ge=0, le=_LARGEST_READ)] = 0


class _Reply(Struct, array_like=True):
    info: Info | None = None
    names: Sequence[str] = ()
    error: tuple[str, str] | None = None  # its kind and its message


class Listener:
    """Sockets on one address that admit only the job's ranks. Call `bind` for each, then `start`, and `close`."""

    def __init__(self, address: str, key: JobKey) -> None:
        self._address, self._key = address, key
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 1000)  # the last replies still go out
        self._gate = self._context.socket(zmq.REP)
        self._gate.bind(_AUTHENTICATION)
        self._stopped, self._stop = self._context.socket(zmq.PAIR), self._context.socket(zmq.PAIR)
        self._stopped.bind(_STOP)
        self._stop.connect(_STOP)

    def bind(self, kind: int) -> tuple["zmq.Socket[bytes]", str]:
        """Listen on a free port, and return the socket with its endpoint."""
        socket = _lasting_socket(self._context, kind)
        socket.curve_secretkey, socket.curve_server = self._key.secret, True
        socket.ipv6, socket.backlog = ":" in self._address, 4096
        host = f"[{self._address}]" if socket.ipv6 else self._address
        try:
            return socket, f"{host}:{socket.bind_to_random_port(f'tcp://{host}')}"
        except zmq.ZMQError as error:
            self._context.destroy()
            raise StorageError(f"cannot listen on {self._address}: {error}") from None

    def start(self, handlers: Handlers) -> None:
        """From now on, a thread of its own calls a socket's handler whenever the socket has something to read."""
        handlers = {self._gate: self._admit, **handlers}
        self._thread = threading.Thread(target=self._serve, args=(handlers,), name="mfckpt-peer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if not self._stop.closed:
            self._stop.send(b"")
            self._thread.join()
            self._context.destroy()

    def _serve(self, handlers: Handlers) -> None:
        poller = zmq.Poller()
        for socket in (*handlers, self._stopped):
            poller.register(socket, zmq.POLLIN)
        while self._stopped not in (ready := dict(poller.poll())):
            for socket in ready:
                handlers[socket]()

    def _admit(self) -> None:
        version, number, _domain, _address, _identity, *credentials = self._gate.recv_multipart()
        is_ours = credentials == [b"CURVE", z85.decode(self._key.public)]
        self._gate.send_multipart([version, number, b"200" if is_ours else b"400", b"", b"", b""])


def connect(context: "zmq.Context[zmq.Socket[bytes]]", kind: int, endpoint: str, key: JobKey) -> "zmq.Socket[bytes]":
    """Connect to a `Listener` in the background, and again whenever the connection breaks."""
    socket = _lasting_socket(context, kind)
    socket.curve_serverkey = socket.curve_publickey = key.public
    socket.curve_secretkey, socket.ipv6 = key.secret, endpoint.startswith("[")
    socket.reconnect_ivl_max = 2000
    socket.connect(f"tcp://{endpoint}")
    return socket


def _lasting_socket(context: "zmq.Context[zmq.Socket[bytes]]", kind: int) -> "zmq.Socket[bytes]":
    """Between two saves a connection may idle for hours, and firewalls forget those that do."""
    socket = context.socket(kind)
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 60, 5
    return socket


class PeerServer:
    """Answers on one address and a free port, from a thread of its own, until it is closed."""

    def __init__(self, address: str, key: JobKey, offer: Offer) -> None:
        self._offer, self._listener = offer, Listener(address, key)
        self._socket, self.endpoint = self._listener.bind(zmq.ROUTER)
        self._listener.start({self._socket: self._serve})

    def close(self) -> None:
        self._listener.close()

    def _serve(self) -> None:
        client, *request = self._socket.recv_multipart()
        reply: list[Any] = [client, *self._answer(request)]
        self._socket.send_multipart(reply, copy=False)

    def _answer(self, frames: list[bytes]) -> list[Buffer]:
        try:
            head, body = frames
            request = msgspec.msgpack.decode(head, type=_Request)
            reply, data = _carry_out(request, self._offer(request.verb, request.key), body)
        except (CheckpointError, msgspec.DecodeError, ValueError, OverflowError, MemoryError) as error:
            reply, data = _Reply(error=(type(error).__name__, str(error))), b""
        return [msgspec.msgpack.encode(reply), data]


def _carry_out(request: _Request, path: Location, body: bytes) -> tuple[_Reply, Buffer]:
    if request.verb == "read":
        with closing(path.open()) as file:
            data = np.empty(min(request.nbytes, max(0, (size := file.size()) - request.offset)), np.uint8)
            return _Reply(Info(False, size)), data[: file.read_into([data], request.offset)]
    if request.verb == "stat":
        return _Reply(path.stat()), b""
    if request.verb == "list":
        return _Reply(names=path.list()), b""
    if request.verb == "delete":
        path.delete()
    else:
        path.put(body, only_if_absent=request.verb == "claim")
    return _Reply(), b""


class PeerClient:
    """This process's connections to the job's servers. Any thread may use it."""

    def __init__(self, key: JobKey, patience: float) -> None:
        """A server that has not answered within `patience` seconds counts as unreachable."""
        self._key, self._patience, self._process = key, patience, os.getpid()
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.max_sockets = self._context.get(zmq.SOCKET_LIMIT)
        self._idle: dict[str, deque[zmq.Socket[bytes]]] = {}

    def store_at(self, endpoint: str, stop: threading.Event | None = None) -> "PeerStore":
        return PeerStore(self, endpoint, stop)

    def exchange(self, endpoint: str, frames: Sequence[bytes], stop: threading.Event) -> list[zmq.Frame]:
        """Send one request, and return the reply. Raises `TimeoutError` if none comes, or once `stop` is set."""
        idle, deadline = self._idle.setdefault(endpoint, deque()), time.monotonic() + self._patience
        try:
            socket = idle.pop()
        except IndexError:
            socket = connect(self._context, zmq.DEALER, endpoint, self._key)
        try:
            socket.send_multipart(frames, zmq.NOBLOCK)
            while not socket.poll(_GLANCE_MILLISECONDS):
                interrupts.allow()
                if stop.is_set() or time.monotonic() > deadline:
                    raise TimeoutError(f"no answer within {self._patience:g} s")
            reply = socket.recv_multipart(copy=False)
        except BaseException:
            socket.close()  # a late reply must never be taken for that to another request
            raise
        idle.append(socket)
        return reply

    def hang_up(self) -> None:
        """Close the connections that are not in use."""
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().close()

    def close(self) -> None:
        if os.getpid() == self._process:
            self._context.destroy()


class PeerStore(Store):
    """What one `PeerServer` offers. Setting `stop` makes requests that are waiting fail."""

    # Beside a busy trainer each request waits several times for the GIL at both ends, so reads are large.
    limits = IOLimits(part_bytes=1 << 20, read_bytes=8 << 20, requests=4, polls_per_second=2000)

    def __init__(self, client: PeerClient, endpoint: str, stop: threading.Event | None = None) -> None:
        self._client, self._endpoint, self._stop = client, endpoint, stop or threading.Event()

    def url(self, key: str) -> str:
        return f"peer://{self._endpoint}/{key}"

    def open(self, key: str) -> RangeReader:
        return _Reader(self, key)

    def create(self, key: str, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        return GatheredUpload(self, key)

    def put(self, key: str, data: bytes, *, only_if_absent: bool = False, durable: bool = True) -> None:
        self._ask(_Request("claim" if only_if_absent else "put", key), data)

    def get(self, key: str, limit: int) -> bytes | bytearray:
        size, first = self.read_range(key, 0, min(limit, _LARGEST_READ))
        return bytes(first) if self.within_limit(key, size, limit) == len(first) else super().get(key, limit)

    def list(self, key: str) -> Sequence[str]:
        return self._ask(_Request("list", key))[0].names

    def stat(self, key: str) -> Info | None:
        with suppress(NotFoundError):
            return self._ask(_Request("stat", key))[0].info
        return None

    def delete(self, key: str) -> None:
        self._ask(_Request("delete", key))

    def read_range(self, key: str, offset: int, nbytes: int) -> tuple[int, memoryview]:
        """The file's size, and those of the bytes that it has."""
        reply, data = self._ask(_Request("read", key, offset, nbytes))
        return reply.info.nbytes if reply.info else 0, data

    def _ask(self, request: _Request, body: bytes = b"") -> tuple[_Reply, memoryview]:
        url = self.url(request.key)
        try:
            head, data = self._client.exchange(self._endpoint, [msgspec.msgpack.encode(request), body], self._stop)
        except (TimeoutError, zmq.ZMQError) as error:
            raise StorageError(f"cannot reach {url}: {error}", file=url) from None
        reply = msgspec.msgpack.decode(head.bytes, type=_Reply)
        if reply.error:
            raise _KINDS.get(reply.error[0], StorageError)(f"{url}: {reply.error[1]}", file=url)
        return reply, data.buffer


class _Reader(RangeReader):
    def __init__(self, store: PeerStore, key: str) -> None:
        self._store, self._key = store, key
        self._size: int | None = None

    def size(self) -> int:
        return self._store.read_range(self._key, 0, 0)[0] if self._size is None else self._size

    def read_into(self, buffers: Sequence[Buffer], offset: int, *, is_private: bool = False) -> int:
        wanted, parts = sum(map(len, buffers)), []
        for start in range(0, wanted, _LARGEST_READ):
            self._size, part = self._store.read_range(self._key, offset + start, min(_LARGEST_READ, wanted - start))
            parts.append(part)
        data = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
        if len(buffers) == 1:  # NumPy copies without the GIL
            np.frombuffer(buffers[0], np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
            return len(data)
        return scatter(data, buffers)
