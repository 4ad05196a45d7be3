"""Keeping a weight's marks with its Module too, since `fully_shard` and `to_empty` replace the weight's object."""

import gc
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from mindformers_ckpt.errors import LayoutError
from mindformers_ckpt.runtimes.marks import ATTRIBUTE, NO_MARKS, Marks
from mindformers_ckpt.runtimes.masters import live_objects

KEPT = "_mindformers_ckpt_kept_marks"  # in a Module: by key, the marks and the shape of the weight that had them

_owners: "WeakValueDictionary[int, Any]" = WeakValueDictionary()  # by a weight's id; an entry may be stale


def keep_marks(weight: torch.Tensor) -> None:
    """A weight has no link to its Module, so that is looked up among the process's objects."""
    _watch_registrations()
    if not _places(weight) and any(type(holder) is dict for holder in gc.get_referrers(weight)):
        for module in live_objects(lambda kind: issubclass(kind, nn.Module)):
            _owners.update(dict.fromkeys(map(id, vars(module).get("_parameters", {}).values()), module))
    for module, key in _places(weight):
        _keep(module, key, weight)


def kept_marks(module: torch.nn.Module, key: str, name: str, shape: tuple[int, ...]) -> Marks:
    """The marks that the weight in this place has had."""
    marks, marked_shape = vars(module).get(KEPT, {}).get(key, (NO_MARKS, shape))
    if marked_shape != shape:
        raise LayoutError(
            f"{name!r} had the shape {marked_shape} when it was marked, and has {shape} now; mark it again", tensor=name
        )
    found: Marks = marks
    return found


def restore_marks(module: torch.nn.Module, prefix: str) -> None:
    """Give the marks back to those of a Module's weights that have been replaced."""
    for key in vars(module)[KEPT]:
        weight = module._parameters.get(key)
        if weight is not None and vars(weight).keys().isdisjoint((ATTRIBUTE, "_fsdp_flattened", "ds_id")):
            vars(weight)[ATTRIBUTE] = kept_marks(module, key, prefix + key, tuple(weight.shape))


def _places(weight: torch.Tensor) -> list[tuple[Any, str]]:
    module = _owners.get(id(weight))
    return [] if module is None else [(module, key) for key, own in module._parameters.items() if own is weight]


def _keep(module: torch.nn.Module, key: str, weight: torch.Tensor) -> None:
    kept = vars(weight)[ATTRIBUTE], tuple(weight.shape)
    vars(module)[KEPT] = vars(module).get(KEPT, {}) | {key: kept}  # a shallow copy of the Module shares the old table


@cache
def _watch_registrations() -> None:
    """From the first mark on, learn of weights as they get a Module. Some are marked before that."""

    def note(module: torch.nn.Module, key: str, weight: torch.Tensor) -> None:
        if isinstance(weight, nn.Parameter):
            _owners[id(weight)] = module
            if ATTRIBUTE in vars(weight):
                _keep(module, key, weight)

    nn.modules.module.register_module_parameter_registration_hook(note)
