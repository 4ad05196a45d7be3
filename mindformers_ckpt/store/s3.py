"""S3 and the stores that speak its protocol, such as Huawei's OBS, through botocore.

botocore is the client that can send parts by number, so that a header can come last, and can list dead uploads.
"""

import hashlib
import os
import re
import secrets
import threading
from base64 import b64encode
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import botocore.parsers
import botocore.session
import urllib3.exceptions
from awscrt.checksums import crc32
from botocore import exceptions
from botocore.config import Config

from mindformers_ckpt.errors import InvalidArgumentError, StorageError, unknown_name
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.store.bucket import Bucket, NoAnswerError, PassingError, prefix_of
from mindformers_ckpt.store.buffers import aligned_buffer
from mindformers_ckpt.store.interface import Buffer, ConflictError, DeniedError, FullError, Info, NotFoundError, Upload

_OPTIONS = (
    *("endpoint_url", "region", "access_key_id", "secret_access_key", "session_token", "profile"),
    *("addressing_style", "ca_bundle", "timeout"),
)
_KEYS = ("access_key_id", "secret_access_key", "session_token")
_OBS_VARIABLES = {
    "endpoint_url": "OBS_ENDPOINT",
    "access_key_id": "OBS_ACCESS_KEY_ID",
    "secret_access_key": "OBS_SECRET_ACCESS_KEY",
    "session_token": "OBS_SECURITY_TOKEN",
}
_MOST_PARTS = 9_999
_SMALLEST_PART = 5 << 20  # of all but the last
_MOST_DELETED = 1000  # in one request
_COPY_BYTES = 256 << 20  # in one request, which the server has to answer within the time-out
_RECEIVE_BYTES = 256 << 10  # the client copies what it receives, which is cheap within the processor's cache
_PASSING = ("RequestTimeout", "SlowDown", "InternalError", "BadDigest", "IncompleteBody", "ConditionalRequestConflict")
_FIRST_TIMEOUT = 3  # seconds, until the endpoint has answered once
_BAD_TOKEN = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")  # which come as HTTP 400
_SPOILED = "XAmzContentChecksumMismatch"
_FULL = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientStorageSpace")


class _RefusedError(StorageError):
    """The store does not take a request of this form."""


