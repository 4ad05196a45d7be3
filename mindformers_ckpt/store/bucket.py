"""What all object stores have in common: folders are only prefixes, and every request takes a round trip."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from mindformers_ckpt.errors import StorageError
from mindformers_ckpt.store.interface import Buffer, ConflictError, Info, IOLimits, NotFoundError, RangeReader, Store
from mindformers_ckpt.store.waiting import retried
from mindformers_ckpt.threads import run_all

_T = TypeVar("_T")
_R = TypeVar("_R")

_RETRIES = 12  # about a minute
_RETRIES_UNHEARD = 2  # an endpoint that has never answered is most likely mistyped
_SECRET_NAME = re.compile(r"secret|token|key|password|sas|credential", re.IGNORECASE)


class PassingError(StorageError):
    """Throttling, a fault of the server, or bytes that were spoiled on their way."""


class NoAnswerError(PassingError):
    """A time-out, or a connection that failed."""


class Bucket(Store):
    """A subclass makes single requests through `request`, and says what its client's errors mean."""

    # Polls stay at a twentieth of the 10,000 reads a second that OBS allows an account.
    limits = IOLimits(part_bytes=16 << 20, read_bytes=16 << 20, requests=16, polls_per_second=500)

    def __init__(self, scheme: str, name: str, settings: dict[str, object]) -> None:
        self.name, self._scheme = name, scheme
        self._secrets = [value for option, value in settings.items() if _SECRET_NAME.search(option) and value]
        self._has_answered = False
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
        """The full keys of the objects and folders directly under a prefix. With `most`, a few may be enough."""

    def request(self, verb: str, key: str, call: Callable[[], _T]) -> _T:
        """Make a request until it is answered for good, and give its error a type and a text with no secret."""
        unanswered = 0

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
            else:
                self._has_answered = True
                return result
            # Raised out here, so that no traceback shows the client's own words.
            raise kind(f"cannot {verb} {self.url(key)}: {self.without_secrets(reason)}", file=self.url(key))

        def passes(error: Exception) -> bool:
            return isinstance(error, PassingError) and (self._has_answered or unanswered <= _RETRIES_UNHEARD)

        return retried(once, passes, _RETRIES)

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

    def list(self, key: str) -> Sequence[str]:
        found = self.names_under(prefix := prefix_of(key))
        if key and not found:
            raise NotFoundError(f"cannot read {self.url(key)}: nothing is there", file=self.url(key))
        # A console makes a folder as an empty object whose key ends in a slash.
        return sorted({name.removeprefix(prefix).rstrip("/") for name in found} - {""})

    def stat(self, key: str) -> Info | None:
        if key:
            with suppress(NotFoundError):
                return self.head(key)
        return Info(is_folder=True) if self.names_under(prefix_of(key), most=1) or not key else None

    def present(self, key: str, names: Collection[str]) -> set[str]:
        """A listing counts against a far lower limit than a look at one key."""
        found = self.each(lambda name: self._is_object(prefix_of(key) + name), names)
        return {name for name, is_there in zip(names, found, strict=True) if is_there}

    def delete(self, key: str) -> None:
        self.delete_files([prefix_of(key) + name for name in self.files(key)] or [key])

    def each(self, request: Callable[[_T], _R], items: Iterable[_T]) -> Sequence[_R]:
        return run_all((partial(request, item) for item in items), lambda: self.limits.requests)

    def _is_object(self, key: str) -> bool:
        with suppress(NotFoundError):
            return self.head(key) is not None
        return False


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
