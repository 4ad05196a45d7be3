"""ZeroMQ connections between a job's ranks. CURVE encrypts each one, and admits only holders of the job's key."""

import threading
from collections.abc import Callable

import zmq
from msgspec import Struct
from zmq.utils import z85

from mindformers_ckpt.errors import StorageError

_AUTHENTICATION = "inproc://zeromq.zap.01"  # where ZeroMQ asks whether to admit a client
_STOP = "inproc://stop"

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
