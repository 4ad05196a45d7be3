"""Telling which of an optimizer's state has not changed on this rank since it was loaded.

A load gives a weight's state to all of its replicas. But some optimizers, such as Muon under HSDP, update each weight
on one replica only. The others' state is then stale, and a save takes the owner's.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from mindformers_ckpt.runtimes.pytorch.tensors import local_of

_loaded: "WeakKeyDictionary[Any, dict[int, Any]]" = WeakKeyDictionary()  # by the parameters' ids


def note_loaded(optimizer: Any, parameters: Iterable[torch.Tensor]) -> None:
    _loaded[optimizer] = {id(one): _versions(optimizer.state[one]) for one in parameters if one in optimizer.state}


def unchanged_since_load(optimizer: Any) -> set[int]:
    """The ids of such parameters."""
    if not (versions := _loaded.get(optimizer)):
        return set()
    states = ((id(parameter), state) for parameter, state in optimizer.state.items() if id(parameter) in versions)
    _loaded[optimizer] = {key: versions[key] for key, state in states if _versions(state) == versions[key]}
    return set(_loaded[optimizer])


def _versions(state: dict[Any, Any]) -> list[Any]:
    """PyTorch counts the changes that are made to a tensor in place."""
    return [
        (id(value), value._version, local_of(value)._version) if isinstance(value, torch.Tensor) else repr(value)
        for value in state.values()
    ]
