"""Finding out what a MindSpore optimizer's learning rates were configured as, and whether they have moved since.

`engine/load/rates.py` explains how a load uses this.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.experimental import optim

from mindformers_ckpt.engine.state import RateOrigin
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.conventions import CONVENTIONS, LEARNING_RATE
from mindformers_ckpt.runtimes.mindspore.optimizers import unwrapped
from mindformers_ckpt.runtimes.mindspore.transfer import MindSporeTransfer

_ORIGIN = "_mindformers_ckpt_rate_origin"


def note_origins(optimizer: Any, *, may_have_trained: bool, has_scheduler: bool = False) -> None:
    """Remember each rate's value when it is first seen. After training, that may not be the configured one.

    Not every scheduler leaves a sign in the optimizer whose rates it moves, so the caller may know better.
    """
    for rate, built_with, is_scheduled in _rates(optimizer):
        if origin_of(rate) is None:
            configured = [_value(rate).copy()]
            if may_have_trained and isinstance(built_with, int | float) and not rate.shape:
                configured.append(np.asarray(built_with, configured[0].dtype))
            vars(rate)[_ORIGIN] = RateOrigin(configured, is_known=not may_have_trained or len(configured) > 1)
        vars(rate)[_ORIGIN].is_scheduled |= is_scheduled or has_scheduler


def origin_of(tensor: Any) -> RateOrigin | None:
    return getattr(tensor, _ORIGIN, None)


def records_of_moved_rates(names: Sequence[str], tensors: Sequence[Any]) -> dict[str, Array]:
    """The tensors that a save adds: the configured values of each rate that no longer has them."""
    records: dict[str, Array] = {}
    moved: dict[int, bool] = {}  # a group's rate is listed once for each of its weights
    for name, rate in zip(names, tensors, strict=True):
        if name.startswith(LEARNING_RATE) and CONVENTIONS.is_learning_rate(name) and (origin := origin_of(rate)):
            if id(rate) not in moved:
                value = _value(rate)
                moved[id(rate)] = any(not np.array_equal(value, earlier) for earlier in origin.configured)
            if moved[id(rate)]:
                # Always two rows, so that the ranks which share a rate agree on the record's shape.
                record = np.stack([origin.configured[0], origin.configured[-1]])
                records[CONVENTIONS.rate_record(name)] = record if origin.is_known else np.full_like(record, np.nan)
    return records


def _rates(optimizer: Any) -> Iterator[tuple[Any, Any, bool]]:
    """Each rate's Parameter, the number that the optimizer recalls for it, and whether it has a scheduler."""
    found: list[tuple[Any, Any, bool]] = []
    optimizer = unwrapped(optimizer)
    if isinstance(optimizer, optim.Optimizer):
        groups = optimizer.param_groups
        # A group's own number is overwritten by its Parameter. That leaves the default, which groups that differ lack.
        unseen = [rate for group in groups if isinstance(rate := group["lr"], ms.Parameter) and not origin_of(rate)]
        are_alike = len({_value(rate).item() for rate in unseen}) == 1
        default = optimizer.defaults.get("lr") if are_alike else None
        found = [(group["lr"], default, "initial_lr" in group) for group in groups]
    elif getattr(optimizer, "is_group_lr", False):
        default = getattr(optimizer, "init_learning_rate", None)
        groups = getattr(optimizer, "init_params", {}).get("params", ())
        given = {id(weight): group.get("lr", default) for group in groups for weight in group.get("params", ())}
        pairs = zip(optimizer.parameters, optimizer.group_lr, strict=True)
        found = [(rate, given.get(id(weight)), False) for weight, rate in pairs]
    elif hasattr(optimizer, LEARNING_RATE):
        found = [(optimizer.learning_rate, getattr(optimizer, "init_learning_rate", None), False)]
    for rate, built_with, is_scheduled in found:
        rate = getattr(rate, LEARNING_RATE, rate)  # a cell may wrap a constant or a table
        if isinstance(rate, ms.Parameter):
            yield rate, built_with, is_scheduled


def _value(rate: Any) -> Array:
    value = MindSporeTransfer().to_array(rate)
    assert value is not None
    return value
