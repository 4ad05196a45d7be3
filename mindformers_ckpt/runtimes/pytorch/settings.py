"""Saving the settings of a parameter group, such as its rate, and choosing between those and the job's own.

The rule is that of `engine/load/rates.py`, for every entry of the group. One that is constant is the job's to choose.
One that training has moved is state, and carries on unless the job is now configured with another value.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from mindformers_ckpt.engine.load.report import LoadReport
from mindformers_ckpt.errors import MismatchError
from mindformers_ckpt.formats.optimizer_settings import Record, Values, encode_record
from mindformers_ckpt.formats.values import holds, with_members
from mindformers_ckpt.layout.dtypes import Array
from mindformers_ckpt.runtimes.conventions import LEARNING_RATE
from mindformers_ckpt.runtimes.pytorch.wrappers import is_builtin, trainers_in

# These say which weights and which kernels, and so belong to one layout and one device.
_NOT_SETTINGS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
_SCHEDULED = ("lr", "initial_lr")
_USUAL = frozenset({*_SCHEDULED, "betas", "eps", "momentum", "weight_decay"})  # which a loop may set by hand


@dataclass
class Configuration:
    """What an optimizer's groups held before training moved anything."""

    is_builtin: bool
    is_adamw: bool
    groups: list[Values] = field(default_factory=list)
    has_scheduler: bool = False
    holds_loaded_rates: bool = False  # or has kept its own by choice, in the load that is under way

    def record(self, number: int, group: Mapping[str, Any]) -> Array:
        return encode_record(_values(group), self.groups[number], {})

    def restore(self, number: int, group: Values, records: Mapping[str, Record], report: LoadReport) -> None:
        """Take the stored values that carry on, from the records of the group's weights. Report every difference."""
        own, configured = _values(group), self.groups[number]
        chosen: dict[str, tuple[str, Any]] = {}
        distinct = {id(record): record for record in records.values()}
        choices = {
            number: [(key, value, self._carries_on(key, one, own, configured)) for key, value in one.current.items()]
            for number, one in distinct.items()
        }
        for name, record in records.items():
            for key, value, carries_on in choices[id(record)]:
                if carries_on and (first := chosen.setdefault(key, (name, value)))[1] != value:
                    raise MismatchError(
                        f"{first[0]!r} and {name!r} are in one group here, but have different {key!r} in "
                        f"{report.path}. Give them groups of their own, or pass exclude='settings_*'.",
                        tensor=name,
                    )
                if key in own and value != own[key]:
                    differences = report.learning_rates if carries_on else report.kept_learning_rates
                    differences[reported := f"{LEARNING_RATE if key == 'lr' else key}.{name}"] = own[key], value
                    if carries_on and _is_configured_otherwise(key, record, own, configured):
                        report.overridden_rates.append(reported)
        stored_keys = {key for record in distinct.values() for key in record.current}
        for key in own.keys() - configured.keys() - stored_keys if records and not self.is_builtin else ():
            if isinstance(own[key], int):  # a count that the optimizer has begun since the step was saved
                del group[key]
        for key, (_, value) in chosen.items():
            group[key] = _like(group.get(key), value)

    def _carries_on(self, key: str, record: Record, own: Values, configured: Values) -> bool:
        value = record.current[key]
        if self.is_adamw and key == "decoupled_weight_decay":
            return False  # Adam's would turn it into Adam
        if self.is_builtin and key == "step" and key not in own:
            return False  # another Adam's count, which this one keeps for each weight
        has_moved = key not in record.configured or value != record.configured[key]
        has_moved_here = key in own and own[key] != configured.get(key, own[key])  # as before a rollback
        is_as_before = key not in record.configured or record.configured[key] == configured.get(key)
        if (self.has_scheduler or "initial_lr" in own) and (key in _SCHEDULED or not isinstance(value, int)):
            return has_moved or has_moved_here or key in _SCHEDULED
        is_optimizers_own = not self.is_builtin and key not in _USUAL
        return is_as_before and (has_moved or (has_moved_here and is_optimizers_own))


def _is_configured_otherwise(key: str, record: Record, own: Values, configured: Values) -> bool:
    """Whether the script has been changed in a setting whose stored value carries on."""
    if key in (*_SCHEDULED, "betas", "momentum") and "initial_lr" in own and "initial_lr" in record.current:
        return bool(own["initial_lr"] != record.current["initial_lr"])
    return key in record.configured and record.configured[key] != configured.get(key, record.configured[key])


_configurations: "WeakKeyDictionary[Any, Configuration]" = WeakKeyDictionary()


def configuration_of(optimizer: Any, *, may_have_trained: bool) -> Configuration:
    """Remember each group when it is first seen. After training, only the optimizer's defaults tell what it was."""
    fresh = Configuration(is_builtin(optimizer), isinstance(optimizer, torch.optim.AdamW))
    configuration = _configurations.setdefault(optimizer, fresh)
    for group in optimizer.param_groups[len(configuration.groups) :]:
        values = _values(group)
        defaults, is_alone = _values(getattr(optimizer, "defaults", {})), len(optimizer.param_groups) == 1
        if may_have_trained and (_has_state(optimizer) or (is_alone and isinstance(optimizer, torch.optim.SGD))):
            values = {key: value for key, value in defaults.items() if is_alone or values.get(key) == value}
        configuration.groups.append(values | {key: defaults[key] for key in _not_arguments(optimizer, defaults)})
    return configuration


def is_bulky(key: str, value: Any) -> bool:
    """Whether an entry of a group has tensors that are more than numbers, and so is state and no setting."""
    return key != "params" and holds(value, lambda part: isinstance(part, torch.Tensor) and part.numel() != 1)


def set_rate(group: Values, key: str, rate: Any) -> None:
    group[key] = _like(group.get(key), _number(rate))


def _has_state(optimizer: Any) -> bool:
    return any(getattr(one.optimizer, "state", None) for one in trainers_in(optimizer))


def _not_arguments(optimizer: Any, defaults: Values) -> list[str]:
    """The flags and counts that the optimizer is not built with, though a call such as `train()` may set them."""
    arguments = {} if is_builtin(optimizer) else inspect.signature(type(optimizer).__init__).parameters
    if not arguments or any(one.kind is one.VAR_KEYWORD for one in arguments.values()):
        return []
    return [key for key, value in defaults.items() if key not in arguments and isinstance(value, int)]


def _values(group: Mapping[str, Any]) -> Values:
    """Objects such as a process group or a dtype are left out, since only the script can set them."""
    values = {key: _number(value) for key, value in group.items() if key not in _NOT_SETTINGS}
    return {key: value for key, value in values.items() if not holds(value, lambda _: True)}


def _number(value: Any) -> Any:
    is_number = isinstance(value, np.number) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    return value.item() if is_number else with_members(value, lambda _, member: _number(member))


def _like(own: Any, value: Any) -> Any:
    """A setting that is a tensor is changed in place, since a captured or compiled step reads that very memory."""
    if isinstance(own, tuple | list) and isinstance(value, tuple | list) and len(own) == len(value):
        return type(own)(map(_like, own, value))
    return own.fill_(value) if isinstance(own, torch.Tensor) else value
