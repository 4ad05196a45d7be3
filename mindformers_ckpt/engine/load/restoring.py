"""Putting the stored values of `extra` back into the tensors, objects and containers that a resume is given."""

from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from mindformers_ckpt.engine.extra import encode_part, local_part, place_of
from mindformers_ckpt.engine.load.value_tensors import ValueTensors
from mindformers_ckpt.engine.state import Transfer
from mindformers_ckpt.errors import InvalidArgumentError, MismatchError
from mindformers_ckpt.formats.extra_tensors import StoredTensors
from mindformers_ckpt.formats.library_values import GENERATORS, generator_state, set_generator_state
from mindformers_ckpt.formats.values import (
    NAMESPACES,
    NODES,
    Conflict,
    Merged,
    ObjectState,
    TensorName,
    are_scalars,
    holds,
    with_members,
)
from mindformers_ckpt.layout.copying import copy_values
from mindformers_ckpt.layout.dtypes import DTYPES, Array, is_lossless

_SEQUENCES = (list, tuple, deque)
_ABSENT = object()

# Carries out one part of a restoration, and returns the value that then stands in that place.
Restore = Callable[[], Any]


class ConflictError(Exception):
    """The ranks that saved a value differ at a place, which this names, that a load needs."""


class Restorer:
    """Plans how stored values go back into given ones. Planning raises for a misfit, and changes nothing.

    Tensors, arrays, objects with a state and mutable containers are changed in place, at any depth, because the
    training loop holds references to them. Anything else is a default, whose place the stored value takes.
    """

    def __init__(
        self, transfer: Transfer, tensors: ValueTensors, *, strict: bool, cannot_take: Callable[[Any], bool]
    ) -> None:
        self.left_alone: list[str] = []  # the objects that `cannot_take` what is stored
        self.missing_parts: list[str] = []  # tensors or objects that nothing is stored for, which `strict` refuses
        self.first_copies: list[str] = []  # places at which the ranks differed, and the lowest rank's value is taken
        self._transfer, self._tensors, self._strict, self._cannot_take = transfer, tensors, strict, cannot_take
        self._stored_tensors: list[Any] = []  # kept alive, since the plans have only views of their memory
        self._preparations: list[Restore] = []  # of the states that objects are going to get

    def plan(self, key: str, given: Any, stored: Any) -> Restore:
        """The returned call gives the stored value, or the given one once that is filled. `prepare` comes first."""
        return self._member(given, stored, place_of(key))

    def prepare(self) -> None:
        """Read the named tensors that the plans need, and restore the objects within other objects' states."""
        self._tensors.fill()
        for restore in self._preparations:
            restore()

    def state_for(self, current: Any, stored: Any, where: str) -> Any:
        """The state to hand to an object whose state is now `current`. It is complete after `prepare`.

        It has the stored shape. Only sharded tensors and other objects are the current ones, filled in place.
        """
        stored = self._own_part(current, stored, where)
        if isinstance(stored, TensorName):
            return self._tensors.place(current, stored.name, where, may_replace=True)
        is_object = isinstance(stored, ObjectState) and self._transfer.stateful(current) is not None
        if is_object or (self._tensors.is_tensor(stored) and self._tensors.is_shard(current, where)):
            self._preparations.append(self._plan(current, stored, where))
            return current
        if isinstance(stored, ObjectState):
            return self.state_for(None, stored.state, where)
        _refuse_other_length(current, stored, where)

        def member(key: Any, value: Any) -> Any:
            if not holds(value, lambda part: isinstance(part, NODES) or self._tensors.is_tensor(part)):
                return value
            return self.state_for(_member_of(current, key), value, f"{where}[{key!r}]")

        return with_members(stored, member)

    def holds_state(self, value: Any) -> bool:
        """Whether training would carry on from fresh values if nothing were loaded into this."""
        if type(value) in GENERATORS or self._transfer.stateful(value) is not None or self._tensors.is_tensor(value):
            return True
        value = vars(value) if type(value) in NAMESPACES.values() else value
        members = value.values() if isinstance(value, Mapping) else value if isinstance(value, _SEQUENCES) else ()
        return not are_scalars(members) and any(map(self.holds_state, members))

    def _plan(self, given: Any, stored: Any, where: str) -> Restore:
        if stored is _ABSENT:
            if self._strict:
                raise MismatchError(f"nothing is stored for {where} (see `exclude` and strict=False)")
            self.missing_parts.append(where)
            return lambda: given
        if isinstance(stored, StoredTensors) and not isinstance(given, StoredTensors) and self.holds_state(given):
            named = {key: TensorName(name) for key, name in stored.stored_names.items()}
            stored = Merged(named, list(named))
        if (holder := self._transfer.stateful(given)) is not None:
            return self._plan_object(given, holder, stored, where)
        stored = self._own_part(given, stored, where)
        if isinstance(stored, TensorName) and self._tensors.is_tensor(given):
            self._tensors.place(given, stored.name, where, may_replace=False)
            return lambda: given
        if type(given) in NAMESPACES.values() and type(stored) in NAMESPACES.values():
            restore = self._plan(vars(given), vars(stored), where)
            return lambda: (restore(), given)[1]
        if isinstance(given, MutableMapping) and isinstance(stored, Mapping):
            parts = {key: self._member(given.get(key), value, f"{where}[{key!r}]") for key, value in stored.items()}
            for key, value in given.items():
                if key not in stored and self.holds_state(value):
                    parts[key] = self._plan(value, _ABSENT, f"{where}[{key!r}]")
            return lambda: _refill(given, {key: restore() for key, restore in parts.items()})
        if isinstance(given, _SEQUENCES) and isinstance(stored, _SEQUENCES):
            return self._plan_sequence(given, stored, where)
        if isinstance(given, set | bytearray) and type(stored) is type(given):
            return lambda: _refill(given, stored)
        if type(given) in GENERATORS and type(stored) is type(given):
            return _plan_generator(given, generator_state(stored), where)
        if self._tensors.is_tensor(given):
            return self._plan_tensor(given, stored, where)
        if self.holds_state(given):
            raise MismatchError(f"{where} is a {type(given).__name__} here, but a {type(stored).__name__} is stored")
        encode_part(given, where, self._transfer)  # refuses an object that nothing could be loaded into
        return self._member(None, stored, where)

    def _plan_object(self, given: Any, holder: Any, stored: Any, where: str) -> Restore:
        if self._cannot_take(given):
            self.left_alone.append(where)
            return lambda: given
        stored = stored.state if isinstance(stored, ObjectState) else stored
        # Not always, since a loader starts its workers to give its state. Format 2 has a Module's shards as they were.
        if self._needs_current(stored) or hasattr(given, "named_parameters"):
            current = holder.state_dict()
            if isinstance(stored, Merged) and isinstance(current, Mapping) and self._strict:
                _refuse_other_keys(current, stored, where)
            stored = self.state_for(current, stored, where)
        return partial(_load_object, given, holder, stored, where)

    def _needs_current(self, stored: Any) -> bool:
        """Whether what an object is to get depends on what it has now."""
        may_be_shards = self._tensors.may_be_shards
        return holds(stored, lambda part: isinstance(part, NODES) or (may_be_shards and self._tensors.is_tensor(part)))

    def _own_part(self, given: Any, stored: Any, where: str) -> Any:
        """Of a value that joins several ranks', the part that concerns this rank, as far as `given` shows that."""
        if isinstance(stored, Conflict):
            if not self._tensors.takes_first:
                raise ConflictError(where)
            self.first_copies.append(where)
            return self._own_part(given, stored.first, where)
        mapping, partial_keys = (stored.mapping, stored.partial) if isinstance(stored, Merged) else (stored, [])
        if not isinstance(mapping, dict):
            return mapping
        own_keys = given if isinstance(given, Mapping) else ()
        others = [key for key in partial_keys if key not in own_keys]
        others = others if len(others) < len(partial_keys) else []  # or else `given` shows nothing
        others += [
            key
            for key, member in mapping.items()
            if key not in own_keys and self._tensors.is_for_other_stage(key) and holds(member, _names_tensor)
        ]
        own = mapping.copy()
        for key in others:
            own.pop(key, None)
        return own

    def _plan_tensor(self, given: Any, stored: Any, where: str) -> Restore:
        if (values := self._array(stored)) is None:
            raise MismatchError(f"{where} is a tensor here, but a {type(stored).__name__} is stored", tensor=where)
        local, values = self._tensors.own_part(given, values, where)
        own = self._array(local)
        assert own is not None
        self._stored_tensors.append(stored)
        return partial(self._fill, given, local, self._fitted(own, values, where))

    def _member(self, given: Any, stored: Any, where: str) -> Restore:
        if given is not None:
            return self._plan(given, stored, where)
        value = self.state_for(None, stored, where) if holds(stored, lambda part: isinstance(part, NODES)) else stored
        return lambda: value

    def _plan_sequence(self, given: Any, stored: Any, where: str) -> Restore:
        container = stored if isinstance(given, tuple) else given  # a given tuple cannot take new members
        if are_scalars(given) and are_scalars(stored):
            return lambda: stored if container is stored else _refill(container, stored)
        own, values = list(given), list(stored)
        # A list may hold one scheduler for each local stage. Equal states fit any number of stages.
        are_schedulers = own and len(own) != len(values) and all(hasattr(one, "optimizer") for one in own)
        if are_schedulers and len({encode_part(value, where, self._transfer) for value in values}) == 1:
            values = [deepcopy(values[0]) for _ in own]
        _refuse_other_length(own, values, where)
        if self.holds_state(own[len(values) :]):
            values += [_ABSENT] * (len(own) - len(values))
        own += [None] * (len(values) - len(own))
        parts = [self._member(own[index], value, f"{where}[{index}]") for index, value in enumerate(values)]
        if isinstance(container, tuple):
            return lambda: tuple(restore() for restore in parts)
        return lambda: _refill(container, [restore() for restore in parts])

    def _fitted(self, own: Array, values: Array, where: str) -> Array:
        """The stored values, in the dtype of the tensor that is to take them."""
        if values.shape != own.shape:
            raise MismatchError(
                f"{where} has shape {own.shape} here but {values.shape} there; give None in its place to get the "
                "stored one back",
                tensor=where,
            )
        if not own.flags.writeable:
            raise InvalidArgumentError(f"{where} is a read-only array", tensor=where)
        has_mask = isinstance(values, np.ma.MaskedArray)
        if has_mask and not isinstance(own, np.ma.MaskedArray):
            raise MismatchError(f"{where} has no mask here, but one is stored", tensor=where)
        if values.dtype == own.dtype:
            return values
        old, new = values.dtype.name, own.dtype.name
        is_known = old in DTYPES and new in DTYPES and not has_mask
        are_floats = is_known and DTYPES[old].is_float and DTYPES[new].is_float
        if not (is_known and is_lossless(old, new)) and not (are_floats and self._tensors.may_cast):
            advice = " (pass cast=True to convert)" * are_floats
            raise MismatchError(f"{where} is {new} here but {old} there{advice}", tensor=where)
        copy_values(where, converted := np.empty(own.shape, own.dtype), values)
        return converted

    def _fill(self, given: Any, local: Any, values: Array) -> Any:
        if isinstance(local, np.ndarray):
            local[...] = values
        else:
            self._transfer.copy_in([local], [values])
        return given

    def _array(self, value: Any) -> Array | None:
        return value if isinstance(value, np.ndarray) else self._transfer.to_array(local_part(value))


