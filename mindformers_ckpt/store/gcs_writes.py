"""Writing objects to Google Cloud Storage in parts."""

import json
import secrets
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.store.bucket import PassingError, prefix_of
from mindformers_ckpt.store.cloud_writes import CloudWrites, Method, is_true, proven, xml_field, xml_of
from mindformers_ckpt.store.interface import Buffer, DeniedError, NotFoundError
from mindformers_ckpt.store.multipart import Multipart

if TYPE_CHECKING:
    from mindformers_ckpt.store.gcs_azure import ObstoreBucket


class GcsWrites(CloudWrites):
    """The XML API's multipart uploads, with a token from google-auth."""

    def __init__(self, bucket: "ObstoreBucket") -> None:
        super().__init__(bucket)
        self._access: dict[int, tuple[str, Any]] = {}  # the endpoint and the credentials, by the keys' version

    def authorize(self, method: Method, key: str) -> tuple[str, dict[str, str]]:
        try:
            import google.auth.exceptions
            import google.auth.transport.urllib3
        except ImportError:
            raise StorageError("google-auth is missing; install mindformers_ckpt[gcs]") from None

        def ask_for_token(url: str, *arguments: Any, **options: Any) -> Any:
            return google.auth.transport.urllib3.Request(self.pool(url))(url, *arguments, **options)

        headers: dict[str, str] = {}
        try:
            if (version := self.bucket.keys_version) not in self._access:
                self._access[version] = self._find_access()
            endpoint, credentials = self._access[version]
            url = f"{endpoint.rstrip('/')}/{self.bucket.name}/{quote(key)}".removesuffix("/")
            if credentials:
                credentials.before_request(ask_for_token, method, url, headers)
        except google.auth.exceptions.TransportError as error:
            raise PassingError(f"Google gives no token ({type(error).__name__})") from None
        except (google.auth.exceptions.GoogleAuthError, OSError, ValueError) as error:
            raise DeniedError(f"google-auth cannot use the credentials ({type(error).__name__})") from None
        return url, headers

    def put(self, key: str, data: Buffer) -> None:
        self.send_checked(key, data, "ETag", {})

    def begin(self, key: str) -> Multipart:
        return _GcsParts(self, key)

    def abort(self, key: str, upload_id: str) -> None:
        with suppress(NotFoundError):
            self.call("DELETE", key, lambda _: None, {"uploadId": upload_id})

    def abort_uploads(self, key: str) -> None:
        query, is_truncated = {"uploads": "", "prefix": key}, True
        while is_truncated:
            page = self.call("GET", "", xml_of, query)
            for upload in page.iterfind("{*}Upload"):
                if f"{(name := upload.findtext('{*}Key', ''))}/".startswith(prefix_of(key)):
                    self.abort(name, upload.findtext("{*}UploadId", ""))
            query["key-marker"] = page.findtext("{*}NextKeyMarker", "")
            query["upload-id-marker"] = page.findtext("{*}NextUploadIdMarker", "")
            is_truncated = page.findtext("{*}IsTruncated") == "true" and bool(query["key-marker"])

    def _find_access(self) -> tuple[str, Any]:
        """The endpoint, and the credentials if any are needed, from the same settings as obstore's."""
        import google.auth
        from google.oauth2 import credentials, service_account

        setting, scopes = self.bucket.setting, ["https://www.googleapis.com/auth/devstorage.read_write"]
        file = setting("service_account", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT")
        text = Path(file).read_text() if file else setting("service_account_key", "GOOGLE_SERVICE_ACCOUNT_KEY")
        account = json.loads(text or "{}")
        endpoint = setting("base_url", "GOOGLE_BASE_URL") or account.get("gcs_base_url")
        endpoint = endpoint or "https://storage.googleapis.com"
        if account.get("disable_oauth") or is_true(setting("skip_signature", "GOOGLE_SKIP_SIGNATURE")):
            return endpoint, None
        if token := setting("bearer_token", "GOOGLE_BEARER_TOKEN"):
            return endpoint, credentials.Credentials(token)
        if account:  # which signs its own tokens
            from_account = service_account.Credentials.from_service_account_info
            return endpoint, from_account({"token_uri": "", **account}, scopes=scopes, always_use_jwt_access=True)
        if file := setting("application_credentials"):
            return endpoint, google.auth.load_credentials_from_file(file, scopes)[0]
        return endpoint, google.auth.default(scopes)[0]


class _GcsParts:
    def __init__(self, writes: GcsWrites, key: str) -> None:
        self._writes, self._key = writes, key
        self._mark = secrets.token_hex(8)  # tells this object from an earlier one of its name
        self._tags: dict[int, str] = {}
        self._is_complete = False
        self._id = writes.call(
            "POST",
            key,
            lambda reply: proven(xml_field(reply, "UploadId"), "UploadId"),
            {"uploads": ""},
            headers={"x-goog-meta-upload": self._mark},
        )

    def send(self, part: int, data: Buffer) -> None:
        where = {"partNumber": part + 1, "uploadId": self._id}
        self._tags[part] = self._writes.send_checked(self._key, data, "ETag", where)

    def complete(self) -> None:
        parts = "".join(
            f"<Part><PartNumber>{part + 1}</PartNumber><ETag>{tag}</ETag></Part>"
            for part, tag in sorted(self._tags.items())
        )
        body, call = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode(), self._writes.call
        where = {"uploadId": self._id}
        try:
            call("POST", self._key, lambda reply: proven(xml_field(reply, "ETag"), "ETag"), where, body)
        except NotFoundError:
            # If a reply was lost, the upload has ended already and the object is there.
            if call("HEAD", self._key, lambda reply: reply.headers.get("x-goog-meta-upload")) != self._mark:
                raise
        self._is_complete = True

    def close(self) -> None:
        with suppress(StorageError):  # the next job clears what is left
            if not self._is_complete:
                self._writes.abort(self._key, self._id)
