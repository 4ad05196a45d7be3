"""Another rank's files as a store that can only be read, over ZeroMQ.

Requests and replies cross under CURVE. They are typed MessagePack, so nothing that arrives is ever run or unpickled.
A small range of a file comes with the reply. For a large one the reply holds a grant, and `store/bulk.py` moves it.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Annotated

import msgspec
import numpy as np
import zmq
from msgspec import Meta, Struct

from mindformers_ckpt import interrupts
from mindformers_ckpt.errors import CheckpointError, StorageError
from mindformers_ckpt.store.bulk import BulkClient, BulkServer, Grant, Watch
from mindformers_ckpt.store.curve import JobKey, Listener, connect
from mindformers_ckpt.store.interface import Buffer, DeniedError, Info, IOLimits, NotFoundError, RangeReader
from mindformers_ckpt.store.location import Location
from mindformers_ckpt.store.read_only import ReadOnlyStore

LARGEST_READ = 64 << 20  # so that a server's threads take turns between their clients
_LARGEST_IN_REPLY = 128 << 10  # up to here, a second round trip costs more than CURVE's slower cipher
_GLANCE_MILLISECONDS = 50  # how long a thread waits before it looks whether it should stop
_KINDS = {kind.__name__: kind for kind in (NotFoundError, DeniedError)}

# The file that a key leads to. It raises `NotFoundError` for whatever is not offered.
Offer = Callable[[str], Location]


class _Request(Struct, array_like=True):
    key: str
    offset: Annotated[int, Meta(ge=0)]
    nbytes: Annotated[int, Meta(ge=0, le=LARGEST_READ)]


class _Reply(Struct, array_like=True):
    size: int = 0  # of the whole file
    data: bytes | Grant = b""
    error: tuple[str, str] | None = None  # its kind and its message


class PeerServer:
    """Answers on one address and two free ports, from threads of its own, until it is closed."""

    def __init__(self, address: str, key: JobKey, offer: Offer, patience: float) -> None:
        """A client that has not taken its bytes within `patience` seconds is given up."""
        self._offer = offer
        with ExitStack() as stack:
            self._bulk = stack.enter_context(closing(BulkServer(address, patience)))
            self._listener = Listener(address, key)
            self._socket, self.endpoint = self._listener.bind(zmq.ROUTER)
            self._listener.start({self._socket: self._serve})
            stack.pop_all()

    def close(self) -> None:
        self._listener.close()
        self._bulk.close()

    def _serve(self) -> None:
        client, request, *_ = self._socket.recv_multipart()
        try:
            reply = self._answer(msgspec.msgpack.decode(request, type=_Request))
        except (CheckpointError, msgspec.DecodeError, ValueError, OverflowError, MemoryError) as error:
            reply = _Reply(error=(type(error).__name__, str(error)))
        self._socket.send_multipart([client, msgspec.msgpack.encode(reply)])

    def _answer(self, request: _Request) -> _Reply:
        path = self._offer(request.key)
        with closing(path.open()) as file:
            size = file.size()
            nbytes = min(request.nbytes, max(0, size - request.offset))
            if nbytes > _LARGEST_IN_REPLY:
                return _Reply(size, self._bulk.grant(path, request.offset, nbytes))
            return _Reply(size, bytes(file.read(request.offset, nbytes)))


class PeerClient:
    """This process's connections to the job's servers. Any thread may use it."""

    def __init__(self, key: JobKey, patience: float) -> None:
        """A server that has not answered within `patience` seconds counts as unreachable."""
        self._key, self._patience, self._process = key, patience, os.getpid()
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.max_sockets = self._context.get(zmq.SOCKET_LIMIT)
        self._idle: dict[str, deque[zmq.Socket[bytes]]] = {}
        self.bulk = BulkClient(patience)

    def store_at(self, endpoint: str, stop: threading.Event | None = None) -> "PeerStore":
        return PeerStore(self, endpoint, stop)

    def exchange(self, endpoint: str, request: bytes, watch: Watch) -> bytes:
        """Send one request, and return the reply. Raises `TimeoutError` if none comes."""
        idle, deadline = self._idle.setdefault(endpoint, deque()), time.monotonic() + self._patience
        try:
            socket = idle.pop()
        except IndexError:
            socket = connect(self._context, zmq.DEALER, endpoint, self._key)
        try:
            socket.send(request, zmq.NOBLOCK)
            while not socket.poll(_GLANCE_MILLISECONDS):
                watch()
                if time.monotonic() > deadline:
                    raise TimeoutError(f"no answer within {self._patience:g} s")
            reply = socket.recv()
        except BaseException:
            socket.close()  # a late reply must never be taken for that to another request
            raise
        idle.append(socket)
        return reply

    def hang_up(self) -> None:
        """Close the connections that are not in use."""
        self.bulk.hang_up()
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().close()

    def close(self) -> None:
        if os.getpid() == self._process:
            self.bulk.hang_up()
            self._context.destroy()


class PeerStore(ReadOnlyStore):
    """The files that one `PeerServer` offers. Setting `stop` makes requests that are under way fail."""

    limits = IOLimits(part_bytes=1 << 20, read_bytes=8 << 20, requests=4)

    def __init__(self, client: PeerClient, endpoint: str, stop: threading.Event | None = None) -> None:
        self._client, self._endpoint, self._stop = client, endpoint, stop or threading.Event()
        self._host = endpoint.rpartition(":")[0].strip("[]")

    def url(self, key: str) -> str:
        return f"peer://{self._endpoint}/{key}"

    def open(self, key: str) -> RangeReader:
        return _Reader(self, key)

    def list(self, key: str) -> Sequence[str]:
        raise NotFoundError(f"{self.url(key)}: a peer serves no folders", file=self.url(key))

    def get(self, key: str, limit: int) -> bytes | bytearray:
        """A small file takes one request, so it may be replaced meanwhile."""
        data = bytearray(min(limit, _LARGEST_IN_REPLY))
        size, count = self.read_range(key, 0, memoryview(data))
        return data[:count] if self.within_limit(key, size, limit) == count else super().get(key, limit)

    def stat(self, key: str) -> Info | None:
        with suppress(NotFoundError):
            return Info(is_folder=False, nbytes=self.open(key).size())
        return None

    def read_range(self, key: str, offset: int, target: memoryview) -> tuple[int, int]:
        """Fill `target` as far as the file goes. Return the file's size, and the count of bytes."""
        url, request = self.url(key), msgspec.msgpack.encode(_Request(key, offset, len(target)))
        try:
            reply = msgspec.msgpack.decode(self._client.exchange(self._endpoint, request, self._watch), type=_Reply)
            if isinstance(reply.data, Grant):
                self._client.bulk.receive(self._host, reply.data, target[: reply.data.nbytes], self._watch)
                return reply.size, reply.data.nbytes
        except (OSError, zmq.ZMQError) as error:
            raise StorageError(f"cannot reach {url}: {error}", file=url) from None
        if reply.error:
            raise _KINDS.get(reply.error[0], StorageError)(f"{url}: {reply.error[1]}", file=url)
        target[: len(reply.data)] = reply.data
        return reply.size, len(reply.data)

    def _watch(self) -> None:
        interrupts.allow()
        if self._stop.is_set():
            raise ConnectionAbortedError("the job is ending")


class _Reader(RangeReader):
    def __init__(self, store: PeerStore, key: str) -> None:
        self._store, self._key = store, key
        self._size: int | None = None

    def size(self) -> int:
        if self._size is None:
            self._size, _ = self._store.read_range(self._key, 0, memoryview(bytearray()))
        return self._size

    def read_into(self, buffers: Sequence[Buffer], offset: int, *, is_private: bool = False) -> int:
        targets = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
        if len(targets) == 1:
            return self._fill(targets[0].data, offset)
        whole = np.empty(sum(map(len, targets)), np.uint8)
        count = self._fill(whole.data, offset)
        rest = whole[:count]
        for target in targets:
            target[: len(rest)] = rest[: len(target)]
            rest = rest[len(target) :]
        return count

    def _fill(self, target: memoryview, offset: int) -> int:
        done = 0
        for start in range(0, len(target), LARGEST_READ):
            self._size, count = self._store.read_range(self._key, offset + start, target[start : start + LARGEST_READ])
            done += count
        return done
