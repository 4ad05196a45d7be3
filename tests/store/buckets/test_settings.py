"""Endpoints that are no store, keys that are nearly right, and answers that must not be taken for others."""

import socket
import threading
import time
import traceback
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest

from mindformers_ckpt import Checkpointer, InvalidArgumentError, StorageError, locate, open_checkpoint
from mindformers_ckpt.config.callback_options import CheckpointOptions
from mindformers_ckpt.store import s3, waiting
from mindformers_ckpt.store.bucket import Bucket
from tests.support import proxy as proxies
from tests.support.servers import KEY, NOWHERE, SECRET, fresh_url, storage_options

REAL_PAUSES = waiting.PAUSES


@contextmanager
def web_server(status):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            self.send_header("Content-Length", "13")
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else b"<html></html>")

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("opener", [Checkpointer, open_checkpoint])
@pytest.mark.parametrize(("status", "message"), [(200, "as an S3 store"), (404, "as an S3 store"), (502, "HTTP 502")])
def test_a_web_server_is_told_from_a_store_at_once(monkeypatch, opener, status, message):
    monkeypatch.setattr(waiting, "PAUSES", REAL_PAUSES)
    started = time.monotonic()
    with web_server(status) as endpoint, pytest.raises(StorageError, match=message):
        opener(fresh_url(), storage_options=storage_options(endpoint))
    assert time.monotonic() - started < 10


def test_an_endpoint_that_never_replies_is_soon_given_up_on(monkeypatch):
    monkeypatch.setattr(s3, "_FIRST_TIMEOUT", 0.2)
    started = time.monotonic()
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(StorageError, match="no answer from"):
        Checkpointer(fresh_url(), storage_options=storage_options(f"http://127.0.0.1:{silent.getsockname()[1]}"))
    assert time.monotonic() - started < 10


def test_a_store_that_has_answered_is_waited_for(proxy, monkeypatch):
    monkeypatch.setitem(proxies.REFUSALS, "bad gateway", (502, ""))
    monkeypatch.setattr(s3, "_FIRST_TIMEOUT", 0.5)
    (file := locate(fresh_url(), storage_options=storage_options(proxy.endpoint))).put(b"x")
    tries = count()
    proxy.fault = lambda request: "bad gateway" if next(tries) < 8 else None
    assert file.get(1) == b"x" and len(proxy.injected) == 8
    proxy.delay = 0.7
    assert file.get(1) == b"x"


def test_keys_are_stripped_and_must_be_text(minio, monkeypatch):
    options = storage_options(minio.endpoint, access_key_id=KEY + "\n", secret_access_key=SECRET + "\n")
    locate(url := fresh_url(), storage_options=options).put(b"x")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY + "\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert locate(url, storage_options={"endpoint_url": minio.endpoint}).get(1) == b"x"
    with pytest.raises(InvalidArgumentError, match="secret_access_key must be text"):
        locate(url, storage_options=options | {"secret_access_key": 123456})


@pytest.mark.parametrize("user", [f"me:{SECRET}", f"me:a/{SECRET}"])
def test_no_secret_shows_in_an_invalid_endpoint_or_in_options(user):
    options = storage_options(NOWHERE.replace("http://", f"{user}@"))
    with pytest.raises(InvalidArgumentError, match="Invalid endpoint") as raised:
        locate(fresh_url(), storage_options=options)
    shown = repr(CheckpointOptions(storage_options=options, save_max=7))
    assert "save_max=7" in shown and SECRET not in shown + "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidRequest"])
def test_a_put_that_fails_for_another_reason_turns_no_check_off(proxy, monkeypatch, code):
    monkeypatch.setitem(proxies.REFUSALS, "refuse", (400, code))
    root = locate(fresh_url(), storage_options=storage_options(proxy.endpoint))
    proxy.fault = lambda request: "refuse" if request.method == "PUT" else None
    with pytest.raises(StorageError, match=code):
        (root / "a").put(b"x", only_if_absent=True)
    proxy.fault = lambda request: None
    (root / "a").put(b"x", only_if_absent=True)
    assert "If-None-Match" in proxy.requests[-1].headers
    (root / "b").put(b"x")
    assert root.store.checks_crc


def test_an_upload_that_was_aborted_is_not_mistaken_for_an_older_object(root, monkeypatch):
    monkeypatch.setattr(Bucket, "limits", Bucket.limits._replace(part_bytes=5 << 20))
    root.write([bytes(6 << 20)])
    upload = s3._Multipart(root.store, root.key, by_crc=False)
    with closing(upload):
        upload.send(0, b"x" * (6 << 20))
        root.store.abort_uploads(root.key)
        with pytest.raises(StorageError):
            upload.complete()


def test_one_url_at_two_endpoints_is_two_places(minio):
    here, there = (locate("s3://ckpt/run", storage_options=storage_options(url)) for url in (minio.endpoint, NOWHERE))
    assert here != there
    assert here == locate("s3://ckpt/run", storage_options=storage_options(minio.endpoint, timeout=5))
