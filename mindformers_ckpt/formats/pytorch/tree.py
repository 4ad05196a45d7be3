"""A saved state as the program had it: nested containers, whose tensors and larger values are still in the files."""

from collections.abc import Container, Iterator, Mapping
from copy import copy
from typing import Any, NamedTuple

from msgspec import Struct

from mindformers_ckpt.formats.pytorch.pickles import PickledTensor
from mindformers_ckpt.formats.values import are_scalars
from mindformers_ckpt.layout.box import Box, Shape

Keys = tuple[Any, ...]  # the way from the top of a tree to one of its values


class Span(NamedTuple):
    """A range of a file that holds a `torch.save`, a safetensors file or a bare pickle."""

    file: str  # within the checkpoint's folder
    start: int = 0
    length: int = -1  # up to the end


class Chunk(Struct, frozen=True, gc=False):
    """One stored box of a tensor."""

    box: Box
    span: Span
    key: str | PickledTensor  # its name within the span, or the view itself where the span has been read already


class StoredTensor(Struct, frozen=True):
    name: str  # as its format knows it
    dtype: str
    shape: Shape
    chunks: tuple[Chunk, ...]


class StoredValue(Struct, frozen=True):
    """A value that has a pickle of its own, which is read when the value is needed."""

    span: Span
    may_be_raw: bool = False  # hyper-parallel writes `bytes` as they are


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def leaves(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield each value with the way to it. As in DCP, a list of plain values is one value."""
    if isinstance(tree, Mapping):
        members = list(tree.items())
    elif isinstance(tree, list | tuple) and any(issubclass(kind, _BRANCHES) for kind in set(map(type, tree))):
        members = list(enumerate(tree))
    else:
        yield keys, tree
        return
    for key, member in members:
        yield from leaves(member, (*keys, key))


_BRANCHES = (Mapping, list, StoredTensor, StoredValue)


def unflattened(values: Mapping[Keys, Any]) -> dict[Any, Any]:
    """Build the tree that has these leaves. An integer is a place in a list, and text is a key of a dict."""
    tree: dict[Any, Any] = {}
    for keys, value in values.items():
        branch = tree
        for key in keys[:-1]:
            branch = branch.setdefault(key, {})
        branch[keys[-1]] = value

    def with_lists(branch: Any) -> Any:
        if not isinstance(branch, dict):
            return branch
        if all(type(key) is int and key < len(values) + _MOST_GAPS for key in branch):
            return [with_lists(branch.get(index)) for index in range(max(branch) + 1)]
        return {key: with_lists(member) for key, member in branch.items()}

    return {key: with_lists(member) for key, member in tree.items()}


_MOST_GAPS = 1024  # DCP stores nothing for an empty dict in a list


def without(tree: Mapping[Any, Any], taken: Container[Keys], keys: Keys = ()) -> dict[Any, Any]:
    """Return what is left of a tree once some leaves are taken. A branch that loses none stays as it is."""
    left = {}
    for key, member in tree.items():
        is_taken = [inner in taken for inner, _ in leaves(member, (*keys, key))]
        if not any(is_taken):
            left[key] = member
        elif not all(is_taken):
            members = member if isinstance(member, Mapping) else dict(enumerate(member))
            left[key] = without(members, taken, (*keys, key))
    return left


def shaped_like(own: Any, stored: Any) -> Any:
    """Give a value from DCP back what flattening took from it, going by the job's `own` value.

    DCP turns every key into text, and stores nothing for an empty container.
    """
    if isinstance(own, dict) and isinstance(stored, dict):
        own_keys = {str(key): key for key in own}
        are_numbers = bool(own) and all(type(key) is int for key in own)
        result = copy(own)
        result.clear()
        for text, member in stored.items():
            key = own_keys.get(text, int(text) if are_numbers and str(text).isdecimal() else text)
            result[key] = shaped_like(own.get(key), member)
        for key, member in own.items():
            if key not in result and _is_empty(member):
                result[key] = member
        return result
    if isinstance(own, list) and isinstance(stored, list) and not are_scalars(own):
        padded = stored + [None for member in own[len(stored) :] if _is_empty(member)]
        return [shaped_like(own[index] if index < len(own) else None, one) for index, one in enumerate(padded)]
    return own if stored is None and _is_empty(own) else stored


def _is_empty(value: Any) -> bool:
    return next(leaves(value), None) is None
