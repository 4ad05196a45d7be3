"""The state that is not tensors: the user's `extra`, and the random generators."""

import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from mindformers_ckpt.convert.naming.record import RECORD_KEY
from mindformers_ckpt.engine.state import LocalState, Transfer
from mindformers_ckpt.errors import InvalidArgumentError
from mindformers_ckpt.formats.extra_tensors import MODULE_STATE, OPTIMIZER_STATE, StoredTensors
from mindformers_ckpt.formats.values import ObjectState, Path, TensorName, decode_value, encode_value

LIBRARY_KEYS = (RECORD_KEY, MODULE_STATE, OPTIMIZER_STATE)  # stored in `extra`, but not the user's
Naming = Callable[[str, Path, Any], str | None]  # gets a key of `extra`, a path within it, and what stands there


def encode_extra(extra: Mapping[str, Any], transfer: Transfer, naming: Naming | None = None) -> dict[str, bytes]:
    """Turn each value into a tree of small values, in which objects have given way to their states.

    A tensor for which `naming` gives a name is stored apart, and the tree holds only that name.
    """
    if unusable := [key for key in extra if not key.isprintable()]:
        raise InvalidArgumentError(f"the key {unusable[0]!r} of extra is not printable text")
    return {
        key: encode_part(value, place_of(key), transfer, naming and partial(naming, key))
        for key, value in extra.items()
    }


def encode_part(
    value: Any, where: str, transfer: Transfer, name_of: Callable[[Path, Any], str | None] | None = None
) -> bytes:
    def stand_in(item: Any, path: Path) -> Any:
        if isinstance(item, StoredTensors):
            return item.in_memory
        if (holder := transfer.stateful(item)) is not None:
            return ObjectState(holder.state_dict())
        if name_of and (name := name_of(path, item)):
            return TensorName(name)
        return item

    return encode_value(value, where, lambda item: transfer.to_array(local_part(item)), stand_in)


def place_of(key: str) -> str:
    """What messages call a key of `extra`."""
    own = {MODULE_STATE: "the modules' state", OPTIMIZER_STATE: "the optimizers' state"}
    return own.get(key, f"extra[{key!r}]")


def local_part(value: Any) -> Any:
    """A distributed tensor stands for this rank's shard."""
    return value.to_local() if hasattr(value, "to_local") else value


def encode_random_state(transfer: Transfer) -> bytes:
    return encode_value((*_host_generators(), transfer.random_state()), "the random state")


def restore_random_state(blob: bytes, state: LocalState, saved_by: str) -> bool:
    """Return whether every generator was restored. Another runtime's state means nothing to this one's."""
    python_state, numpy_state, framework_state = decode_value(blob, "the random state")
    _set_host_generators(python_state, numpy_state)
    is_set = saved_by == state.runtime and state.transfer.set_random_state(framework_state)
    return is_set and not state.has_hidden_generators


def encode_host_generators() -> bytes:
    """Those of Python and NumPy alone."""
    return encode_value(_host_generators(), "the random state")


def restore_host_generators(blob: bytes) -> None:
    _set_host_generators(*decode_value(blob, "the random state"))


def _host_generators() -> tuple[Any, Any]:
    version, words, gaussian = random.getstate()
    return (version, np.array(words, np.uint32), gaussian), np.random.get_state(legacy=False)


def _set_host_generators(python_state: Any, numpy_state: Any) -> None:
    version, words, gaussian = python_state
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(numpy_state)
