"""S3 and the stores that speak its protocol, such as Huawei's OBS, through botocore.

botocore is the client that can send parts by number, so that a header can come last, and can list dead uploads.
"""

import os
import re
import secrets
import threading
from base64 import b64encode
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, TypeVar

import botocore.parsers
import botocore.session
import urllib3.exceptions
from awscrt.checksums import crc32c
from botocore import exceptions
from botocore.config import Config
from botocore.credentials import Credentials

from mindformers_ckpt.errors import InvalidArgumentError, StorageError, unknown_name
from mindformers_ckpt.store.bucket import ARCHIVED, Bucket, NoAnswerError, PassingError, first_cause, prefix_of
from mindformers_ckpt.store.interface import Buffer, ConflictError, DeniedError, FullError, Info, NotFoundError, Upload
from mindformers_ckpt.store.multipart import MOST_PARTS, PartsUpload, md5

_OPTIONS = (
    *("endpoint_url", "region", "access_key_id", "secret_access_key", "session_token", "profile"),
    *("addressing_style", "ca_bundle", "timeout"),
)
_KEYS = ("access_key_id", "secret_access_key", "session_token")
_STATIC_KEYS = ("explicit", "env", "shared-credentials-file", "config-file")
_OBS_VARIABLES = {
    "endpoint_url": "OBS_ENDPOINT",
    "access_key_id": "OBS_ACCESS_KEY_ID",
    "secret_access_key": "OBS_SECRET_ACCESS_KEY",
    "session_token": "OBS_SECURITY_TOKEN",
}
_MOST_DELETED = 1000  # in one request
_COPY_BYTES = 256 << 20  # in one request, which the server has to answer within the time-out
_RECEIVE_BYTES = 256 << 10  # the client copies what it receives, which is cheap within the processor's cache
_PASSING = ("RequestTimeout", "SlowDown", "InternalError", "BadDigest", "IncompleteBody", "ConditionalRequestConflict")
_FIRST_TIMEOUT = 3  # seconds, until the endpoint has answered once
_BAD_TOKEN = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")  # which come as HTTP 400
_AFTER_ALL = "\U0010ffff"  # sorts after every name that a folder can hold
_SPOILED = "XAmzContentChecksumMismatch"
_FULL = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientStorageSpace")

_T = TypeVar("_T")
Markers = dict[str, str]  # the arguments that ask for the next page


class _RefusedError(StorageError):
    """The store does not take a request of this form."""


