"""Nested builtins and arrays as bytes, with their types kept and without pickle.

None, bools, floats, text, bytes and 64-bit integers are MessagePack's own. Anything else is a list
that opens with a tag.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from mindformers_ckpt.errors import DamagedCheckpointError, InvalidArgumentError
from mindformers_ckpt.layout.dtypes import DTYPES, Array

MAX_DEPTH = 64
MAX_VALUE_BYTES = 1 << 30

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_PLAIN = (type(None), bool, float, str, bytes)


def encode_value(value: Any, name: str, to_array: Callable[[Any], Array | None] = lambda _: None) -> bytes:
    """`to_array` reads the framework's tensors, and returns None for other objects."""

    def tagged(item: Any, where: str, depth: int) -> Any:
        if type(item) in _PLAIN or (type(item) is int and -(2**63) <= item < 2**64):
            return item
        if depth == MAX_DEPTH:
            raise InvalidArgumentError(f"{name} is nested more than {MAX_DEPTH} deep, or contains itself")
        if type(item) is int:
            return ["int", hex(item)]
        if type(item) is complex:
            return ["complex", item.real, item.imag]
        if type(item) is bytearray:
            return ["bytearray", item]
        if isinstance(item, dict):
            pairs = item.items()
            return ["dict", *([tagged(k, where, depth + 1), tagged(v, f"{where}[{k!r}]", depth + 1)] for k, v in pairs)]
        for tag, kind in _CONTAINERS.items():
            if isinstance(item, kind):
                members = [tagged(member, f"{where}[...]", depth + 1) for member in item]
                # A set's order differs between processes, and equal values must give equal bytes.
                return [tag, *(sorted(members, key=msgspec.msgpack.encode) if "set" in tag else members)]
        if isinstance(item, np.ndarray | np.generic):
            return _tagged_array("array" if isinstance(item, np.ndarray) else "scalar", np.asarray(item), where)
        if (array := to_array(item)) is not None:
            return _tagged_array("tensor", array, where)
        raise InvalidArgumentError(
            f"{where} is a {type(item).__name__}, which cannot be stored. Use builtins, arrays and tensors, or give "
            "an object with state_dict() and load_state_dict() a key of its own in `extra`."
        )

    try:
        blob = msgspec.msgpack.encode(tagged(value, name, 0))
    except (msgspec.EncodeError, UnicodeError) as error:
        raise InvalidArgumentError(f"{name} cannot be stored: {error}") from None
    if len(blob) > MAX_VALUE_BYTES:
        raise InvalidArgumentError(f"{name} takes more than 1 GiB; pass large tensors among the stages instead")
    return blob


def decode_value(blob: bytes, name: str, to_tensor: Callable[[Array], Any] = lambda array: array) -> Any:
    def untagged(item: Any, depth: int) -> Any:
        if type(item) in _PLAIN or type(item) is int:
            return item
        if depth == MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} deep")
        match item:
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["bytearray", bytes(data)]:
                return bytearray(data)
            case ["dict", *pairs]:
                return {untagged(key, depth + 1): untagged(member, depth + 1) for key, member in pairs}
            case ["array" | "scalar" | "tensor" as tag, str(dtype), list(shape), bytes(data)]:
                array = np.frombuffer(data, DTYPES[dtype].numpy if dtype in DTYPES else dtype).reshape(shape).copy()
                return to_tensor(array) if tag == "tensor" else array[()] if tag == "scalar" else array
            case [str(tag), *members] if tag in _CONTAINERS:
                return _CONTAINERS[tag](untagged(member, depth + 1) for member in members)
        raise ValueError("unknown kind of value")

    try:
        return untagged(msgspec.msgpack.decode(blob), 0)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError, OverflowError) as error:
        raise DamagedCheckpointError(f"the stored value of {name!r} cannot be read: {error}") from None


def _tagged_array(tag: str, array: Array, where: str) -> list[Any]:
    known = array.dtype.name in DTYPES and array.dtype.isnative
    if not known and array.dtype.kind in "OV":
        raise InvalidArgumentError(f"{where} is an array of {array.dtype}, which cannot be stored")
    return [tag, array.dtype.name if known else array.dtype.str, array.shape, array.tobytes()]
