"""Checks of callers' arguments, which fail with the argument's name."""

import inspect
import numbers
import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from mindformers_ckpt.errors import InvalidArgumentError, unknown_name

_P = ParamSpec("_P")
_T = TypeVar("_T")
LARGEST_NUMBER = 2**63 - 1


def whole_number(name: str, value: Any, least: int = 0) -> int:
    try:
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= LARGEST_NUMBER:
            return int(number)
    except TypeError:
        pass
    raise InvalidArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}")


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InvalidArgumentError(f"{name} must be a number of seconds, not {value!r}")
    return float(value)


def as_list(name: str, given: Any, kind: Any) -> list[Any]:
    """For options that take one value or several."""
    values = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if not all(isinstance(value, kind) for value in values):
        raise InvalidArgumentError(f"{name} takes a {kind.__name__} or a list of them, not {given!r}")
    return values


def check_flags(**flags: object) -> None:
    """The text "false" is true, so nothing but a bool is accepted."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise InvalidArgumentError(f"{name} must be True or False, not {value!r}")


def checks_keywords(call: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate a public call, so that a mistyped keyword is answered with the nearest valid one."""
    known = frozenset(inspect.signature(call).parameters) - {"self"}
    owner = call.__qualname__.removesuffix(".__init__")

    @wraps(call)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        for name in sorted(kwargs.keys() - known):
            if name == "extra":
                raise InvalidArgumentError(f"{owner} takes no `extra`; Checkpointer.resume restores it")
            raise InvalidArgumentError(f"{owner}: {unknown_name('option', name, known)}")
        return call(*args, **kwargs)

    return checked
