"""Google's XML API in front of MinIO, since no emulator speaks it. The two differ mostly in the names of headers."""

import time
from urllib.parse import unquote

from tests.support.proxy import Proxy


class GcsShim(Proxy):
    """MinIO's bucket has to be open to all. `token_is_good` judges a request's Authorization header in its place."""

    def __init__(self, endpoint, tls=None):
        super().__init__(endpoint, tls=tls)
        self.token_is_good, self.seconds_between_writes, self._written = lambda token: True, 0, {}
        self.fault = self._refusal

    def _refusal(self, request):
        if not self.token_is_good(request.headers["Authorization"]):
            return "unauthorized"
        if request.method == "PUT" and "?" not in request.path:  # Google allows one write a second to each name
            name, now = unquote(request.path), time.monotonic()
            if now < self._written.get(name, 0):
                return "too many"
            self._written[name] = now + self.seconds_between_writes
        return None

    def on_the_way_in(self, path, headers):
        if "?uploads=&prefix=" in path:  # MinIO takes only a whole key or nothing as this prefix
            path = path.partition("&")[0]
        headers = {name.lower(): value for name, value in headers.items() if name.lower() != "authorization"}
        if headers.pop("x-goog-if-generation-match", None) == "0":
            headers["if-none-match"] = "*"
        return path, {name.replace("x-goog-", "x-amz-"): value for name, value in headers.items()}

    def on_the_way_out(self, headers):
        return [(name.lower().replace("x-amz-", "x-goog-"), value) for name, value in headers] + [
            ("x-goog-generation", "1")
        ]
