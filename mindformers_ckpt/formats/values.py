"""Nested builtins and arrays as bytes, with their types kept and without pickle.

None, bools, floats, text, bytes and 64-bit integers are MessagePack's own. Anything else is a list
that opens with a tag. A value whose exact type cannot be rebuilt, such as a subclass, is refused.
"""

from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np

from mindformers_ckpt.errors import DamagedCheckpointError, InvalidArgumentError
from mindformers_ckpt.formats import library_values
from mindformers_ckpt.layout.dtypes import DTYPES, Array

MAX_DEPTH = 64
MAX_VALUE_BYTES = 1 << 30

CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
NAMESPACES: dict[str, Any] = {kind.__name__: kind for kind in (Namespace, SimpleNamespace)}
# What a defaultdict may make its new values with. Any other function could only be stored as code.
_FACTORIES: dict[str, Any] = {
    "None": None,
    **{kind.__name__: kind for kind in (bool, int, float, complex, str, bytes, deque)},
    **CONTAINERS,
    **MAPPINGS,
}
_PLAIN = (type(None), bool, float, str, bytes)
_SCALARS = frozenset({*_PLAIN, int})
_BUILTINS = {*CONTAINERS.values(), *MAPPINGS.values(), defaultdict, deque}

Path = tuple[Any, ...]  # the keys and the positions that lead to a part of a value


@dataclass(frozen=True)
class TensorName:
    """A tensor that is stored among the step's named ones, so that it reshards."""

    name: str


@dataclass(frozen=True, eq=False)
class ObjectState:
    """What an object's `state_dict` gave."""

    state: Any


@dataclass(frozen=True, eq=False)
class Merged:
    """A mapping that joins those of several ranks. Only some of them had the `partial` keys."""

    mapping: Any
    partial: list[Any]


@dataclass(frozen=True, eq=False)
class Conflict:
    """A place at which ranks had different values."""

    first: Any  # the lowest rank's


NODES = (TensorName, ObjectState, Merged, Conflict)


def encode_value(
    value: Any,
    name: str,
    to_array: Callable[[Any], Array | None] = lambda _: None,
    stand_in: Callable[[Any, Path], Any] = lambda item, _: item,
) -> bytes:
    """Encode a value. `to_array` reads the framework's tensors, and returns None for other objects.

    `stand_in` gets each part that is no builtin, and may give a `TensorName`, an `ObjectState` or a value in its place.
    """

    def tagged(item: Any, path: Path, depth: int, is_in_object: bool = False) -> Any:
        def members(pairs: Any) -> list[Any]:
            return [tagged(member, (*path, key), depth + 1, is_in_object) for key, member in pairs]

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
        item = item if type(item) in _BUILTINS else stand_in(item, path)
        kind = type(item)
        if kind is ObjectState:
            state = tagged(item.state, path, depth + 1, is_in_object=True)
            return ["object", state] if is_in_object else state
        if kind in MAPPINGS.values() or kind is defaultdict:
            pairs = zip(members(enumerate(item)), members(item.items()), strict=True)
            return [kind.__name__, *([_factory_name(item, _where(name, path))] if kind is defaultdict else []), *pairs]
        if kind in CONTAINERS.values() or kind is deque:
            parts = list(item) if _need_no_tags(item) else members(enumerate(item))
            if kind in (set, frozenset):  # their order differs between processes, and equal values need equal bytes
                parts.sort(key=msgspec.msgpack.encode)
            return [kind.__name__, *([item.maxlen] if kind is deque else []), *parts]
        if kind in NAMESPACES.values():
            return [kind.__name__, tagged(vars(item), path, depth + 1, is_in_object)]
        if kind is np.ma.MaskedArray:
            arrays = np.asarray(item.data), np.broadcast_to(item.mask, item.shape), np.asarray(item.fill_value)
            return ["masked", *members(enumerate(arrays)), bool(item.hardmask)]
        if kind is np.ndarray or isinstance(item, np.generic):
            return _tagged_array("array" if kind is np.ndarray else "scalar", np.asarray(item), name, path)
        if kind is TensorName:
            return ["named", item.name]
        if not isinstance(item, np.ndarray) and (array := to_array(item)) is not None:
            return _tagged_array("tensor", array, name, path)
        if known := library_values.taken_apart(item):
            return [known[0], tagged(known[1], path, depth + 1)]
        raise InvalidArgumentError(
            f"{_where(name, path)} is a {kind.__name__}, which cannot be stored so that it comes back as one. Use "
            "builtins, arrays and tensors, or an object with state_dict() and load_state_dict()."
        )

    try:
        blob = msgspec.msgpack.encode(tagged(value, (), 0))
    except (msgspec.EncodeError, UnicodeError) as error:
        raise InvalidArgumentError(f"{name} cannot be stored: {error}") from None
    if len(blob) > MAX_VALUE_BYTES:
        raise InvalidArgumentError(f"{name} takes more than 1 GiB; pass large tensors among the stages instead")
    return blob


