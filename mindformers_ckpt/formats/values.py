"""Nested builtins and arrays as bytes, with their types kept and without pickle.

None, bools, floats, text, bytes and 64-bit integers are MessagePack's own. Anything else is a list
that opens with a tag. A value whose exact type cannot be rebuilt, such as a subclass, is refused.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from mindformers_ckpt.errors import DamagedCheckpointError, InvalidArgumentError
from mindformers_ckpt.layout.dtypes import DTYPES, Array

MAX_DEPTH = 64
MAX_VALUE_BYTES = 1 << 30

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
# What a defaultdict may make its new values with. Any other function could only be stored as code.
_FACTORIES: dict[str, Any] = {
    "None": None,
    **{kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, deque)},
    **_CONTAINERS,
    **_MAPPINGS,
}
_PLAIN = (type(None), bool, float, str, bytes)


def encode_value(
    value: Any,
    name: str,
    to_array: Callable[[Any], Array | None] = lambda _: None,
    state_of: Callable[[Any], Any] = lambda item: item,
) -> bytes:
    """`to_array` reads the framework's tensors, and returns None for other objects.

    `state_of` gives what to store for an object that has a state, and returns other objects as they are.
    """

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
        if (state := state_of(item)) is not item:
            return tagged(state, f"the state of {where}", depth + 1)
        kind = type(item)
        if kind in _MAPPINGS.values() or kind is defaultdict:
            pairs = ([tagged(k, where, depth + 1), tagged(v, f"{where}[{k!r}]", depth + 1)] for k, v in item.items())
            return [kind.__name__, *([_factory_name(item, where)] if kind is defaultdict else []), *pairs]
        if kind in _CONTAINERS.values() or kind is deque:
            members = [tagged(member, f"{where}[...]", depth + 1) for member in item]
            if kind in (set, frozenset):  # their order differs between processes, and equal values need equal bytes
                members.sort(key=msgspec.msgpack.encode)
            return [kind.__name__, *([item.maxlen] if kind is deque else []), *members]
        if kind is np.ma.MaskedArray:
            parts = np.asarray(item.data), np.broadcast_to(item.mask, item.shape), np.asarray(item.fill_value)
            return ["masked", *(tagged(part, where, depth + 1) for part in parts), bool(item.hardmask)]
        if kind is np.ndarray or isinstance(item, np.generic):
            return _tagged_array("array" if kind is np.ndarray else "scalar", np.asarray(item), where)
        if not isinstance(item, np.ndarray) and (array := to_array(item)) is not None:
            return _tagged_array("tensor", array, where)
        raise InvalidArgumentError(
            f"{where} is a {kind.__name__}, which cannot be stored so that it comes back as one. Use builtins, arrays "
            "and tensors, or an object with state_dict() and load_state_dict()."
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
            case [str(tag), *pairs] if tag in _MAPPINGS:
                return _MAPPINGS[tag]({untagged(key, depth + 1): untagged(member, depth + 1) for key, member in pairs})
            case ["defaultdict", str(factory), *pairs] if factory in _FACTORIES:
                return defaultdict(_FACTORIES[factory], untagged(["dict", *pairs], depth))
            case ["deque", int() | None as limit, *members]:
                return deque(untagged(["list", *members], depth), limit)
            case ["masked", data, mask, fill_value, bool(is_hard)]:
                data, mask, fill_value = (untagged(part, depth + 1) for part in (data, mask, fill_value))
                return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=is_hard)  # type: ignore[no-untyped-call]
            case ["array" | "scalar" | "tensor" as tag, str(dtype), list(shape), bytes(data)]:
                array = np.frombuffer(data, DTYPES[dtype].numpy if dtype in DTYPES else dtype).reshape(shape).copy()
                return to_tensor(array) if tag == "tensor" else array[()] if tag == "scalar" else array
            case [str(tag), *members] if tag in _CONTAINERS:
                return _CONTAINERS[tag](untagged(member, depth + 1) for member in members)
        raise ValueError("unknown kind of value")

    try:
        return untagged(msgspec.msgpack.decode(blob), 0)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError, OverflowError) as error:
        raise DamagedCheckpointError(f"the stored value of {name!r} cannot be read: {error}", tensor=name) from None


def _tagged_array(tag: str, array: Array, where: str) -> list[Any]:
    known = array.dtype.name in DTYPES and array.dtype.isnative
    if not known and array.dtype.kind in "OV":
        raise InvalidArgumentError(f"{where} is an array of {array.dtype}, which cannot be stored")
    return [tag, array.dtype.name if known else array.dtype.str, array.shape, array.tobytes()]


def _factory_name(mapping: defaultdict[Any, Any], where: str) -> str:
    for name, factory in _FACTORIES.items():
        if mapping.default_factory is factory:
            return name
    raise InvalidArgumentError(f"{where} is a defaultdict whose factory is not a builtin type, so it cannot be stored")
