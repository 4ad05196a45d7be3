"""Reaching into the stages, whose hooks are all optional."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from mindformers_ckpt.layout.dtypes import Array

logger = logging.getLogger("mindformers_ckpt")

_WRAPPED = ("network", "model", "submod", "module")
_MAX_WRAPPERS = 8


def stages_of(model: Any) -> list[Any]:
    if model is None:
        return []
    return list(model) if isinstance(model, list | tuple) else [model]


def hook(stage: Any, name: str) -> Callable[..., Any] | None:
    """A method of the stage, or of the module that it wraps."""
    for _ in range(_MAX_WRAPPERS):
        if callable(method := getattr(stage, name, None)):
            return method  # type: ignore[no-any-return]
        if (stage := next((one for key in _WRAPPED if (one := getattr(stage, key, None)) is not None), None)) is None:
            break
    return None


def hooks(stages: list[Any], name: str) -> list[Callable[..., Any]]:
    return [method for stage in stages if (method := hook(stage, name))]


def numbers(value: Any) -> Array:
    """This rank's values, flat, from a tensor, a DTensor, an array, a number or a list of those."""
    if isinstance(value, list | tuple):
        return np.concatenate([np.empty(0), *map(numbers, value)])
    if hasattr(value, "to_local"):
        value = value.to_local()
    if hasattr(value, "asnumpy"):
        value = value.asnumpy()
    elif hasattr(value, "detach"):
        value = value.tolist()  # PyTorch gives NumPy nothing that is on a card, is bfloat16 or has a gradient
    return np.asarray(value).astype(np.float64).ravel()


def number(value: Any) -> float | None:
    """The mean, if there are several values, such as one loss per micro-batch."""
    if value is None or not (values := numbers(value)).size:
        return None
    return float(sum(values.tolist()) / values.size)


class MetricReader:
    """Only some ranks have a given metric, so an error over one would leave the others waiting."""

    def __init__(self) -> None:
        self._dropped: set[str] = set()

    def number(self, name: str, value: Any) -> float | None:
        try:
            return number(value)
        except (TypeError, ValueError, OverflowError):
            if name not in self._dropped:
                self._dropped.add(name)
                logger.warning("The metric %r is left out, as it is not a number: %.80r", name, value)
            return None
