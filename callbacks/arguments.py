"""Telling the arguments that a caller gave from those left at their defaults."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec

_P = ParamSpec("_P")


def remembers_arguments(init: Callable[Concatenate[Any, _P], None]) -> Callable[Concatenate[Any, _P], None]:
    """Keeps them by name in `arguments`, for a constructor that ends in `**options`."""

    @wraps(init)
    def remembering(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        init(self, *args, **kwargs)
        self.arguments = dict(zip(list(inspect.signature(init).parameters)[1:], args, strict=False)) | kwargs

    return remembering
