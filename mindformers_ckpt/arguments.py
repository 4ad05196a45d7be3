"""Checks of callers' arguments, which fail with the argument's name."""

import operator
from typing import Any

from mindformers_ckpt.errors import InvalidArgumentError

LARGEST_NUMBER = 2**63 - 1


def whole_number(name: str, value: Any, least: int = 0) -> int:
    try:
        if not isinstance(value, bool) and least <= (number := operator.index(value)) <= LARGEST_NUMBER:
            return int(number)
    except TypeError:
        pass
    raise InvalidArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}")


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
