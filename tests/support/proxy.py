"""A proxy on loopback in front of an object store, which counts requests, delays them, and injects faults.

`python -m tests.support.proxy ENDPOINT SECONDS` runs one that only delays, and prints its own endpoint.
"""

import http.client
import socket
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

_PIECE = 1 << 20
REFUSALS = {
    "throttle": (503, "SlowDown"),
    "too many": (429, "TooManyRequests"),
    "server error": (500, "InternalError"),
    "not implemented": (501, "NotImplemented"),
    "unauthorized": (401, "AuthenticationRequired"),
    "expired": (400, "ExpiredToken"),
}
# Besides those: "hang", "drop", "lose reply", "cut reply", "spoil body", "misreport" and "empty success".


class Request(NamedTuple):
    method: str
    path: str
    headers: http.client.HTTPMessage


class Proxy(ThreadingHTTPServer):
    """`fault` is asked about each request, and returns the name of a fault or None."""

    request_queue_size = 256

    def __init__(self, endpoint, delay=0.0, tls=None):
        """With `tls`, an `SSLContext`, it speaks HTTPS to its clients."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.delay = endpoint.removeprefix("http://"), delay
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.fault, self.injected, self.requests, self.bytes_served = lambda request: None, [], [], 0
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def on_the_way_in(self, path, headers):
        return path, headers

    def on_the_way_out(self, headers):
        return headers

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], OSError | http.client.HTTPException):  # a client may be killed
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.upstream)
        try:
            super().handle()
        finally:
            self.upstream.close()

    def log_message(self, *_):
        pass

    def relay(self):
        proxy, request = self.server, Request(self.command, self.path, self.headers)
        with proxy.lock:
            proxy.requests.append(request)
            if fault := proxy.fault(request):
                proxy.injected.append((fault, request))
        time.sleep(proxy.delay)
        body = _pieces(self.rfile, int(self.headers.get("Content-Length", 0)))
        if fault in ("drop", "hang"):
            if fault == "hang":
                self.rfile.read()  # until the client gives up
            return self.hang_up()
        if fault in REFUSALS:
            list(body)
            return self.refuse(*REFUSALS[fault])
        if fault == "empty success":
            list(body)
            return self.reply_with(200, b"")
        reply = self.forward(body, spoil=fault == "spoil body")
        if fault == "lose reply":
            reply.read()
            return self.hang_up()
        return self.answer(reply, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def forward(self, body, spoil):
        path, headers = self.server.on_the_way_in(self.path, self.headers)
        self.upstream.putrequest(self.command, path, skip_host=True, skip_accept_encoding=True)
        for name, value in headers.items():
            if name.lower() != "expect":
                self.upstream.putheader(name, value)
        self.upstream.endheaders()
        for number, piece in enumerate(body):
            self.upstream.send(bytes([piece[0] ^ 1]) + piece[1:] if spoil and not number else piece)
        return self.upstream.getresponse()

    def answer(self, reply, fault):
        whole = reply.read() if reply.length is None or self.command == "HEAD" else None
        length = reply.getheader("Content-Length") or len(whole or b"")
        self.send_response_only(reply.status)
        for name, value in self.server.on_the_way_out(reply.getheaders()):
            if fault == "misreport" and name.lower() in ("etag", "x-amz-checksum-crc32c"):
                value = f'"{"0" * 32}"' if name.lower() == "etag" else "AAAAAA=="
            if name.lower() not in ("transfer-encoding", "content-length"):
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        for piece in _pieces(reply, reply.length) if whole is None else [whole]:
            if fault == "cut reply" and piece:
                self.wfile.write(piece[: len(piece) // 2])
                return self.hang_up()
            with self.server.lock:
                self.server.bytes_served += len(piece)
            self.wfile.write(piece)
        return reply.close()

    def refuse(self, status, code):
        """Like some real servers, it quotes the request."""
        text = f"<Error><Code>{code}</Code><Message>{self.headers['Authorization']}</Message></Error>".encode()
        self.reply_with(status, text)

    def reply_with(self, status, text):
        self.send_response_only(status)
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text * (self.command != "HEAD"))

    def hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


def _pieces(stream, length):
    buffer = memoryview(bytearray(min(length, _PIECE)))
    while length:
        if not (count := stream.readinto(buffer[:length])):
            raise ConnectionResetError
        length -= count
        yield buffer[:count]


if __name__ == "__main__":
    with Proxy(sys.argv[1], float(sys.argv[2])) as proxy:
        print(proxy.endpoint, flush=True)
        sys.stdin.read()
