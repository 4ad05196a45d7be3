"""Tensors that a failed or interrupted load has left undefined. A save on the way out must not commit them."""

import weakref
from collections.abc import Container
from typing import Any

from mindformers_ckpt.engine.state import LocalState
from mindformers_ckpt.errors import InvalidArgumentError, some_of

_undefined: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def note_half_loaded(state: LocalState, names: Container[str]) -> None:
    _undefined.update({id(t): t for shard, t in zip(state.shards, state.tensors, strict=True) if shard.name in names})


def note_loaded(state: LocalState, names: Container[str]) -> None:
    for shard, tensor in zip(state.shards, state.tensors, strict=True) if _undefined else ():
        if shard.name in names:
            _undefined.pop(id(tensor), None)


def refuse_half_loaded(state: LocalState) -> None:
    pairs = zip(state.shards, state.tensors, strict=True) if _undefined else ()
    if names := [shard.name for shard, tensor in pairs if id(tensor) in _undefined]:
        raise InvalidArgumentError(
            f"a load that did not finish has left {some_of(names, 3)} undefined, so nothing was saved. Load them "
            "again, or build the model and its optimizer anew.",
            tensor=names[0],
        )
