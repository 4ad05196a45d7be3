"""Small messages in rank 0's memory, which every rank posts to and reads from over ZeroMQ.

A message has a topic and a name, and the first one of a name stands. One whose name has a "/" stays with rank 0, and
any other is sent on to all ranks. Nobody polls the network, and a message costs rank 0 one call: beside a busy trainer
each call waits for the GIL.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import zmq
from msgspec import Struct

from mindformers_ckpt.store.curve import JobKey, Listener, connect

Topics = dict[str, dict[str, bytes]]


class BoardAddress(Struct, frozen=True):
    key: JobKey
    inbox: str
    outbox: str


class _Message(Struct, array_like=True):
    topic: str
    name: str
    data: bytes


class BoardServer:
    """Keeps the messages, on a thread of its own, so that it answers even while rank 0 hangs on its storage."""

    def __init__(self, host: str, ranks: int) -> None:
        self.topics: Topics = {}
        self._ranks = ranks
        key = JobKey.generate()
        self._listener = Listener(host, key)
        self._inbox, inbox = self._listener.bind(zmq.PULL)
        self._outbox, outbox = self._listener.bind(zmq.XPUB)
        self._outbox.setsockopt(zmq.XPUB_VERBOSE, 1)  # report every rank that connects, and not only the first
        self.address = BoardAddress(key, inbox, outbox)
        self._listener.start({self._inbox: self._take_messages, self._outbox: self._send_all_again})

    def close(self) -> None:
        self._listener.close()

    def _take_messages(self) -> None:
        for frame in _waiting_frames(self._inbox):
            message = msgspec.msgpack.decode(frame, type=_Message)
            messages = self.topics.setdefault(message.topic, {})
            if message.name not in messages:
                if "/" not in message.name:
                    self._outbox.send(frame)
                messages[message.name] = message.data
        time.sleep(self._ranks / 1_000_000)  # waking up costs more than a message, so a large job's come in batches

    def _send_all_again(self) -> None:
        """A rank has connected, perhaps after a break in which it missed something."""
        time.sleep(self._ranks / 10_000)  # so that one round serves many of them
        if not any(frame.startswith(b"\x01") for frame in list(_waiting_frames(self._outbox))):
            return  # they have only left
        for topic, messages in list(self.topics.items()):
            for name, data in messages.items():
                if "/" not in name:
                    self._outbox.send(msgspec.msgpack.encode(_Message(topic, name, data)))


class BoardClient:
    """One rank's connections to the board. Any thread may use it, and no call waits."""

    def __init__(self, address: BoardAddress, ranks: int, server: BoardServer | None = None) -> None:
        """Rank 0 passes its `server`, whose messages it reads in place."""
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 1000)  # a last word still goes out
        self._lock = threading.Lock()
        self._topics: Topics = server.topics if server else {}
        self._posted: dict[str, list[bytes]] = {}
        self._repeat_seconds, self._last_sent = 5 + ranks / 20, time.monotonic()
        self._out = connect(self._context, zmq.PUSH, address.inbox, address.key)
        self._in = None if server else connect(self._context, zmq.SUB, address.outbox, address.key)
        if self._in:
            self._in.setsockopt(zmq.LINGER, 0)
            self._in.subscribe(b"")

    def post(self, topic: str, name: str, data: bytes) -> None:
        frame = msgspec.msgpack.encode(_Message(topic, name, data))
        with self._lock:
            self._posted.setdefault(topic, []).append(frame)
            self._send([frame])

    def messages(self, topic: str) -> dict[str, bytes]:
        """What has arrived. A rank that keeps asking repeats its own posts, in case a broken connection lost them."""
        with self._lock:
            for frame in _waiting_frames(self._in) if self._in else ():
                message = msgspec.msgpack.decode(frame, type=_Message)
                self._topics.setdefault(message.topic, {})[message.name] = message.data
            if time.monotonic() - self._last_sent > self._repeat_seconds:
                self._send([frame for frames in self._posted.values() for frame in frames])
            return self._topics.get(topic, {}).copy()

    def forget(self, topic: str) -> None:
        with self._lock:
            self._topics.pop(topic, None)
            self._posted.pop(topic, None)

    def close(self) -> None:
        with self._lock:
            self._context.destroy()

    def _send(self, frames: list[bytes]) -> None:
        self._last_sent = time.monotonic()
        with suppress(zmq.Again):
            for frame in frames:
                self._out.send(frame, zmq.NOBLOCK)


def _waiting_frames(socket: "zmq.Socket[bytes]") -> Iterator[bytes]:
    with suppress(zmq.Again):
        while True:
            yield socket.recv(zmq.NOBLOCK)
