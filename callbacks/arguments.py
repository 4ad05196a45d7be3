"""Telling the arguments that a caller gave from those left at their defaults."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Init = TypeVar("_Init", bound=Callable[..., None])


def remembers_arguments(init: _Init) -> _Init:
    """Keeps them by name in `arguments`, for a constructor that ends in `**options`."""

    @wraps(init)
    def remembering(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self.arguments = dict(zip(list(inspect.signature(init).parameters)[1:], args, strict=False)) | kwargs

    return cast(_Init, remembering)
