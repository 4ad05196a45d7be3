"""Google Cloud Storage and Azure Blob Storage, through obstore and the few requests of `cloud_writes`."""

import logging
import os
import re
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import obstore
import urllib3.exceptions
from obstore import exceptions
from obstore.store import from_url

from mindformers_ckpt.errors import InvalidArgumentError, StorageError
from mindformers_ckpt.store.azure_writes import AzureWrites
from mindformers_ckpt.store.bucket import ARCHIVED, Bucket, NoAnswerError, PassingError, first_cause, prefix_of
from mindformers_ckpt.store.cloud_writes import CloudWrites, meaning_of
from mindformers_ckpt.store.gcs_writes import GcsWrites
from mindformers_ckpt.store.interface import Buffer, ConflictError, DeniedError, Info, NotFoundError, Upload
from mindformers_ckpt.store.multipart import Multipart, PartsUpload

logger = logging.getLogger("mindformers_ckpt")

_WRITES: dict[str, type[CloudWrites]] = {"gs": GcsWrites, "az": AzureWrites}
_KEY_FILE = re.compile(r"(service_account(_path)?|application_credentials)$", re.IGNORECASE)
_TOKEN = re.compile(r"(azure_storage_|google_)?(bearer_)?token", re.IGNORECASE)
_LARGEST_COMPARED = 1 << 20  # a larger copy is a tensor file, which no other of its name and size differs from
_COPY_TRIES = 3
_BACKOFF = {"init_backoff": timedelta(milliseconds=10), "max_backoff": timedelta(seconds=1), "base": 4}


