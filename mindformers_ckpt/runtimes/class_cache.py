"""Remembering facts about classes without keeping the classes alive.

PyTorch makes a class for each parametrized Module, and that class refers to the Module, and so to its weights.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar
from weakref import ref

_T = TypeVar("_T")


def cache_by_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Like `lru_cache`, for a function of one class."""

    @lru_cache(maxsize=1024)
    def cached(reference: "ref[type]") -> _T:
        return function(reference())

    return wraps(function)(lambda kind: cached(ref(kind)))
