"""The ways to encrypt a copy that were open to us, beside plain TCP: `python -m benchmarks.tiers.ciphers`.

One process sends to another over one connection on loopback, from memory to memory. The CPU time is that of both.
"""

import datetime
import multiprocessing
import os
import socket
import ssl
import tempfile
import time

import numpy as np
import zmq
from cryptography import x509
from cryptography.cobblestone import Cobblestone128Decryptor, Cobblestone128Encryptor
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from benchmarks.tiers.measuring import fill_from
from mindformers_ckpt.store.bulk import PIECE_BYTES, TAG_BYTES

NBYTES, TURNS = 256 << 20, 5
STARTS = range(0, NBYTES, PIECE_BYTES)
SLACK = 1 << 20  # which Cobblestone wants behind its output


class End:
    """One of the two processes. Each method moves `data` once, in its own way."""

    def __init__(self, connection, sends, key, curve, certificate):
        self.connection, self.sends = connection, sends
        self.key, self.curve_keys, self.certificate = key, curve, certificate
        self.memory = np.full(NBYTES + SLACK, sends, np.uint8).data
        self.data, self.buffer = self.memory[:NBYTES], np.ones(PIECE_BYTES + SLACK, np.uint8).data

    def plain_tcp(self):
        if self.sends:
            self.connection.sendall(self.data)
        else:
            fill_from(self.connection, self.data)

    def aes_gcm(self):
        cipher, message = AESGCM(self.key), self.buffer[: PIECE_BYTES + TAG_BYTES]
        for start in STARTS:
            nonce, piece = start.to_bytes(12, "big"), self.data[start : start + PIECE_BYTES]
            if self.sends:
                cipher.encrypt_into(nonce, piece, None, message)
                self.connection.sendall(message)
            else:
                fill_from(self.connection, message)
                cipher.decrypt_into(nonce, message, None, piece)

    def cobblestone(self):
        if self.sends:
            stream = Cobblestone128Encryptor(self.key, b"")
            for start in STARTS:
                count = stream.update_into(self.data[start : start + PIECE_BYTES], self.buffer)
                self.connection.sendall(self.buffer[:count])
            self.connection.sendall(stream.finalize())
            return
        stream, done = Cobblestone128Decryptor(self.key, b""), 0
        total = 56 + NBYTES + TAG_BYTES * (NBYTES // (16 << 10) + 1)  # its header, and a tag for each chunk
        for start in range(0, total, PIECE_BYTES):
            message = self.buffer[: min(PIECE_BYTES, total - start)]
            fill_from(self.connection, message)
            done += stream.update_into(message, self.memory[done:])
        stream.finalize()

    def tls(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if self.sends else ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.load_cert_chain(self.certificate)
        context.load_verify_locations(self.certificate)
        with context.wrap_socket(self.connection.dup(), server_side=self.sends) as connection:
            if self.sends:
                connection.sendall(self.data)
                connection.recv(1)
                return
            rest = self.data
            while rest:
                rest = rest[connection.recv_into(rest) :]
            connection.send(b"!")

    def curve(self):
        public, secret = self.curve_keys
        with zmq.Context() as context, context.socket(zmq.PAIR) as connection:
            connection.curve_secretkey = secret
            if self.sends:
                connection.curve_server = True
                self.connection.sendall(connection.bind_to_random_port("tcp://127.0.0.1").to_bytes(2, "big"))
                for start in STARTS:
                    connection.send(self.data[start : start + PIECE_BYTES], copy=False)
                connection.recv()
                return
            connection.curve_serverkey = connection.curve_publickey = public
            connection.connect(f"tcp://127.0.0.1:{int.from_bytes(self.connection.recv(2), 'big')}")
            for start in STARTS:
                self.data[start : start + PIECE_BYTES] = connection.recv(copy=False).buffer
            connection.send(b"!")


WAYS = {
    "Plain TCP": End.plain_tcp,
    "AES-GCM, as in the tier": End.aes_gcm,
    "Cobblestone-128": End.cobblestone,
    "TLS 1.3 through `ssl`": End.tls,
    "ZeroMQ's CURVE": End.curve,
}


def send(address, orders, *secrets):
    end = End(socket.create_connection(address), True, *secrets)
    while name := orders.recv():
        cpu = time.process_time()
        WAYS[name](end)
        orders.send(time.process_time() - cpu)


def self_signed():
    key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=job")
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(key, None)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.public_bytes(pem)


def main():
    with tempfile.NamedTemporaryFile(buffering=0) as certificate, socket.create_server(("127.0.0.1", 0)) as listener:
        certificate.write(self_signed())
        secrets = os.urandom(16), zmq.curve_keypair(), certificate.name
        orders, their_end = multiprocessing.Pipe()
        multiprocessing.Process(target=send, args=(listener.getsockname(), their_end, *secrets), daemon=True).start()
        end, samples = End(listener.accept()[0], False, *secrets), {name: [] for name in WAYS}
        for name, way in [*WAYS.items()] * TURNS:
            (received := np.asarray(end.data)).fill(0)
            wall, cpu = time.perf_counter(), time.process_time()
            orders.send(name)
            way(end)
            samples[name].append((time.perf_counter() - wall, time.process_time() - cpu + orders.recv()))
            assert received.all()
        orders.send(None)
    print("| Median of | GB/s | CPU seconds for each GB |\n|---|---|---|")
    for name, turns in samples.items():
        wall, cpu = np.median(turns, axis=0) / NBYTES * 1e9
        print(f"| {name} | {1 / wall:.2f} | {cpu:.2f} |")


if __name__ == "__main__":
    main()
