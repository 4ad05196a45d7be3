"""Carries one rank's arguments, or their error, from a public call to the ranks' next collective."""

from types import TracebackType
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Deferred(Generic[_T]):
    """A value that is built in a `with` block, or the error that the block has raised.

    A rank that raised by itself would leave the others waiting. So the error is kept until `get` raises it within a
    collective, which passes it on to every rank.
    """

    def __init__(self) -> None:
        self._values: list[_T] = []
        self._errors: list[BaseException] = []

    def __enter__(self) -> "Deferred[_T]":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is not None:
            self._errors.append(error)
        return True

    def set(self, value: _T) -> None:
        self._values[:] = [value]

    def get(self) -> _T:
        if self._errors:
            raise self._errors.pop()
        return self._values[0]

    def clear(self) -> None:
        """Free the value, which holds a few objects for each tensor."""
        self._values.clear()
