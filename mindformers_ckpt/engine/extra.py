"""The state that is not tensors: the user's `extra`, and the random generators."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from mindformers_ckpt.engine.state import Transfer
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError
from mindformers_ckpt.storage.values import decode_value, encode_value


def stateful_objects(extra: Mapping[str, Any], transfer: Transfer) -> dict[str, Any]:
    return {key: holder for key, value in extra.items() if (holder := transfer.stateful(value)) is not None}


def encode_extra(extra: Mapping[str, Any], transfer: Transfer) -> dict[str, bytes]:
    if unusable := [key for key in extra if not key.isprintable()]:
        raise InvalidArgumentError(f"the key {unusable[0]!r} of extra is not printable text")
    states = {key: holder.state_dict() for key, holder in stateful_objects(extra, transfer).items()}
    return {
        key: encode_value(value, f"extra[{key!r}]", transfer.to_array) for key, value in {**extra, **states}.items()
    }


def restore_objects(given: Mapping[str, Any], stored: Mapping[str, Any], transfer: Transfer) -> dict[str, Any]:
    """Load the given objects. Returns the stored values, with those objects in place of their states."""
    holders = {key: holder for key, holder in stateful_objects(given, transfer).items() if key in stored}
    for key, holder in holders.items():
        try:
            holder.load_state_dict(stored[key])
        except Exception as error:
            raise MismatchError(f"extra[{key!r}] refused its stored state: {error!r}") from error
    return {**given, **stored, **{key: given[key] for key in holders}}


def encode_random_state(transfer: Transfer) -> bytes:
    version, words, gaussian = random.getstate()
    state = (version, np.array(words, np.uint32), gaussian), np.random.get_state(legacy=False), transfer.random_state()
    return encode_value(state, "the random state")


def restore_random_state(blob: bytes, transfer: Transfer) -> None:
    (version, words, gaussian), numpy_state, framework_state = decode_value(blob, "the random state")
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(numpy_state)
    transfer.set_random_state(framework_state)