def decode_value(
    blob: bytes, name: str, to_tensor: Callable[[Array], Any] = lambda array: array, *, with_nodes: bool = False
) -> Any:
    """Rebuild a value. Without `with_nodes`, a `TensorName` is the only one of the `NODES` that it may hold."""

    def untagged(item: Any, depth: int) -> Any:
        if type(item) in _PLAIN or type(item) is int:
            return item
        if depth == MAX_DEPTH:
            raise ValueError(f"nested more than {MAX_DEPTH} deep")
        if type(item) is list and item and item[0] in ("list", "tuple") and are_scalars(item):
            return CONTAINERS[item[0]](item[1:])
        match item:
            case ["int", str(digits)]:
                return int(digits, 16)
            case ["complex", float(real), float(imaginary)]:
                return complex(real, imaginary)
            case ["bytearray", bytes(data)]:
                return bytearray(data)
            case [str(tag), *pairs] if tag in MAPPINGS:
                return MAPPINGS[tag]({untagged(key, depth + 1): untagged(member, depth + 1) for key, member in pairs})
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
            case [str(tag), *members] if tag in CONTAINERS:
                return CONTAINERS[tag](untagged(member, depth + 1) for member in members)
            case [str(tag), attributes] if tag in NAMESPACES:
                found = untagged(attributes, depth + 1)
                return NAMESPACES[tag](**(found.mapping if isinstance(found, Merged) else found))
            case ["named", str(tensor)]:
                return TensorName(tensor)
            case ["object", state]:
                return ObjectState(untagged(state, depth + 1)) if with_nodes else untagged(state, depth + 1)
            case ["conflict", first]:
                return Conflict(untagged(first, depth)) if with_nodes else untagged(first, depth)
            case ["merged", [str(tag), *_] as mapping, list(partial)] if tag in (*MAPPINGS, "defaultdict"):
                whole = untagged(mapping, depth)
                return Merged(whole, [untagged(key, depth + 1) for key in partial]) if with_nodes else whole
            case [str(tag), parts]:
                return library_values.put_together(tag, untagged(parts, depth + 1))
        raise ValueError("unknown kind of value")

    try:
        return untagged(msgspec.msgpack.decode(blob), 0)
    except (msgspec.DecodeError, ValueError, TypeError, LookupError, RuntimeError, OverflowError) as error:
        raise DamagedCheckpointError(f"the stored value of {name!r} cannot be read: {error}", tensor=name) from None


def are_scalars(members: Iterable[Any]) -> bool:
    """Whether all are numbers, text or None. A long list of those, such as a sampler's order, needs no walk."""
    return _SCALARS.issuperset(map(type, members))


def _need_no_tags(members: Iterable[Any]) -> bool:
    """Whether all are MessagePack's own, which it finds out sooner than a walk would."""
    if not are_scalars(members):
        return False
    try:
        msgspec.msgpack.encode(list(members))
    except OverflowError:
        return False
    return True


def with_members(value: Any, replace: Callable[[Any, Any], Any]) -> Any:
    """A container like `value`, with `replace(key, member)` for each member. Anything else is returned as it is."""
    kind = type(value)
    if kind in MAPPINGS.values() or kind is defaultdict:
        members = {key: replace(key, member) for key, member in value.items()}
        return defaultdict(value.default_factory, members) if kind is defaultdict else kind(members)
    if kind in (list, tuple, deque):
        listed = [replace(position, member) for position, member in enumerate(value)]
        return deque(listed, value.maxlen) if kind is deque else kind(listed)
    return kind(**with_members(vars(value), replace)) if kind in NAMESPACES.values() else value


def holds(value: Any, test: Callable[[Any], bool]) -> bool:
    """Whether a value, or any part of it that is not a number or text, passes the test."""
    if type(value) in _PLAIN or type(value) is int:
        return False
    if type(value) in NAMESPACES.values():
        value = vars(value)
    if type(value) not in _BUILTINS:
        return test(value)
    members = value.values() if isinstance(value, dict) else value
    return not are_scalars(members) and any(holds(member, test) for member in members)


def _where(name: str, path: Path) -> str:
    return name + "".join(f"[{key!r}]" if isinstance(key, str) else "[...]" for key in path)


def _tagged_array(tag: str, array: Array, name: str, path: Path) -> list[Any]:
    known = array.dtype.name in DTYPES and array.dtype.isnative
    if not known and array.dtype.kind in "OV":
        raise InvalidArgumentError(f"{_where(name, path)} is an array of {array.dtype}, which cannot be stored")
    return [tag, array.dtype.name if known else array.dtype.str, array.shape, array.tobytes()]


def _factory_name(mapping: defaultdict[Any, Any], where: str) -> str:
    for name, factory in _FACTORIES.items():
        if mapping.default_factory is factory:
            return name
    raise InvalidArgumentError(f"{where} is a defaultdict whose factory is not a builtin type, so it cannot be stored")