def _names_tensor(part: Any) -> bool:
    if isinstance(part, Merged | ObjectState):
        return holds(part.mapping if isinstance(part, Merged) else part.state, _names_tensor)
    return isinstance(part, TensorName)


def _refuse_other_length(current: Any, stored: Any, where: str) -> None:
    """A list with a shard for each of a stage's weights means other weights on another pipeline."""
    are_lists = isinstance(current, list | tuple) and isinstance(stored, list | tuple)
    if are_lists and len(current) not in (0, len(stored)) and holds(stored, _names_tensor):
        raise MismatchError(
            f"{where} has {len(current)} members here, but {len(stored)} are stored. Shards follow their weights to "
            "other stages only in a mapping by the weights' names (or see `exclude`)."
        )


def _member_of(container: Any, key: Any) -> Any:
    container = vars(container) if type(container) in NAMESPACES.values() else container
    if isinstance(container, Mapping):
        return container.get(key)
    return container[key] if isinstance(container, _SEQUENCES) and key in range(len(container)) else None


def _refuse_other_keys(current: Mapping[Any, Any], stored: Merged, where: str) -> None:
    """An object that keys its state by rank or by stage has to find its own key among those of the ranks that saved."""
    if lacking := [key for key in current if key not in stored.mapping]:
        raise MismatchError(f"nothing is stored for {where}[{lacking[0]!r}] (see `exclude` and strict=False)")


def _plan_generator(given: Any, state: Any, where: str) -> Restore:
    own = generator_state(given)
    if isinstance(state, dict) and state["bit_generator"] != own["bit_generator"]:
        raise MismatchError(
            f"{where} draws with {own['bit_generator']} here but with {state['bit_generator']} there; build it with "
            "that one, or give None in its place to get the stored generator back"
        )
    return partial(set_generator_state, given, state)


def _load_object(given: Any, holder: Any, state: Any, where: str) -> Any:
    try:
        holder.load_state_dict(state)
    except Exception as error:
        raise MismatchError(f"{where} refused its stored state: {error!r}") from error
    return given


def _refill(container: Any, members: Any) -> Any:
    container.clear()
    (container.update if hasattr(container, "update") else container.extend)(members)
    return container
