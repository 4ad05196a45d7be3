"""What all object stores have in common: folders are only prefixes, and every request takes a round trip."""

import re
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from mindformers_ckpt.errors import CheckpointError, StorageError
from mindformers_ckpt.store import pacing
from mindformers_ckpt.store.interface import (
    Buffer,
    ConflictError,
    DeniedError,
    Info,
    IOLimits,
    NotFoundError,
    RangeReader,
    Store,
)
from mindformers_ckpt.store.waiting import retried
from mindformers_ckpt.threads import run_all, run_at_once

_T = TypeVar("_T")
_R = TypeVar("_R")

ARCHIVED = "the object is archived, and has to be restored before it can be read"
_RETRIES, _RETRY_SECONDS = 12, 60.0  # whichever is used up first
# For an endpoint that has never answered, and so is most likely mistyped, or that has just outlasted all retries.
_FEW_RETRIES = 2
_SECRET_NAME = re.compile(r"secret|token|key|password|sas|credential", re.IGNORECASE)


class PassingError(StorageError):
    """Throttling, a fault of the server, or bytes that were spoiled on their way."""


class NoAnswerError(PassingError):
    """A time-out, or a connection that failed."""


class Bucket(Store):
    """A subclass makes single requests through `request`, and says what its client's errors mean."""

    limits = IOLimits(
        part_bytes=16 << 20,
        read_bytes=16 << 20,
        requests=16,
        polls_per_second=500,  # a twentieth of the reads that OBS allows an account
        writes_per_second=3000,  # Amazon allows 3,500 for a prefix, and OBS 6,000 for an account
        files_at_once=1,
    )

    def __init__(self, scheme: str, name: str, settings: dict[str, object]) -> None:
        self.name, self._scheme = name, scheme
        self._secrets: list[object] = []
        self.note_secrets(settings)
        self._has_answered = self._is_down = False
        self.keys_version = 0  # goes up whenever `renew_keys` finds new ones
        self.endpoint = " ".join(
            str(settings[name]) for name in sorted(settings) if re.search("endpoint|account_name", name)
        )

    @abstractmethod
    def explain(self, error: Exception) -> tuple[type[StorageError], str] | None:
        """The kind and the reason of one of the client's errors, or None for any other exception."""

    @abstractmethod
    def fetch(self, key: str, buffers: Sequence[Buffer], offset: int) -> tuple[int, int]:
        """Fill the buffers, which are not all empty. Return how many bytes came, and the size of the object."""

    @abstractmethod
    def send(self, key: str, data: Buffer, *, only_if_absent: bool = False) -> None:
        """Put an object in one request. The store is free to ignore the condition."""

    @abstractmethod
    def head(self, key: str) -> Info: ...

    @abstractmethod
    def names_under(self, prefix: str, most: int | None = None) -> Collection[str]:
        """The full keys of the objects and folders directly under a prefix. With `most`, any few keys will do."""

    def renew_keys(self) -> None:
        """After a denial: take up keys that have been rotated since they were read."""
        return

    def note_secrets(self, settings: Mapping[str, object]) -> None:
        self._secrets += [value for option, value in settings.items() if _SECRET_NAME.search(option) and value]

    def request(self, verb: str, key: str, call: Callable[[], _T]) -> _T:
        """Make a request until it is answered for good, and give its error a type and a text with no secret."""
        unanswered, failures, keys_version = 0, [], self.keys_version

        def once() -> _T:
            nonlocal unanswered
            try:
                result = call()
            except Exception as error:
                if not (
                    meaning := (type(error), str(error)) if isinstance(error, StorageError) else self.explain(error)
                ):
                    raise
                kind, reason = meaning
                unanswered += kind is NoAnswerError
                self._has_answered |= kind is not NoAnswerError
                self._is_down &= issubclass(kind, PassingError)
            else:
                self._has_answered, self._is_down = True, False
                return result
            # Raised out here, so that no traceback shows the client's own words.
            raise kind(f"cannot {verb} {self.url(key)}: {self.without_secrets(reason)}", file=self.url(key))

        def passes(error: Exception) -> bool:
            nonlocal keys_version
            if isinstance(error, DeniedError):
                self.renew_keys()
                tried, keys_version = keys_version, self.keys_version
                return tried != keys_version
            failures.append(time.monotonic())
            is_unheard = not self._has_answered and unanswered > _FEW_RETRIES
            is_hopeless = is_unheard or (self._is_down and len(failures) > _FEW_RETRIES)
            return isinstance(error, PassingError) and not is_hopeless and failures[-1] - failures[0] < _RETRY_SECONDS

        if verb == "write to":
            pacing.wait_for_turn()
        try:
            return retried(once, passes, _RETRIES)
        except PassingError:
            self._is_down = self._has_answered  # so that the clearing up does not take a minute for each request
            raise

    def without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(str(secret), "***")
        return re.sub(r"(\w+://)?\S*@|\?\w+=[^\s\"')]*", r"\1", text)  # a URL's user, and its signed query

    def url(self, key: str) -> str:
        return f"{self._scheme}://{self.name}/{key}".removesuffix("/")

    def open(self, key: str) -> RangeReader:
        return _ObjectReader(self, key)

    def put(self, key: str, data: bytes, *, only_if_absent: bool = False, durable: bool = True) -> None:
        if only_if_absent and self._is_object(key):  # which is all the guard that some stores offer
            raise ConflictError(f"{self.url(key)} exists", file=self.url(key))
        try:
            self.send(key, data, only_if_absent=only_if_absent)
        except ConflictError:
            # If a reply was lost, the second try has met our own write.
            if self.open(key).read(0, len(data) + 1) != data:
                raise

    def write_whole(self, key: str, data: bytes | bytearray) -> None:
        if len(data) > self.limits.part_bytes:
            super().write_whole(key, data)
        else:
            self.send(key, data)  # with no copy

    def list(self, key: str) -> Sequence[str]:
        found = self.names_under(prefix := prefix_of(key))
        if key and not found:
            raise NotFoundError(f"cannot read {self.url(key)}: nothing is there", file=self.url(key))
        # A console makes a folder as an empty object whose key ends in a slash.
        return sorted({name.removeprefix(prefix).rstrip("/") for name in found} - {""})

    def stat(self, key: str) -> Info | None:
        if key:
            try:
                return self.head(key)
            except NotFoundError:
                pass
            except DeniedError:
                # A policy on `run/*` does not cover the key `run`.
                if self.names_under(prefix_of(key), most=1):
                    return Info(is_folder=True)
                if self._is_listed(key):
                    raise
                return None
        return Info(is_folder=True) if self.names_under(prefix_of(key), most=1) or not key else None

    def is_vacant(self, key: str) -> bool:
        return not self.names_under(prefix_of(key), most=1)  # an object may have the name of a folder

    def present(self, key: str, names: Collection[str]) -> set[str]:
        """A listing counts against a far lower limit than a look at one key."""
        found = self.each(lambda name: self._is_object(prefix_of(key) + name), names)
        return {name for name, is_there in zip(names, found, strict=True) if is_there}

    def delete(self, key: str) -> None:
        self.delete_files([prefix_of(key) + name for name in self.files(key)] or [key])

    def each(self, request: Callable[[_T], _R], items: Iterable[_T]) -> Sequence[_R]:
        return run_all((partial(request, item) for item in items), lambda: self.limits.requests)

    def at_once(self, *requests: Callable[[], Any]) -> Sequence[Any]:
        return run_at_once(requests, self.limits.requests)

    def _is_listed(self, key: str) -> bool:
        """Ask this only if the keys may list the folder `key`. If they may not list its parent, it is their top."""
        with suppress(DeniedError):
            return key in self.names_under(prefix_of(key.rpartition("/")[0]))
        return False

    def _is_object(self, key: str) -> bool:
        with suppress(NotFoundError):
            return self.head(key) is not None
        return False


def first_cause(error: BaseException) -> BaseException:
    """The error at the bottom of a client's wrappers, such as a refused connection or an unknown host."""
    while not getattr(error, "errno", None) and (cause := error.__cause__ or error.__context__):
        if isinstance(cause, CheckpointError):
            break  # the request was made while that one was being handled
        error = cause
    return error


def prefix_of(key: str) -> str:
    return f"{key}/" if key else ""


class _ObjectReader(RangeReader):
    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self._size: int | None = None

    def size(self) -> int:
        if self._size is None:
            self._size = self._bucket.head(self._key).nbytes
        return self._size

    def read_into(self, buffers: Sequence[Buffer], offset: int, *, is_private: bool = False) -> int:
        if not any(map(len, buffers)):
            return 0
        count, self._size = self._bucket.fetch(self._key, buffers, offset)
        return count
