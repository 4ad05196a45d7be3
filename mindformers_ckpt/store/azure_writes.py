"""Writing blobs to Azure in blocks, and waiting for its copies."""

import hmac
import logging
import re
import secrets
import time
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from email.utils import formatdate
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

import obstore

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.store.cloud_writes import CloudWrites, Method, is_true
from mindformers_ckpt.store.interface import Buffer, DeniedError
from mindformers_ckpt.store.multipart import Multipart
from mindformers_ckpt.store.waiting import polls

if TYPE_CHECKING:
    from mindformers_ckpt.store.gcs_azure import ObstoreBucket

_VERSION = "2023-11-03"  # of Azure's API
_ONLY_OBSTORES = ("skip_signature", "msi_endpoint", "object_id", "msi_resource_id", "fabric_token_service_url")
_STALLED_COPY_SECONDS = 60.0
_SIGNATURE = re.compile(r"(?<=[?&]sig=)[^&\s]+")


def _hide_signatures(record: logging.LogRecord) -> bool:
    """urllib3 logs each request's URL, whose signature gives access to whoever reads it."""
    if _SIGNATURE.search(message := record.getMessage()):
        record.msg, record.args = _SIGNATURE.sub("***", message), ()
    return True


logging.getLogger("urllib3.connectionpool").addFilter(_hide_signatures)


class AzureWrites(CloudWrites):
    """Block blobs, with a signature or with a token from azure-identity."""

    def __init__(self, bucket: "ObstoreBucket") -> None:
        super().__init__(bucket)
        self._tokens: dict[int, Callable[[], str]] = {}  # by the keys' version

    def authorize(self, method: Method, key: str) -> tuple[str, dict[str, str]]:
        if self._setting("encryption_key"):
            raise StorageError("only obstore applies `encryption_key`")
        url, headers = f"{self._container_url}/{quote(key)}", {"x-ms-version": _VERSION}
        account_key = self._setting("account_key", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_MASTER_KEY")
        if account_key:
            return f"{url}?{self._sign(key, account_key)}", headers
        if signature := self._setting("sas_key", "AZURE_STORAGE_SAS_TOKEN"):
            return f"{url}?{signature.lstrip('?')}", headers
        token = self._setting("token") or self._token()
        return url, headers | {"Authorization": f"Bearer {token}", "x-ms-date": formatdate(usegmt=True)}

    def put(self, key: str, data: Buffer) -> None:
        self.send_checked(key, data, "ETag", {}, **{"x-ms-blob-type": "BlockBlob"})

    def begin(self, key: str) -> Multipart:
        if not self.has_worked:
            self.bucket.request("write to", key, lambda: self.authorize("PUT", key))
        return _Blocks(self, key)

    def await_copy(self, key: str) -> None:
        def state() -> tuple[str | None, ...]:
            headers = self.call("HEAD", key, lambda reply: reply.headers)
            return headers.get("x-ms-copy-status"), headers.get("x-ms-copy-progress")

        last, since = None, time.monotonic()
        for _ in polls(float("inf"), longest_pause=2, shortest_pause=0.05):
            status, progress = state()
            if status in (None, "success"):
                return
            if progress != last:
                last, since = progress, time.monotonic()
            if status != "pending" or time.monotonic() - since > _STALLED_COPY_SECONDS:
                url = self.bucket.url(key)
                raise StorageError(f"cannot write to {url}: the store's copy is {status} at {progress}", file=url)

    @cached_property
    def _container_url(self) -> str:
        """obstore has many ways to work the URL out, and tells it only when it signs one. Any key does for that."""
        client = self.bucket.connect_with(account_key="AAAA", token=None)
        return obstore.sign(client, "GET", "blob", timedelta(hours=1)).partition("/blob?")[0]

    def _setting(self, option: str, *variables: str) -> str | None:
        usual = f"AZURE_STORAGE_{option.upper()}", f"AZURE_{option.upper()}"
        return self.bucket.setting(option, *usual, *variables)

    def _sign(self, key: str, account_key: str) -> str:
        """obstore's own signatures are wrong for names that need escapes, and allow for no difference of clocks."""
        expiry = time.strftime("%Y-%m-%dT%H:00:00Z", time.gmtime(time.time() + 2 * 3600))
        account = self._setting("account_name") or "devstoreaccount1"  # the emulator's
        fields = ["rw", "", expiry, f"/blob/{account}/{self.bucket.name}/{key}", "", "", "", _VERSION, "b", *[""] * 7]
        signature = hmac.digest(b64decode(account_key), "\n".join(fields).encode(), "sha256")
        return urlencode({"sp": "rw", "se": expiry, "sv": _VERSION, "sr": "b", "sig": b64encode(signature)})

    def _token(self) -> str:
        try:
            from azure import identity
            from azure.core.exceptions import AzureError
        except ImportError:
            raise StorageError("azure-identity is missing; install mindformers_ckpt[azure]") from None
        try:
            if (version := self.bucket.keys_version) not in self._tokens:
                scope = "https://storage.azure.com/.default"
                self._tokens[version] = identity.get_bearer_token_provider(self._identity(identity), scope)
            return self._tokens[version]()
        except (AzureError, ValueError) as error:
            raise DeniedError(f"azure-identity gets no token ({type(error).__name__})") from None

    def _identity(self, identity: Any) -> Any:
        """The credential that obstore takes for these settings."""
        client, tenant, secret, file, authority = map(
            self._setting, ("client_id", "tenant_id", "client_secret", "federated_token_file", "authority_host")
        )
        if client and tenant and file:
            return identity.WorkloadIdentityCredential(
                tenant_id=tenant, client_id=client, token_file_path=file, authority=authority
            )
        if client and tenant and secret:
            return identity.ClientSecretCredential(tenant, client, secret, authority=authority)
        if is_true(self._setting("use_azure_cli")):
            return identity.AzureCliCredential()
        for option in filter(self._setting, _ONLY_OBSTORES):
            raise StorageError(f"only obstore applies `{option}`")
        return identity.ManagedIdentityCredential(client_id=client)


class _Blocks:
    """A blob's blocks stay out of sight until their list is put."""

    def __init__(self, writes: AzureWrites, key: str) -> None:
        self._writes, self._key = writes, key
        self._mark = secrets.token_hex(8)  # tells these blocks from another writer's
        self._names: dict[int, str] = {}
        self._is_complete = False

    def send(self, part: int, data: Buffer) -> None:
        name = self._names[part] = b64encode(f"{self._mark}{part:05d}".encode()).decode()
        self._writes.send_checked(self._key, data, "x-ms-request-id", {"comp": "block", "blockid": name})

    def complete(self) -> None:
        blocks = "".join(f"<Latest>{name}</Latest>" for _, name in sorted(self._names.items()))
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'.encode()
        self._writes.send_checked(self._key, body, "ETag", {"comp": "blocklist"})
        self._is_complete = True

    def close(self) -> None:
        with suppress(StorageError):  # Azure drops what is left after a week
            if not self._is_complete and not self._writes.bucket.stat(self._key):
                self._writes.bucket.delete_files([self._key])
