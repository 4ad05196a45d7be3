"""The requests to Google and Azure that obstore does not offer: numbered parts, and writes that the store verifies."""

import os
import re
import ssl
import urllib.request
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementTree

import urllib3

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.store.bucket import PassingError
from mindformers_ckpt.store.interface import Buffer, DeniedError, NotFoundError
from mindformers_ckpt.store.multipart import Multipart, md5

if TYPE_CHECKING:
    from mindformers_ckpt.store.gcs_azure import ObstoreBucket

_T = TypeVar("_T")
Method = Literal["GET", "HEAD", "PUT", "POST", "DELETE"]
Reply = urllib3.BaseHTTPResponse

_TIMEOUT = urllib3.Timeout(connect=5, read=30)
_PASSING = ("BadDigest", "Md5Mismatch", "InternalError", "RequestTimeout")


def meaning_of(status: int, code: str) -> tuple[type[StorageError], str]:
    """The kind and the reason of an HTTP error. Only the code is shown, since a message may quote the request."""
    answer = f"{code}, HTTP {status}".removeprefix(", ")
    if status in (401, 403) or code == "ExpiredToken":
        return DeniedError, f"access is denied ({answer}); check the keys and the bucket's policy"
    if code in _PASSING or status in (408, 429) or 500 <= status != 501:
        return PassingError, f"the store keeps answering {answer}"
    is_absent = status == 404 and code not in ("NoSuchBucket", "ContainerNotFound")
    return NotFoundError if is_absent else StorageError, f"the store answers {answer}"


class CloudWrites(ABC):
    """Writes to one bucket, with the settings that obstore has for it. Any thread may use it."""

    def __init__(self, bucket: "ObstoreBucket") -> None:
        self.bucket = bucket
        self.has_worked = False
        self._pools: dict[tuple[int, str], urllib3.PoolManager] = {}  # by process and host

    @abstractmethod
    def authorize(self, method: Method, key: str) -> tuple[str, dict[str, str]]:
        """The URL and the headers of a request."""

    @abstractmethod
    def put(self, key: str, data: Buffer) -> None: ...

    @abstractmethod
    def begin(self, key: str) -> Multipart: ...

    def await_copy(self, key: str) -> None:
        """Return once the store has stopped working on a copy to this key."""
        return

    def abort_uploads(self, key: str) -> None:
        return

    def call(
        self,
        method: Method,
        key: str,
        read: Callable[[Reply], _T],
        query: Mapping[str, object] | None = None,
        body: Buffer = b"",
        headers: Mapping[str, str] | None = None,
    ) -> _T:
        """Make a request with the bucket's retries. `read` takes the result from the reply, or finds fault with it."""

        def once() -> _T:
            url, own = self.authorize(method, key)
            allowed = self._client_options().get("allow_http") or self.bucket.setting(
                "AZURE_ALLOW_HTTP", "GOOGLE_ALLOW_HTTP"
            )
            if not url.startswith("https:") and not is_true(allowed):
                raise StorageError("the endpoint is not https, and `allow_http` is not set in `client_options`")
            if query:
                url += ("&" if "?" in url else "?") + urlencode(query, quote_via=quote)
            given = self._client_options().get("default_headers", {})
            all_headers = {**given, **own, **(headers or {}), "Content-Length": str(len(body))}
            view: Any = memoryview(body)  # type: ignore[arg-type]
            reply = self.pool(url).request(method, url, body=view, headers=all_headers, redirect=False)
            if reply.status >= 300:
                code = reply.headers.get("x-ms-error-code") or xml_field(reply, "Code")
                kind, reason = meaning_of(reply.status, code)
                raise kind(reason)
            result = read(reply)
            self.has_worked = True
            return result

        return self.bucket.request("read" if method in ("GET", "HEAD") else "write to", key, once)

    def send_checked(self, key: str, data: Buffer, proof: str, query: Mapping[str, object], **headers: str) -> str:
        """Have the store verify the bytes. Return the reply's header `proof`, without which the write has failed."""
        stated = b64encode(md5(data)).decode()

        def read(reply: Reply) -> str:
            hashes = dict(re.findall(r"(\w+)=([^,\s]+)", reply.headers.get("x-goog-hash", "")))
            if reply.headers.get("Content-MD5", hashes.get("md5", stated)) != stated:
                raise PassingError("the store keeps acknowledging other bytes than were sent")
            return proven(reply.headers.get(proof), proof)

        return self.call("PUT", key, read, query, data, {"Content-MD5": stated, **headers})

    def _client_options(self) -> Mapping[str, Any]:
        return self.bucket.client.client_options or {}

    def pool(self, url: str) -> urllib3.PoolManager:
        """The connections to a URL's host, through the proxy if one is set for it."""
        scheme, host, *_ = urlsplit(url)
        if (key := (os.getpid(), host)) not in self._pools:
            options, tls = self._client_options(), ssl.create_default_context()
            for pem in filter(None, map(options.get, ("root_certificate", "proxy_ca_certificate"))):
                tls.load_verify_locations(cadata=pem if isinstance(pem, str) else pem.decode())
            connections = 4 * self.bucket.limits.requests
            settings: Any = {"maxsize": connections, "timeout": _TIMEOUT, "retries": False, "ssl_context": tls}
            inherited = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
            proxy = options.get("proxy_url") or inherited
            self._pools[key] = urllib3.ProxyManager(proxy, **settings) if proxy else urllib3.PoolManager(**settings)
        return self._pools[key]


def proven(value: str | None, name: str) -> str:
    if not value:
        raise PassingError(f"the store keeps answering with success but no {name}, which means that it has failed")
    return value


def xml_of(reply: Reply) -> ElementTree.Element:
    with suppress(ElementTree.ParseError):
        return ElementTree.fromstring(reply.data)
    return ElementTree.Element("nothing")


def xml_field(reply: Reply, name: str) -> str:
    return xml_of(reply).findtext(f"{{*}}{name}", "")


def is_true(setting: object) -> bool:
    return str(setting).lower() in ("true", "1", "yes", "on", "y")