class S3Bucket(Bucket):
    def __init__(self, scheme: str, name: str, options: Mapping[str, Any]) -> None:
        for option in options.keys() - _OPTIONS:
            raise InvalidArgumentError(unknown_name("storage option", option, _OPTIONS))
        self._given, self._options = options, _settings(scheme, options)
        if scheme == "obs" and not self._options.get("endpoint_url"):
            raise InvalidArgumentError(
                "obs:// needs its endpoint: set OBS_ENDPOINT, or `endpoint_url` in storage_options"
            )
        super().__init__(scheme, name, self._options)
        self.checks_crc: bool | None = None  # until a reply has shown it
        self._takes_conditions = self._has_second_listing = True
        self._renewal = threading.Lock()
        try:
            self._session = botocore.session.Session(profile=self._options.get("profile"))
            self._clients = {(os.getpid(), False): self._connect(self._session)}
        except (ValueError, TypeError, exceptions.BotoCoreError) as error:
            raise InvalidArgumentError(f"cannot use {self.url('')}: {self.without_secrets(str(error))}") from None
        endpoint = self.without_secrets(self.client.meta.endpoint_url).rstrip("/")
        self.endpoint = "" if endpoint.endswith(".amazonaws.com") else endpoint  # whose regions share their names
        self._lists_deleted = None if self.endpoint else False  # until the store has been asked

    @property
    def client(self) -> Any:
        """A forked child must not share its parent's connections. The first client of all has less patience."""
        if (key := (os.getpid(), self._has_answered)) not in self._clients:
            # A session is cheap to use again, but not by two threads at once.
            session = vars(self).pop("_session", None) if (key[0], False) in self._clients else None
            self._clients[key] = self._connect(
                session or botocore.session.Session(profile=self._options.get("profile"))
            )
        return self._clients[key]

    def renew_keys(self) -> None:
        """botocore renews the keys of a role by itself, but reads files and variables only once."""
        options = _settings(self._scheme, self._given)
        with self._renewal, suppress(exceptions.BotoCoreError, exceptions.ClientError):
            if not self._keys_in_use or self._keys_in_use.method not in _STATIC_KEYS:
                return
            session = botocore.session.Session(profile=options.get("profile"))
            found = _keys_of(options, session)
            if found and found.get_frozen_credentials() != self._keys_in_use.get_frozen_credentials():
                self._options = options
                self.note_secrets(options)
                self._clients = {(os.getpid(), self._has_answered): self._connect(session)}
                self.keys_version += 1

    def check_root(self, key: str) -> None:
        self.names_under(prefix_of(key), most=1)  # no other kind of server can answer a listing

    def request(self, verb: str, key: str, call: Callable[[], _T]) -> _T:
        """Amazon denies the read of a missing key to whoever may not list the whole bucket. A listing tells which."""
        try:
            return super().request(verb, key, call)
        except DeniedError:
            with suppress(DeniedError):
                if verb == "read" and key and key not in self.names_under(key, most=1):
                    raise NotFoundError(f"cannot read {self.url(key)}: nothing is there", file=self.url(key)) from None
            raise

    def call(self, verb: str, operation: str, key: str, **arguments: Any) -> Any:
        return self.request(verb, key, lambda: getattr(self.client, operation)(Bucket=self.name, Key=key, **arguments))

    def write_proven(self, operation: str, key: str, result: str | None, **arguments: Any) -> Any:
        """Make a write that has failed unless the reply, or that `result` in it, has an ETag. Return that part."""

        def write() -> Any:
            reply = getattr(self.client, operation)(Bucket=self.name, Key=key, **arguments)
            return _check_proof(reply.get(result, {}) if result else reply)

        return self.request("write to", key, write)

    def explain(self, error: Exception) -> tuple[type[StorageError], str] | None:
        if isinstance(error, exceptions.SSLError) and isinstance(first_cause(error), FileNotFoundError):
            return StorageError, "the file of certificates that `ca_bundle` or AWS_CA_BUNDLE names does not exist"
        if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
            return StorageError, f"the endpoint's certificate is not trusted; see `ca_bundle` ({error})"
        lost = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
        if isinstance(error, (*lost, urllib3.exceptions.HTTPError, botocore.parsers.ResponseParserError)):
            return NoAnswerError, f"no answer from {self.client.meta.endpoint_url} ({first_cause(error)!r})"
        if isinstance(error, exceptions.BotoCoreError):
            return StorageError, str(error)
        if not isinstance(error, exceptions.ClientError):
            return None
        # Only the code is shown, since a server's message may quote the request.
        code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
        answer = f"{code}, HTTP {status}"
        if code == "NoSuchBucket":
            return StorageError, f"the bucket {self.name} does not exist at {self.client.meta.endpoint_url}"
        if code == "InvalidObjectState":
            return StorageError, f"{ARCHIVED} ({answer})"
        if code == "RequestTimeTooSkewed":
            return StorageError, f"this host's clock is too far from the store's ({answer})"
        if code in _BAD_TOKEN:
            return DeniedError, f"the temporary keys have expired or are not valid ({answer})"
        if (error.operation_name, code) == ("GetObject", "404"):  # which must not pass for a lost file
            return NoAnswerError, "a server in between answers HTTP 404, and not as an S3 store does"
        if status in (401, 403) or (error.operation_name, code) == ("HeadObject", "400"):  # a HEAD carries no code
            return DeniedError, f"access is denied ({answer}); check the keys, the region and the bucket's policy"
        if code in _FULL:
            return FullError, f"the bucket is full ({answer})"
        if status in (500, 502, 504) and not (code or "0").strip("0123456789"):  # a gateway's own, with no code
            return NoAnswerError, f"no answer from a store behind {self.client.meta.endpoint_url} (HTTP {status})"
        if code in (*_PASSING, _SPOILED) or status in (408, 429) or (status >= 500 and status != 501):
            return PassingError, f"the store keeps answering {answer}"
        kinds = {404: NotFoundError, 412: ConflictError, 400: _RefusedError, 416: _RefusedError, 501: _RefusedError}
        return kinds.get(status, StorageError), "nothing is there" if status == 404 else f"the store answers {answer}"

    def head(self, key: str) -> Info:
        reply = self.call("read", "head_object", key)
        if not {"ContentLength", "LastModified"} <= reply.keys():
            raise self._not_a_store()
        return Info(False, reply["ContentLength"], int(reply["LastModified"].timestamp() * 1e9))

    def get(self, key: str, limit: int) -> bytes | bytearray:
        def read() -> bytes:
            reply = self.client.get_object(Bucket=self.name, Key=key)
            with closing(reply["Body"]) as body:
                if not self._has_answered and "ETag" not in reply:
                    raise self._not_a_store()
                _check_proof(reply)
                self.within_limit(key, reply.get("ContentLength", 0), limit)
                return bytes(body.read())

        return self.request("read", key, read)

    def fetch(self, key: str, buffers: Sequence[Buffer], offset: int) -> tuple[int, int]:
        def read() -> tuple[int, int]:
            reply = self.client.get_object(Bucket=self.name, Key=key, Range=f"bytes={offset}-{end - 1}")
            with closing(reply["Body"]) as body:
                _check_proof(reply)
                found = re.fullmatch(rf"bytes {offset}-\d+/(\d+)", reply.get("ContentRange", ""))
                size = int(found[1]) if found else reply["ContentLength"]
                if not found and offset < size and (offset or end < size):
                    raise StorageError("the store ignores ranges")
                left = count = max(0, min(end, size) - offset)
                for view in (memoryview(buffer) for buffer in buffers):  # type: ignore[arg-type]
                    while len(view) and left:
                        if not (received := body.readinto(view[:_RECEIVE_BYTES])):
                            raise NoAnswerError("the reply was cut short")
                        view, left = view[received:], left - received
                body.read()  # which hands the connection back for the next request
                return count, size

        end = offset + sum(map(len, buffers))
        try:
            return self.request("read", key, read)
        except _RefusedError:
            if (size := self.head(key).nbytes) > offset:
                raise
            return 0, size

    def send(self, key: str, data: Buffer, *, only_if_absent: bool = False) -> None:
        """A header is given up only once the same put has succeeded without it."""
        if only_if_absent and self._takes_conditions:
            with suppress(_RefusedError):
                self.send_checked("put_object", key, data, by_crc=False, IfNoneMatch="*")
                return
            self.send(key, data)
            self._takes_conditions = False
            return
        if self.checks_crc is None:
            with suppress(_RefusedError):
                self.checks_crc = "ChecksumCRC32C" in self.send_checked("put_object", key, data, by_crc=True)
                return
        self.send_checked("put_object", key, data, by_crc=bool(self.checks_crc))
        self.checks_crc = bool(self.checks_crc)

    def send_checked(self, operation: str, key: str, data: Buffer, *, by_crc: bool, **arguments: Any) -> Any:
        """Have the store verify the bytes, and compare what it acknowledges. CRC32C is by far the cheapest."""
        body = memoryview(data)  # type: ignore[arg-type]
        digest = crc32c(body).to_bytes(4, "big") if by_crc else md5(body)
        arguments["ChecksumCRC32C" if by_crc else "ContentMD5"] = stated = b64encode(digest).decode()

        def write() -> Any:
            reply = getattr(self.client, operation)(Bucket=self.name, Key=key, Body=body, **arguments)
            _check_proof(reply)
            if reply.get("VersionId", "null") != "null" and self.endpoint:
                self._lists_deleted = True
            if by_crc and "ChecksumCRC32C" in reply:
                is_same = reply["ChecksumCRC32C"] == stated
            else:
                tag = reply.get("ETag", "").strip('"').lower()
                is_encrypted = "ServerSideEncryption" in reply or "SSECustomerAlgorithm" in reply
                is_md5 = re.fullmatch("[0-9a-f]{32}", tag) and not is_encrypted
                is_same = not is_md5 or tag == (md5(body) if by_crc else digest).hex()
            if not is_same:
                raise PassingError("the store keeps acknowledging other bytes than were sent")
            return reply

        return self.request("write to", key, write)

    def create(self, key: str, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        return PartsUpload(
            self, key, body_bytes, header_bytes, lambda key: _Multipart(self, key, by_crc=bool(self.checks_crc))
        )

    def copy(self, key: str, target: str, nbytes: int) -> None:
        source = {"Bucket": self.name, "Key": key}
        if nbytes <= _COPY_BYTES:
            self.write_proven("copy_object", target, "CopyObjectResult", CopySource=source)
            return
        step = max(_COPY_BYTES, -(-nbytes // MOST_PARTS))
        with closing(_Multipart(self, target, by_crc=False)) as upload:
            self.each(
                lambda low: upload.copy(low // step, source, low, min(low + step, nbytes)), range(0, nbytes, step)
            )
            upload.complete()

    def names_under(self, prefix: str, most: int | None = None) -> Collection[str]:
        if most:  # with no delimiter, a listing shows only what exists
            return next(filter(None, map(_names_in, self._listing(prefix, MaxKeys=most))), [])
        names = [name for page in self._listing(prefix, Delimiter="/") for name in _names_in(page)]
        folders = sorted(name for name in names if name.endswith("/") and name != prefix)
        deleted = self._empty_among(prefix, folders) if folders and self._may_list_deleted() else set()
        return [prefix if name in deleted else name for name in names]  # the folder itself stays, as on a disk

    def files(self, key: str) -> dict[str, int]:
        pages = self._listing(prefix := prefix_of(key))
        return {
            entry["Key"].removeprefix(prefix): entry["Size"] for page in pages for entry in page.get("Contents", ())
        }

    def delete_files(self, keys: Sequence[str]) -> None:
        def remove(batch: Sequence[str]) -> set[str]:
            objects = {
                "Objects": [{"Key": key} for key in batch],
            }
            reply = self.client.delete_objects(Bucket=self.name, Delete=objects)
            for failure in reply.get("Errors", ()):
                if failure["Code"] != "NoSuchKey":
                    kinds = {"AccessDenied": DeniedError} | dict.fromkeys(_PASSING, PassingError)
                    raise kinds.get(failure["Code"], StorageError)(f"{failure['Code']}, for {failure.get('Key')}")
            return set(batch) - {entry.get("Key") for entry in (*reply.get("Deleted", ()), *reply.get("Errors", ()))}

        def remove_one(key: str) -> None:
            with suppress(NotFoundError):
                self.call("remove", "delete_object", key)

        if len(keys) == 1:
            remove_one(keys[0])
            return
        batches = (keys[first : first + _MOST_DELETED] for first in range(0, len(keys), _MOST_DELETED))
        unconfirmed = self.each(lambda batch: self.request("remove", batch[0], lambda: remove(batch)), batches)
        self.each(remove_one, sorted(key for batch in unconfirmed for key in batch))

    def abort_uploads(self, key: str) -> None:
        def uploads(prefix: str) -> list[Any]:
            pages = self._pages("list_multipart_uploads", prefix, _after_uploads)
            found = (upload for page in pages for upload in page.get("Uploads", ()))
            return [upload for upload in found if f"{upload['Key']}/".startswith(prefix_of(key))]

        # Some users may not list uploads, and some stores cannot. A lifecycle rule then has to clear them.
        with suppress(DeniedError, NotFoundError, _RefusedError):
            # MinIO takes only a whole key or nothing as the prefix.
            self.each(lambda upload: self.abort(upload["Key"], upload["UploadId"]), uploads(key) or uploads(""))

    def abort(self, key: str, upload_id: str) -> None:
        with suppress(NotFoundError):
            self.call("remove", "abort_multipart_upload", key, UploadId=upload_id)

    def _may_list_deleted(self) -> bool:
        """With versioning, MinIO goes on listing a folder whose objects have all been deleted. Amazon does not."""

        def ask() -> Any:
            return self.client.get_bucket_versioning(Bucket=self.name)

        if self._lists_deleted is None:
            try:
                self._lists_deleted = "Status" in self.request("read", "", ask)
            except (DeniedError, NotFoundError, _RefusedError):
                self._lists_deleted = True
        return self._lists_deleted

    def _empty_among(self, prefix: str, folders: list[str]) -> set[str]:
        """Go through the objects a page at a time, and skip the rest of each folder that has shown one."""
        unseen, after = set(folders), ""
        while unseen and after < max(unseen) + _AFTER_ALL:
            page: Any = next((page for page in self._listing(prefix, after) if page.get("Contents")), {})
            tops = [prefix + "".join(key.removeprefix(prefix).partition("/")[:2]) for key in _names_in(page)]
            unseen.difference_update(tops)
            if not page.get("IsTruncated"):
                break
            is_folder = tops[-1].endswith("/") and tops[-1] != prefix
            after = max(tops[-1] + _AFTER_ALL * is_folder, _names_in(page)[-1])
        return unseen

    def _listing(self, prefix: str, after: str = "", **arguments: Any) -> Iterator[Any]:
        try:
            for page in self._either_listing(prefix, after, arguments):
                if not page.keys() & {"Name", "IsTruncated", "KeyCount", "Contents"}:
                    raise self._not_a_store()
                yield page
        except NotFoundError:  # a store lists nothing, or says that the bucket is missing
            raise self._not_a_store() from None

    def _either_listing(self, prefix: str, after: str, arguments: dict[str, Any]) -> Iterator[Any]:
        """A store that has only the first ListObjects refuses the second, or answers it as the first."""
        if self._has_second_listing:
            start = {"StartAfter": after} if after else {}
            pages, first = self._pages("list_objects_v2", prefix, _after_token, **start, **arguments), None
            with suppress(_RefusedError):
                first = next(pages)
            needs_second = first and (after or first.get("IsTruncated"))
            if first and (not needs_second or first.keys() & {"KeyCount", "NextContinuationToken"}):
                yield first
                yield from pages
                return
        start = {"Marker": after} if after else {}
        for page in self._pages("list_objects", prefix, _after_marker, **start, **arguments):
            self._has_second_listing = False
            yield page

    def _not_a_store(self) -> StorageError:
        endpoint = self.without_secrets(self.client.meta.endpoint_url)
        return StorageError(f"{endpoint} does not answer as an S3 store does; check `endpoint_url`", file=self.url(""))

    def _pages(
        self, operation: str, prefix: str, continuation: Callable[[Any], Markers], **given: Any
    ) -> Iterator[Any]:
        """Each page is retried by itself, which botocore's paginators do not allow."""
        while True:
            page = self.request(
                "list", prefix, lambda: getattr(self.client, operation)(Bucket=self.name, Prefix=prefix, **given)
            )
            yield page
            if not page.get("IsTruncated"):
                return
            if not (markers := continuation(page)):
                raise StorageError(f"the listing of {self.url(prefix)} breaks off", file=self.url(prefix))
            given.update(markers)

    def _connect(self, session: Any) -> Any:
        options = self._options
        config = Config(
            connect_timeout=3,
            read_timeout=float(options.get("timeout", 30 if self._has_answered else _FIRST_TIMEOUT)),
            retries={"total_max_attempts": 1},  # `request` retries, and also covers a reply that breaks off
            max_pool_connections=4 * self.limits.requests,
            parameter_validation=False,  # it would refuse a memoryview, which is sent with no copy
            request_checksum_calculation="when_required",  # OBS and OSS fail on checksum trailers
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False} | {o: options[o] for o in options.keys() & {"addressing_style"}},
        )
        client = session.create_client(
            "s3",
            region_name=options.get("region"),
            endpoint_url=options.get("endpoint_url"),
            verify=options.get("ca_bundle"),
            config=config,
            **{f"aws_{name}": options.get(name) for name in _KEYS},
        )
        self._keys_in_use = _keys_of(options, session)
        client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
        return client


def _check_proof(reply: Any, field: str = "ETag") -> Any:
    """A store that fails after it has sent HTTP 200 leaves the reply empty, and so may a gateway in between."""
    if not reply.get(field):
        raise PassingError(f"the store keeps answering HTTP 200 with no {field}, which means that it has failed")
    return reply


def _after_token(page: Any) -> Markers:
    return {"ContinuationToken": page["NextContinuationToken"]} if page.get("NextContinuationToken") else {}


def _after_marker(page: Any) -> Markers:
    last = page.get("NextMarker") or max(_names_in(page), default="")
    return {"Marker": last} if last else {}


def _after_uploads(page: Any) -> Markers:
    return {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if page.get(f"Next{name}")}


def _names_in(page: Any) -> list[str]:
    folders = [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
    return [entry["Key"] for entry in page.get("Contents", ())] + folders


def _keys_of(options: Mapping[str, Any], session: Any) -> Any:
    if options.get("access_key_id"):
        return Credentials(*map(options.get, _KEYS))
    return session.get_credentials()


def _settings(scheme: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A key that was read from a file often ends in a newline, and YAML makes a number of one that has only digits."""
    options = _obs_defaults() | dict(given) if scheme == "obs" else given
    for name in _KEYS:
        if not isinstance(options.get(name), str | None):
            raise InvalidArgumentError(f"the storage option {name} must be text; in YAML, put it in quotes")
    inherited = {name: value for name in _KEYS if (value := os.environ.get(f"AWS_{name.upper()}"))}
    if not any(map(options.get, (*_KEYS, "profile"))) and any(key != key.strip() for key in inherited.values()):
        options = {**options, **inherited}
    return {name: value.strip() if isinstance(value, str) else value for name, value in options.items()}


def _obs_defaults() -> dict[str, Any]:
    found = {option: os.environ[name] for option, name in _OBS_VARIABLES.items() if os.environ.get(name)}
    if endpoint := found.get("endpoint_url") or os.environ.get("AWS_ENDPOINT_URL"):
        found["endpoint_url"] = endpoint if "://" in endpoint else f"https://{endpoint}"
    return {"addressing_style": "virtual", **found}


def _add_md5(request: Any, **_: Any) -> None:
    """Stores other than Amazon's still demand it of a batch of deletions."""
    request.headers["Content-MD5"] = b64encode(md5(request.body)).decode()


class _Multipart:
    """One multipart upload, which is aborted unless it is completed. Parts count from 0."""

    def __init__(self, bucket: S3Bucket, key: str, *, by_crc: bool) -> None:
        self._bucket, self._key, self._by_crc = bucket, key, by_crc
        self._parts: dict[int, dict[str, Any]] = {}
        self._tries = 0
        self._mark = secrets.token_hex(8)  # tells this object from an earlier one of its name
        self._id: str | None = bucket.request("write to", key, self._begin)

    def send(self, part: int, data: Buffer) -> None:
        where = {"UploadId": self._id, "PartNumber": part + 1}
        self._note(part, self._bucket.send_checked("upload_part", self._key, data, by_crc=self._by_crc, **where))

    def copy(self, part: int, source: dict[str, str], start: int, end: int) -> None:
        where = {"UploadId": self._id, "PartNumber": part + 1, "CopySourceRange": f"bytes={start}-{end - 1}"}
        reply = self._bucket.write_proven("upload_part_copy", self._key, "CopyPartResult", CopySource=source, **where)
        self._note(part, reply)

    def complete(self) -> None:
        parts = {"Parts": [part for _, part in sorted(self._parts.items())]}
        try:
            self._bucket.write_proven(
                "complete_multipart_upload", self._key, None, UploadId=self._id, MultipartUpload=parts
            )
        except NotFoundError:
            # If a reply was lost, the upload has ended already and the object is there.
            if self._mark not in self._bucket.call("read", "head_object", self._key).get("Metadata", {}).values():
                raise
        self._id = None

    def close(self) -> None:
        with suppress(StorageError):  # the next job clears what is left
            if self._tries > 1:  # a reply that was lost has left an upload whose id we never learnt
                self._bucket.abort_uploads(self._key)
            if self._id:
                self._bucket.abort(self._key, self._id)

    def _begin(self) -> str:
        self._tries += 1
        checksum = {"ChecksumAlgorithm": "CRC32C"} if self._by_crc else {}
        reply = self._bucket.client.create_multipart_upload(
            Bucket=self._bucket.name, Key=self._key, Metadata={"upload": self._mark}, **checksum
        )
        return str(_check_proof(reply, "UploadId")["UploadId"])

    def _note(self, part: int, reply: dict[str, Any]) -> None:
        fields = reply.keys() & {"ETag", *["ChecksumCRC32C"] * self._by_crc}
        self._parts[part] = {"PartNumber": part + 1, **{field: reply[field] for field in fields}}
