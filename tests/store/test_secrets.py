"""Google's and Azure's tokens appear in no error and no log."""

import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mindformers_ckpt import InvalidArgumentError, locate

HTTP = {"client_options": {"allow_http": True}}


class _TakesEveryPut(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(201)
        self.send_header("ETag", '"1"')
        self.end_headers()


@pytest.fixture
def endpoint():
    with ThreadingHTTPServer(("127.0.0.1", 0), _TakesEveryPut) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_signature_is_not_logged(endpoint, caplog):
    options = {"account_name": "account", "endpoint": endpoint, "sas_key": "sv=1&sig=SECRET", **HTTP}
    with caplog.at_level(logging.DEBUG):
        locate("az://bucket/file", storage_options=options).put(b"1")
    assert "PUT /bucket/file" in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize("scheme", ["az", "gs"])
def test_a_token_with_a_line_break_is_refused_and_not_quoted(endpoint, scheme):
    options = {
        "az": {"account_name": "account", "endpoint": endpoint, "token": "SECRET\n"},
        "gs": {"base_url": endpoint, "bearer_token": "SECRET\n"},
    }
    with pytest.raises(InvalidArgumentError, match="token has a line break") as raised:
        locate(f"{scheme}://bucket/file", storage_options=options[scheme] | HTTP).put(b"1")
    assert "SECRET" not in str(raised.value)