class ObstoreBucket(Bucket):
    """The options are obstore's own for the cloud, with `client_options` among them."""

    def __init__(self, scheme: str, name: str, options: Mapping[str, Any]) -> None:
        super().__init__(scheme, name, {**_variables(), **options})
        self._options = dict(options)
        self._renewal = threading.Lock()
        try:
            self._clients = {os.getpid(): self._connect()}
        except (exceptions.BaseError, ValueError, TypeError) as error:
            raise InvalidArgumentError(f"cannot use {self.url('')}: {self.without_secrets(_reason(error))}") from None
        self._sources_in_use = self._key_sources()
        self._writes = _WRITES[scheme](self) if scheme in _WRITES else None

    @property
    def client(self) -> Any:
        """A forked child must not share its parent's connections."""
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = self._connect()
        return self._clients[os.getpid()]

    def explain(self, error: Exception) -> tuple[type[StorageError], str] | None:
        reason = _reason(error)
        code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", str(error))) else ""
        if code in ("NoSuchBucket", "ContainerNotFound"):
            return StorageError, f"the bucket {self.name} does not exist"
        if code in ("BlobArchived", "BlobBeingRehydrated", "InvalidObjectState"):
            return StorageError, f"{ARCHIVED} ({code})"
        if found := re.search(r"InvalidCertificate\(\s*(\w+)|CERTIFICATE_VERIFY_FAILED", str(error)):
            advice = "name its CA in SSL_CERT_FILE, or give it as `root_certificate` in `client_options`"
            return StorageError, f"the endpoint's certificate is not trusted ({found[1] or 'UnknownIssuer'}); {advice}"
        if isinstance(error, urllib3.exceptions.HTTPError):
            return NoAnswerError, f"no answer from the endpoint ({first_cause(error)!r})"
        if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
            return NotFoundError, "nothing is there"
        if not isinstance(error, exceptions.BaseError):
            return None
        if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
            is_taken = code in ("", "BlobAlreadyExists", "ConditionNotMet", "PreconditionFailed")
            return (ConflictError, "it exists") if is_taken else (StorageError, f"the store answers {code}")
        status = int(found[1]) if (found := re.search(r"status code: (\d{3})", reason)) else None
        if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
            return meaning_of(status or 403, code)
        if status is None and isinstance(error, exceptions.GenericError) and "Wanted range" not in reason:
            causes = re.findall(r'message: "(.+)"', str(error))  # in the dump that follows the first line
            return NoAnswerError, f"no answer from the endpoint ({': '.join([reason, *causes[-1:]])})"
        return meaning_of(status, code) if status else (StorageError, reason)

    def head(self, key: str) -> Info:
        found = self.request("read", key, lambda: obstore.head(self.client, key))
        return Info(False, found["size"], int(found["last_modified"].timestamp() * 1e9))

    def get(self, key: str, limit: int) -> bytes | bytearray:
        def read() -> bytes:
            reply = obstore.get(self.client, key)
            self.within_limit(key, reply.meta["size"], limit)
            return reply.bytes().to_bytes()

        return self.request("read", key, read)

    def fetch(self, key: str, buffers: Sequence[Buffer], offset: int) -> tuple[int, int]:
        def read() -> tuple[int, memoryview]:
            reply = obstore.get(self.client, key, options={"range": (offset, offset + sum(map(len, buffers)))})
            return reply.meta["size"], memoryview(reply.bytes())

        try:
            size, data = self.request("read", key, read)
        except (NotFoundError, NoAnswerError):
            raise
        except StorageError:
            if (size := self.head(key).nbytes) > offset:
                raise
            return 0, size  # a range that starts at the end is refused
        position = 0
        for buffer in buffers:
            piece = data[position : position + len(buffer)]
            memoryview(buffer)[: len(piece)], position = piece, position + len(piece)  # type: ignore[arg-type]
        return position, size

    def send(self, key: str, data: Buffer, *, only_if_absent: bool = False) -> None:
        mode: Any = "create" if only_if_absent else "overwrite"
        refusal = None
        if self._writes and not only_if_absent:
            try:
                return self._writes.put(key, data)
            except StorageError as error:
                if self._writes.has_worked or type(error) is PassingError:  # which shows that it gets through
                    raise
                refusal = error
        self.request(
            "write to", key, lambda: obstore.put(self.client, key, bytes(data), mode=mode, use_multipart=False)
        )
        if refusal:
            self._write_through_obstore(refusal)
        return None

    def send_in_order(self, key: str, pieces: Iterable[bytes | bytearray]) -> None:
        """A new try goes through `pieces` again."""
        sizes: Any = {"chunk_size": self.limits.part_bytes, "max_concurrency": self.limits.requests}
        self.request("write to", key, lambda: obstore.put(self.client, key, iter(pieces), **sizes))

    def create(self, key: str, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        return PartsUpload(self, key, body_bytes, header_bytes, self._begin_parts)

    def copy(self, key: str, target: str, nbytes: int) -> None:
        """obstore takes any HTTP 2xx for success, and Azure may give one before it has begun. So look at the target."""
        original = self.get(key, _LARGEST_COMPARED) if nbytes <= _LARGEST_COMPARED else None

        def has_arrived() -> bool:
            with suppress(NotFoundError):
                if self._writes:
                    self._writes.await_copy(target)
                is_whole = self.head(target).nbytes == (nbytes if original is None else len(original))
                return is_whole and (original is None or self.get(target, len(original)) == original)
            return False

        for _ in range(_COPY_TRIES):
            self.request("write to", target, lambda: obstore.copy(self.client, key, target))
            if has_arrived():
                return
        raise StorageError(
            f"cannot write to {self.url(target)}: the store acknowledges a copy that it does not make",
            file=self.url(target),
        )

    def abort_uploads(self, key: str) -> None:
        if self._writes:
            with suppress(DeniedError):  # a lifecycle rule then has to clear them
                self._writes.abort_uploads(key)

    def renew_keys(self) -> None:
        with self._renewal, suppress(exceptions.BaseError, ValueError):
            if (sources := self._key_sources()) != self._sources_in_use:
                self.note_secrets(_variables())
                self._clients, self._sources_in_use = {os.getpid(): self._connect()}, sources
                self.keys_version += 1

    def setting(self, *names: str) -> str | None:
        """One of obstore's options, by its own name or by those of the variables that stand in for it."""
        found = (self.client.config.get(name) if name.islower() else os.environ.get(name) for name in names)
        return next(filter(None, found), None)

    def connect_with(self, **changes: Any) -> Any:
        """Another client, with some options changed. None takes one away."""
        config = {name: value for name, value in {**self.client.config, **changes}.items() if value is not None}
        return type(self.client)(config=config)

    def names_under(self, prefix: str, most: int | None = None) -> Collection[str]:
        found = self.request("list", prefix, lambda: obstore.list_with_delimiter(self.client, prefix or None))
        return [*found["common_prefixes"], *(entry["path"] for entry in found["objects"])]

    def files(self, key: str) -> dict[str, int]:
        found = self.request("list", key, lambda: obstore.list(self.client, key or None).collect())
        return {entry["path"].removeprefix(prefix_of(key)): entry["size"] for entry in found}

    def delete_files(self, keys: Sequence[str]) -> None:
        def remove(key: str) -> None:
            with suppress(NotFoundError):
                self.request("remove", key, lambda: obstore.delete(self.client, key))

        self.each(remove, keys)

    def _key_sources(self) -> tuple[object, ...]:
        """What obstore reads keys from only once: the variables, and the files that they or the options name."""
        named = [value for name, value in (_variables() | self._options).items() if _KEY_FILE.search(name)]
        return _variables(), [Path(file).read_bytes() for file in named if os.path.isfile(file)]

    def _begin_parts(self, key: str) -> Multipart:
        try:
            return self._writes.begin(key) if self._writes else _HeldParts(self, key)
        except StorageError:
            if self._writes and self._writes.has_worked:
                raise
        return _HeldParts(self, key)

    def _write_through_obstore(self, refusal: StorageError) -> None:
        self._writes = None
        logger.warning(
            "Files for %s are held in memory until they are whole, since only obstore's own requests get through: %s",
            self.url(""),
            refusal,
        )

    def _connect(self) -> Any:
        for name, value in (_variables() | self._options).items():
            if _TOKEN.fullmatch(name) and not str(value).isprintable():  # obstore would panic, and urllib3 quote it
                raise ValueError(f"{name} has a line break or a control character in it")
        # The client's own few retries spare a large file from being sent again for the sake of one part.
        retries: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=2), "backoff": _BACKOFF}
        return from_url(self.url(""), retry_config=retries, **self._options)


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(("AZURE_", "GOOGLE_"))}


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0]


class _HeldParts:
    """obstore sends parts only in order, so it has to be given the whole file."""

    def __init__(self, bucket: ObstoreBucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self._parts: dict[int, bytes] = {}

    def send(self, part: int, data: Buffer) -> None:
        self._parts[part] = bytes(data)

    def complete(self) -> None:
        self._bucket.send_in_order(self._key, [data for _, data in sorted(self._parts.items())])

    def close(self) -> None:
        self._parts.clear()