class S3Bucket(Bucket):
    def __init__(self, scheme: str, name: str, options: Mapping[str, Any]) -> None:
        for option in options.keys() - _OPTIONS:
            raise InvalidArgumentError(unknown_name("storage option", option, _OPTIONS))
        self._options = _cleaned(_obs_defaults() | dict(options) if scheme == "obs" else options)
        if scheme == "obs" and not self._options.get("endpoint_url"):
            raise InvalidArgumentError(
                "obs:// needs its endpoint: set OBS_ENDPOINT, or `endpoint_url` in storage_options"
            )
        super().__init__(scheme, name, self._options)
        self.checks_crc: bool | None = None  # until a reply has shown it
        self._takes_conditions = True
        try:
            self._session = botocore.session.Session(profile=self._options.get("profile"))
            self._clients = {(os.getpid(), False): self._connect(self._session)}
        except (ValueError, TypeError, exceptions.BotoCoreError) as error:
            raise InvalidArgumentError(f"cannot use {self.url('')}: {self.without_secrets(str(error))}") from None
        endpoint = self.without_secrets(self.client.meta.endpoint_url).rstrip("/")
        self.endpoint = "" if endpoint.endswith(".amazonaws.com") else endpoint  # whose regions share their names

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

    def check_root(self, key: str) -> None:
        self.names_under(prefix_of(key), most=1)  # no other kind of server can answer a listing

    def call(self, verb: str, operation: str, key: str, **arguments: Any) -> Any:
        return self.request(verb, key, lambda: getattr(self.client, operation)(Bucket=self.name, Key=key, **arguments))

    def explain(self, error: Exception) -> tuple[type[StorageError], str] | None:
        if isinstance(error, exceptions.SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
            return StorageError, f"the endpoint's certificate is not trusted; see `ca_bundle` ({error})"
        lost = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
        if isinstance(error, (*lost, urllib3.exceptions.HTTPError, botocore.parsers.ResponseParserError)):
            return NoAnswerError, f"no answer from {self.client.meta.endpoint_url} ({type(error).__name__})"
        if isinstance(error, exceptions.BotoCoreError):
            return StorageError, str(error)
        if not isinstance(error, exceptions.ClientError):
            return None
        # Only the code is shown, since a server's message may quote the request.
        code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
        answer = f"{code}, HTTP {status}"
        if code == "NoSuchBucket":
            return StorageError, f"the bucket {self.name} does not exist at {self.client.meta.endpoint_url}"
        if status in (401, 403) or code in _BAD_TOKEN:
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
                self.within_limit(key, reply.get("ContentLength", 0), limit)
                return bytes(body.read())

        return self.request("read", key, read)

    def fetch(self, key: str, buffers: Sequence[Buffer], offset: int) -> tuple[int, int]:
        def read() -> tuple[int, int]:
            reply = self.client.get_object(Bucket=self.name, Key=key, Range=f"bytes={offset}-{end - 1}")
            with closing(reply["Body"]) as body:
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
                self.checks_crc = "ChecksumCRC32" in self.send_checked("put_object", key, data, by_crc=True)
                return
        self.send_checked("put_object", key, data, by_crc=bool(self.checks_crc))
        self.checks_crc = bool(self.checks_crc)

    def send_checked(self, operation: str, key: str, data: Buffer, *, by_crc: bool, **arguments: Any) -> Any:
        """Have the store verify the bytes, and compare what it acknowledges. CRC32 costs a thirtieth of MD5."""
        body = memoryview(data)  # type: ignore[arg-type]
        digest = crc32(body).to_bytes(4, "big") if by_crc else _md5(body)
        arguments["ChecksumCRC32" if by_crc else "ContentMD5"] = stated = b64encode(digest).decode()

        def write() -> Any:
            reply = getattr(self.client, operation)(Bucket=self.name, Key=key, Body=body, **arguments)
            if by_crc and "ChecksumCRC32" in reply:
                is_same = reply["ChecksumCRC32"] == stated
            else:
                tag = reply.get("ETag", "").strip('"').lower()
                is_encrypted = "ServerSideEncryption" in reply or "SSECustomerAlgorithm" in reply
                is_md5 = re.fullmatch("[0-9a-f]{32}", tag) and not is_encrypted
                is_same = not is_md5 or tag == (_md5(body) if by_crc else digest).hex()
            if not is_same:
                raise PassingError("the store keeps acknowledging other bytes than were sent")
            return reply

        return self.request("write to", key, write)

    def create(self, key: str, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        return _Upload(self, key, body_bytes, header_bytes)

    def copy(self, key: str, target: str, nbytes: int) -> None:
        source = {"Bucket": self.name, "Key": key}
        if nbytes <= _COPY_BYTES:
            self.call("write to", "copy_object", target, CopySource=source)
            return
        step = max(_COPY_BYTES, -(-nbytes // _MOST_PARTS))
        with closing(_Multipart(self, target, by_crc=False)) as upload:
            self.each(
                lambda low: upload.copy(low // step, source, low, min(low + step, nbytes)), range(0, nbytes, step)
            )
            upload.complete()

    def names_under(self, prefix: str, most: int | None = None) -> Collection[str]:
        names: list[str] = []
        for page in self._listing(prefix, Delimiter="/", **({"MaxKeys": most} if most else {})):
            names += [entry["Key"] for entry in page.get("Contents", ())]
            names += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
            if most and names:
                break
        return names

    def files(self, key: str) -> dict[str, int]:
        pages = self._listing(prefix := prefix_of(key))
        return {
            entry["Key"].removeprefix(prefix): entry["Size"] for page in pages for entry in page.get("Contents", ())
        }

    def delete_files(self, keys: Sequence[str]) -> None:
        def remove(batch: Sequence[str]) -> None:
            objects = {"Objects": [{"Key": key} for key in batch], "Quiet": True}
            for failure in self.client.delete_objects(Bucket=self.name, Delete=objects).get("Errors", ()):
                if failure["Code"] != "NoSuchKey":
                    raise (PassingError if failure["Code"] in _PASSING else StorageError)(failure["Code"])

        if len(keys) == 1:
            with suppress(NotFoundError):
                self.call("remove", "delete_object", keys[0])
            return
        batches = (keys[first : first + _MOST_DELETED] for first in range(0, len(keys), _MOST_DELETED))
        self.each(lambda batch: self.request("remove", batch[0], lambda: remove(batch)), batches)

    def abort_uploads(self, key: str) -> None:
        def uploads(prefix: str) -> list[Any]:
            markers = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
            pages = self._pages(self.client.list_multipart_uploads, prefix, markers)
            found = (upload for page in pages for upload in page.get("Uploads", ()))
            return [upload for upload in found if f"{upload['Key']}/".startswith(prefix_of(key))]

        # Some users may not list uploads, and some stores cannot. A lifecycle rule then has to clear them.
        with suppress(DeniedError, NotFoundError, _RefusedError):
            # MinIO takes only a whole key or nothing as the prefix.
            self.each(lambda upload: self.abort(upload["Key"], upload["UploadId"]), uploads(key) or uploads(""))

    def abort(self, key: str, upload_id: str) -> None:
        with suppress(NotFoundError):
            self.call("remove", "abort_multipart_upload", key, UploadId=upload_id)

    def _listing(self, prefix: str, **arguments: Any) -> Iterator[Any]:
        markers = {"ContinuationToken": "NextContinuationToken"}
        try:
            for page in self._pages(self.client.list_objects_v2, prefix, markers, **arguments):
                if not page.keys() & {"Name", "IsTruncated", "KeyCount", "Contents"}:
                    raise self._not_a_store()
                yield page
        except NotFoundError:  # a store lists nothing, or says that the bucket is missing
            raise self._not_a_store() from None

    def _not_a_store(self) -> StorageError:
        endpoint = self.without_secrets(self.client.meta.endpoint_url)
        return StorageError(f"{endpoint} does not answer as an S3 store does; check `endpoint_url`", file=self.url(""))

    def _pages(
        self, operation: Callable[..., Any], prefix: str, markers: dict[str, str], **given: Any
    ) -> Iterator[Any]:
        """Each page is retried by itself, which botocore's paginators do not allow."""
        while True:
            page = self.request("list", prefix, lambda: operation(Bucket=self.name, Prefix=prefix, **given))
            yield page
            if not page.get("IsTruncated"):
                return
            given.update({argument: page[field] for argument, field in markers.items()})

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
        client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
        return client


def _cleaned(options: Mapping[str, Any]) -> dict[str, Any]:
    """A key that was read from a file often ends in a newline, and YAML makes a number of one that has only digits."""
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


def _md5(data: bytes | memoryview) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()


def _add_md5(request: Any, **_: Any) -> None:
    """Stores other than Amazon's still demand it of a batch of deletions."""
    request.headers["Content-MD5"] = b64encode(_md5(request.body)).decode()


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
        reply = self._bucket.call("write to", "upload_part_copy", self._key, CopySource=source, **where)
        self._note(part, reply["CopyPartResult"])

    def complete(self) -> None:
        parts = {"Parts": [part for _, part in sorted(self._parts.items())]}
        try:
            self._bucket.call(
                "write to", "complete_multipart_upload", self._key, UploadId=self._id, MultipartUpload=parts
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
        checksum = {"ChecksumAlgorithm": "CRC32"} if self._by_crc else {}
        return str(
            self._bucket.client.create_multipart_upload(
                Bucket=self._bucket.name, Key=self._key, Metadata={"upload": self._mark}, **checksum
            )["UploadId"]
        )

    def _note(self, part: int, reply: dict[str, Any]) -> None:
        fields = reply.keys() & {"ETag", *["ChecksumCRC32"] * self._by_crc}
        self._parts[part] = {"PartNumber": part + 1, **{field: reply[field] for field in fields}}


class _Upload(Upload):
    """Whole parts go straight from the caller's memory. Others are gathered, and the first waits for the header."""

    def __init__(self, bucket: S3Bucket, key: str, body_bytes: int | None, header_bytes: int) -> None:
        self._bucket, self._key, self._body_bytes, self._header_bytes = bucket, key, body_bytes, header_bytes
        usual = bucket.limits.part_bytes
        self._part_bytes = usual * max(1, -(-(body_bytes or 0) // (usual * _MOST_PARTS)))
        # The smallest first part takes the least memory, and the least time once the header is known.
        is_cut = (body_bytes or 0) > self._part_bytes >= 2 * _SMALLEST_PART
        self._first_bytes = _SMALLEST_PART if is_cut else self._part_bytes
        self._skipped = not is_cut  # some stores demand that parts are numbered with no gap
        self._gathering: dict[int, tuple[Array, int]] = {}  # by part: its buffer, and the bytes that are in it
        self._written = 0
        self._multipart: _Multipart | None = None
        self._lock, self._beginning = threading.Lock(), threading.Lock()
        self.threads = bucket.limits.requests

    def write(self, data: Buffer, offset: int) -> None:
        view = memoryview(data)  # type: ignore[arg-type]
        while len(view):
            part = 0 if offset < self._first_bytes else 1 + offset // self._part_bytes
            low, high = self._extent(part)
            start, count = offset - low, min(len(view), high - offset)
            assert count > 0, "more was written than the file's size"
            piece, view, offset = view[:count], view[count:], offset + count
            with self._lock:
                self._written += count
            if part and count == high - low:
                self._send(part, piece)
            elif (whole := self._gather(part, start, piece)) is not None:
                self._send(part, whole)

    def finish(self, header: Buffer = b"") -> None:
        first, filled = self._gathering.pop(0) if 0 in self._gathering else (aligned_buffer(self._header_bytes), 0)
        first.data[: len(header)] = memoryview(header)  # type: ignore[arg-type]
        if self._written == filled:
            self._bucket.send(self._key, first[: len(header) + filled])
            return
        for part, (buffer, count) in {0: (first, len(header) + filled), **self._gathering}.items():
            self._send(part, buffer[:count])
        self._upload().complete()

    def close(self) -> None:
        self._gathering.clear()
        if self._multipart:
            self._multipart.close()
            self._multipart = None

    def _extent(self, part: int) -> tuple[int, int]:
        """Part 1 is what part 0 leaves of the usual size, which may be nothing."""
        low = max(self._first_bytes, (part - 1) * self._part_bytes) if part else 0
        high = part * self._part_bytes if part else self._first_bytes
        return low, high if self._body_bytes is None else min(high, self._body_bytes)

    def _gather(self, part: int, start: int, piece: memoryview) -> Array | None:
        """Returns the part once it is whole and may be sent."""
        before = 0 if part else self._header_bytes
        with self._lock:
            if part not in self._gathering:
                low, high = self._extent(part)
                self._gathering[part] = aligned_buffer(before + high - low), 0
            buffer = self._gathering[part][0]
        buffer[before + start : before + start + len(piece)] = piece
        with self._lock:
            self._gathering[part] = buffer, (filled := self._gathering[part][1] + len(piece))
            return self._gathering.pop(part)[0] if part and filled == len(buffer) else None

    def _send(self, part: int, data: Buffer) -> None:
        self._upload().send(max(0, part - self._skipped), data)

    def _upload(self) -> _Multipart:
        with self._beginning:
            self._multipart = self._multipart or _Multipart(
                self._bucket, self._key, by_crc=bool(self._bucket.checks_crc)
            )
            return self._multipart
