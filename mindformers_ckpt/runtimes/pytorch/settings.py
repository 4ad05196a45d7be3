"""Saving the settings of a parameter group, such as its rate, and choosing between those and the job's own.

The rule is that of `engine/load/rates.py`, for every entry of the group. One that is constant is the job's to choose.
One that training has moved is state, and carries on unless the job is now configured with another value.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError
from mindformers_ckpt.formats.optimizer_settings import Record, Values, encode_record
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.conventions import LEARNING_RATE

# These say which weights and which kernels, and so belong to one layout and one device.
_NOT_SETTINGS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
_SCHEDULED = ("lr", "initial_lr")


@dataclass
class Configuration:
    """What an optimizer's groups held before training moved anything."""

    groups: list[Values] = field(default_factory=list)
    has_scheduler: bool = False

    def record(self, number: int, group: Mapping[str, Any], numbers: Values) -> Array:
        return encode_record(_values(group), self.groups[number], numbers)

    def restore(self, number: int, group: Values, records: Mapping[str, Record], report: LoadReport) -> None:
        """Take the stored values that carry on, from the records of the group's weights. Report every difference."""
        own, is_scheduled = _values(group), self.has_scheduler or "initial_lr" in group
        chosen: dict[str, tuple[str, Any]] = {}
        for name, record in records.items():
            for key, value in record.current.items():
                has_moved = key not in record.configured or value != record.configured[key]
                is_as_before = key not in record.configured or record.configured[key] == self.groups[number].get(key)
                has_moved_here = key in own and own[key] != self.groups[number].get(key, own[key])  # a rollback
                is_state = has_moved or has_moved_here or key in _SCHEDULED
                carries_on = is_state if is_scheduled else has_moved and is_as_before
                if carries_on and (first := chosen.setdefault(key, (name, value)))[1] != value:
                    raise MismatchError(
                        f"{first[0]!r} and {name!r} are in one group here, but have different {key!r} in "
                        f"{report.path}. Give them groups of their own, or pass exclude='settings_*'.",
                        tensor=name,
                    )
                if key in own and value != own[key]:
                    differences = report.learning_rates if carries_on else report.kept_learning_rates
                    differences[f"{LEARNING_RATE if key == 'lr' else key}.{name}"] = own[key], value
        for key, (_, value) in chosen.items():
            group[key] = _like(group.get(key), value)


_configurations: "WeakKeyDictionary[Any, Configuration]" = WeakKeyDictionary()


def configuration_of(optimizer: Any, *, may_have_trained: bool) -> Configuration:
    """Remember each group when it is first seen. After training, only the optimizer's defaults tell what it was."""
    configuration = _configurations.setdefault(optimizer, Configuration())
    for group in optimizer.param_groups[len(configuration.groups) :]:
        values = _values(group)
        defaults, is_alone = _values(optimizer.defaults), len(optimizer.param_groups) == 1
        if may_have_trained and (optimizer.state or (is_alone and isinstance(optimizer, torch.optim.SGD))):  # stateless
            values = {key: value for key, value in defaults.items() if is_alone or values.get(key) == value}
        configuration.groups.append(values)
    return configuration


def is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number)


def _values(group: Mapping[str, Any]) -> Values:
    """Objects such as a process group or a dtype are left out, since only the script can set them."""
    values = {key: _number(key, value) for key, value in group.items() if key not in _NOT_SETTINGS}
    return {key: value for key, value in values.items() if is_plain(value)}


def _number(key: str, value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_number(key, member) for member in value)
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        raise InvalidArgumentError(f"the optimizer's group has the tensor {key!r}, which is not one number", tensor=key)
    return value.item() if isinstance(value, torch.Tensor | np.number) else value


def _like(own: Any, value: Any) -> Any:
    """A setting that is a tensor is changed in place, since a captured or compiled step reads that very memory."""
    if isinstance(own, tuple | list) and isinstance(value, tuple | list) and len(own) == len(value):
        return type(own)(map(_like, own, value))
    return own.fill_(value) if isinstance(own, torch.Tensor) else value
