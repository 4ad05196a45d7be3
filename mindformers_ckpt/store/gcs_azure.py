"""Google Cloud Storage and Azure Blob Storage, through obstore."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import obstore
from obstore import exceptions
from obstore.store import from_url

from mindformers_ckpt.errors import InvalidArgumentError, StorageError
from mindformers_ckpt.store.bucket import Bucket, NoAnswerError, PassingError, prefix_of
from mindformers_ckpt.store.interface import Buffer, ConflictError, DeniedError, Info, NotFoundError, Upload

_LARGEST_COPY = 1 << 20  # Azure may acknowledge a larger copy before it is done


class ObstoreBucket(Bucket):
    """The options are obstore's own for the cloud, with `client_options` among them."""

    def __init__(self, scheme: str, name: str, options: Mapping[str, Any]) -> None:
        variables = {name: value for name, value in os.environ.items() if name.startswith(("AZURE_", "GOOGLE_"))}
        super().__init__(scheme, name, {**variables, **options})
        self._options = dict(options)
        try:
            self._clients = {os.getpid(): self._connect()}
        except (exceptions.BaseError, ValueError, TypeError) as error:
            raise InvalidArgumentError(f"cannot use {self.url('')}: {self.without_secrets(_reason(error))}") from None

    @property
    def client(self) -> Any:
        """A forked child must not share its parent's connections."""
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = self._connect()
        return self._clients[os.getpid()]

    def explain(self, error: Exception) -> tuple[type[StorageError], str] | None:
        reason = _reason(error)
        if re.search("NoSuchBucket|ContainerNotFound", str(error)):
            return StorageError, f"the bucket {self.name} does not exist"
        if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
            return NotFoundError, "nothing is there"
        if not isinstance(error, exceptions.BaseError):
            return None
        if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
            return ConflictError, "it exists"
        status = int(found[1]) if (found := re.search(r"status code: (\d{3})", reason)) else None
        if status in (401, 403) or isinstance(
            error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
        ):
            return DeniedError, "access is denied; check the keys and the bucket's policy"
        if status is None and isinstance(error, exceptions.GenericError):
            return NoAnswerError, f"no answer from the endpoint ({reason})"
        return PassingError if status and (status in (408, 429) or 500 <= status != 501) else StorageError, reason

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
        self.request(
            "write to", key, lambda: obstore.put(self.client, key, bytes(data), mode=mode, use_multipart=False)
        )

    def send_in_order(self, key: str, pieces: Iterable[bytes | bytearray]) -> None:
        """A new try goes through `pieces` again."""
        sizes: Any = {"chunk_size": self.limits.part_bytes, "max_concurrency": self.limits.requests}
        self.request("write to", key, lambda: obstore.put(self.client, key, iter(pieces), **sizes))

    def create(self, key: str, body_bytes: int | None = None, header_bytes: int = 0) -> Upload:
        return _HeldUpload(self, key)

    def copy(self, key: str, target: str, nbytes: int) -> None:
        def stream() -> None:
            file, step = self.open(key), self.limits.part_bytes
            writer = obstore.open_writer(self.client, target, buffer_size=step, max_concurrency=2)
            for offset in range(0, nbytes, step):
                writer.write(file.read(offset, step))
            writer.close()

        is_small = nbytes <= _LARGEST_COPY
        self.request("write to", target, (lambda: obstore.copy(self.client, key, target)) if is_small else stream)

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

    def _connect(self) -> Any:
        # The client's own few retries spare a large file from being sent again for the sake of one part.
        retries: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=2)}
        return from_url(self.url(""), retry_config=retries, **self._options)


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0]


class _HeldUpload(Upload):
    """obstore sends parts only in order, so the file is held in memory until its header is known."""

    def __init__(self, bucket: ObstoreBucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self._pieces: dict[int, bytes] = {}

    def write(self, data: Buffer, offset: int) -> None:
        if len(data):
            self._pieces[offset] = bytes(memoryview(data))  # type: ignore[arg-type]

    def finish(self, header: Buffer = b"") -> None:
        pieces = [bytes(memoryview(header)), *(piece for _, piece in sorted(self._pieces.items()))]  # type: ignore[arg-type]
        if sum(map(len, pieces)) <= self._bucket.limits.part_bytes:
            self._bucket.send(self._key, b"".join(pieces))
        else:
            self._bucket.send_in_order(self._key, pieces)

    def close(self) -> None:
        self._pieces.clear()
