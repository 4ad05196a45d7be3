"""Telling the arguments that a caller gave from those left at their defaults."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Init = TypeVar("_Init", bound=Callable[..., None])


def remembers_arguments(init: _Init) -> _Init:
    """Decorate a constructor, so that it keeps them by name in `arguments`."""

    @wraps(init)
    def remembering(self: Any, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self.arguments = dict(zip(list(inspect.signature(init).parameters)[1:], args, strict=False)) | kwargs

    return cast(_Init, remembering)


def takes_arguments_of(model: Callable[_P, object]) -> Callable[[Callable[..., _T]], Callable[_P, _T]]:
    """Decorate a function of `**options`, so that editors and `help` show them as the keywords of `model`."""

    def decorate(call: Callable[..., _T]) -> Callable[_P, _T]:
        keywords = [one.replace(kind=one.KEYWORD_ONLY) for one in inspect.signature(model).parameters.values()]
        vars(call)["__signature__"] = inspect.signature(call).replace(parameters=keywords)
        return call

    return decorate
